"""Matching `data.label_pattern` against paths, with a deadline.

A pattern such as (a+)+$ can backtrack for years. `re` has no timeout, and other engines match
otherwise, so this file runs as a process of its own, which ends itself when it is stuck.
"""

import faulthandler
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from itertools import islice

PATHS_A_PROCESS = 50_000
PATHS_A_DEADLINE, DEADLINE_SECONDS = 100, 3.0


class Backtracks(Exception):
    """The pattern has missed its deadline."""


def labels_in(paths: Iterator[str], pattern: str) -> Iterator[tuple[str, str]]:
    """Each path with what the pattern takes from it."""
    while some := list(islice(paths, PATHS_A_PROCESS)):
        request = json.dumps([pattern, some, DEADLINE_SECONDS]).encode()
        command = [sys.executable, "-I", "-S", __file__]  # without site-packages it starts at once
        done = subprocess.run(command, input=request, capture_output=True)
        if b"Timeout (" in done.stderr:
            raise Backtracks
        if b"MemoryError" in done.stderr:
            raise MemoryError
        done.check_returncode()
        yield from zip(some, json.loads(done.stdout), strict=True)


def _match_all(text: str, paths: list[str], seconds: float) -> Iterator[str]:
    pattern = re.compile(text)
    for number, path in enumerate(paths):
        if number % PATHS_A_DEADLINE == 0:
            faulthandler.dump_traceback_later(seconds, exit=True)
        match = pattern.search(path)
        yield (match and (match.groupdict().get("label") or match[min(1, pattern.groups)])) or ""
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    print(json.dumps(list(_match_all(*json.load(sys.stdin)))))
