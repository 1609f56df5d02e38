"""What went wrong in loading: each problem is named once, and too many skips stop the run."""

import csv
import re
from collections import defaultdict
from pathlib import Path

from leanloop.data.batch import Batch
from leanloop.store.files import csv_cell
from leanloop.system.console import log, plain
from leanloop.system.errors import UserError
from leanloop.system.masking import scrubbed

NAMED_IN_LOG = 50
ENOUGH_TO_JUDGE = 1000
WARNINGS_PER_PLACE = 5  # one that names its sample would otherwise fill the log


def refuse_many(max_skipped: float, broken: int, of: int, what: str) -> None:
    if broken >= 3 and broken > max_skipped * of:  # one or two files prove nothing
        raise UserError(
            f"{broken:,} of {of:,} {what} are unreadable. Fix the files that leanloop check "
            "lists, or raise data.max_skipped."
        )


class SkipLog:
    def __init__(self, path: Path | None, on_error: str, max_skipped: float) -> None:
        self._path, self._on_error, self._max_skipped = path, on_error, max_skipped
        self._names: dict[str, set[str]] = defaultdict(set)  # by split, spelled as in the file
        self._bytes_read = 0
        self._warned: dict[str, set[str]] = defaultdict(set)  # by place, without their numbers
        self._drawn = self._drawn_broken = 0

    def review(self, batch: Batch, split: str, split_size: int) -> None:
        for place, text in batch.warned:
            shown, wording = self._warned[place], re.sub(r"\d+", "", text)
            if wording not in shown and len(shown) < WARNINGS_PER_PLACE:
                shown.add(wording)
                log.warning(f"{text} ({place})")
        for problem in batch.skipped:
            if self._on_error == "fail":
                fix = "Fix it, or use data.on_error=skip."
                raise UserError(f"Cannot read {plain(str(problem))}. {fix}")
            name, reason = (plain(scrubbed(text)) for text in (problem.name, problem.reason))
            self._record(name, split, reason)
        if batch.skipped:
            refuse_many(self._max_skipped, len(self._names[split]), split_size, f"{split} samples")
        if split == "train":  # it is shuffled, so its first samples are typical of the rest
            self._drawn += batch.size + len(batch.skipped)
            self._drawn_broken += len(batch.skipped)
            if self._drawn >= ENOUGH_TO_JUDGE and len(self._names[split]) >= 3:
                refuse_many(
                    self._max_skipped, self._drawn_broken, self._drawn, "samples drawn so far"
                )

    def _record(self, name: str, split: str, reason: str) -> None:
        self._read_new_rows()
        if csv_cell(name) in self._names[split]:
            return
        self._names[split].add(csv_cell(name))
        count = sum(map(len, self._names.values()))
        if count <= NAMED_IN_LOG:
            log.warning(f"Skipping {name}: {reason}. data.on_error=fail would stop here.")
        elif count == NAMED_IN_LOG + 1:
            log.warning("Further unreadable files are listed in the run directory only.")
        if self._path:
            with self._path.open("a", newline="", encoding="utf-8") as file:
                header = [("path", "split", "reason")] if file.tell() == 0 else []
                csv.writer(file).writerows([*header, map(csv_cell, (name, split, reason))])

    def _read_new_rows(self) -> None:
        """Read the files that other ranks, or this run before it resumed, have listed."""
        if self._path and self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._bytes_read)
                lines = file.read().decode(errors="replace").splitlines()
                self._bytes_read = file.tell()
            for row in csv.reader(lines):
                if len(row) == 3 and row[0] != "path":
                    self._names[row[1]].add(row[0])
