"""What the terminal shows: log lines, progress bars, and users' names as plain text."""

import errno
import logging
import os
import re
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from subprocess import list2cmdline
from typing import Any

from tqdm import tqdm

from leanloop.system.transcript import transcript

log = logging.getLogger("leanloop")


def plain(text: str) -> str:
    """Spell out control characters and undecodable bytes, which a file name may hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def first_few(names: Sequence[str], most: int = 5) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(plain, names[:most])) + more


def progress_bar(label: str, items: Any = None, **options: Any) -> "tqdm[Any]":
    """A bar on the first rank only. In a log file it is redrawn rarely."""
    defaults: Any = {
        "leave": False,
        "delay": 0.5,
        "mininterval": 0.2 if sys.stderr.isatty() else 10,
    }
    return tqdm(items, label, disable=_rank() > 0, dynamic_ncols=True, **defaults | options)


@contextmanager
def without_repeats() -> Iterator[Callable[[], None]]:
    """For work that may start over. What was logged before each call is not logged again."""
    earlier: set[int] = set()
    said: set[int] = set()

    def is_new(record: logging.LogRecord) -> bool:
        said.add(key := hash(record.getMessage()))
        return key not in earlier

    log.addFilter(is_new)
    try:
        yield lambda: earlier.update(said)
    finally:
        log.removeFilter(is_new)


def log_to_terminal() -> None:
    """For the command line, which owns the process: whatever any code prints is recorded."""
    sys.stdout, sys.stderr = (_Terminal(stream) for stream in (sys.stdout, sys.stderr))
    tqdm.set_lock(threading.RLock())  # tqdm's default lock would be left behind by a killed run
    _show_log()


@contextmanager
def showing_log() -> Iterator[None]:
    """For a call from someone's program, whose streams and logging stay as they were."""
    handlers, propagate, level, disabled = log.handlers, log.propagate, log.level, log.disabled
    _show_log()
    log.setLevel(level or log.level)
    try:
        yield
    finally:
        log.handlers, log.propagate, log.disabled = handlers, propagate, disabled
        log.setLevel(level)


def _show_log() -> None:
    log.handlers, log.propagate, log.disabled = [_AboveTheBar()], False, False
    log.setLevel(logging.WARNING if _rank() else logging.INFO)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        rank = f"[rank {_rank()}] " if _rank() else ""
        level = "Warning: " if record.levelno == logging.WARNING else ""
        stream = sys.stderr if record.levelno >= logging.ERROR else sys.stdout
        terminal = stream if isinstance(stream, _Terminal) else _Terminal(stream)
        text = "\n".join(map(plain, (rank + level + self.format(record)).split("\n")))
        encoding = terminal.encoding or "utf-8"
        # A full disk under the log file must not end the run. tqdm's lock would fix the process's
        # start method for good.
        with suppress(OSError), tqdm.external_write_mode(stream, nolock=True):
            terminal.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            terminal.flush()


class _Terminal:
    """A stream that feeds train.log, and drops its output once its reader has gone."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream or open(os.devnull, "w")  # noqa: SIM115  (None if closed at the start)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        transcript.write(text)
        self._unless_closed(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._unless_closed(self._stream.flush)

    def _unless_closed(self, action: Any, *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise


def _rank() -> int:
    return int(os.environ.get("RANK", 0)) if "WORLD_SIZE" in os.environ else 0


def for_shell(*words: str) -> str:
    """As one would type them into this system's shell."""
    if sys.platform != "win32":
        return shlex.join(words)
    # list2cmdline quotes only a word with a space in it, but & ( , and others need quotes too.
    return " ".join(
        word if re.fullmatch(r"[\w+=:./\\-]+", word) else '"' + list2cmdline([f" {word}"])[2:]
        for word in words
    )
