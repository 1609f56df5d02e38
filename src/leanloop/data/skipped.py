"""Keeping account of unreadable samples: each is named once, and too many stop the run."""

import csv
from collections import Counter
from pathlib import Path

from leanloop.config import DataConfig
from leanloop.console import log, plain
from leanloop.data.batch import Batch
from leanloop.errors import UserError
from leanloop.files import csv_cell

NAMED_IN_LOG = 50


def refuse_many(data: DataConfig, share: float, files: int, size: int, what: str) -> None:
    # A share means little until several different files have failed.
    if share > data.max_skipped and files >= max(3, min(10, size / 2)):
        raise UserError(
            f"{share:.0%} of {what} are unreadable. Mend the files that leanloop check lists, "
            "or raise data.max_skipped."
        )


class SkipLog:
    def __init__(self, data: DataConfig, path: Path | None) -> None:
        self._data, self._path = data, path
        self._names: set[str] = set()
        self._bytes_read = 0
        self._notes: set[str] = set()
        self._seen: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()

    def review(self, batch: Batch, split: str, split_size: int) -> None:
        for note in batch.notes:
            if note.note not in self._notes:
                self._notes.add(note.note)
                log.warning(f"{plain(str(note))}. leanloop check lists every such file.")
        for problem in batch.skipped:
            if self._data.on_error == "fail":
                raise UserError(
                    f"Cannot read {plain(str(problem))}. Mend it, or use data.on_error=skip."
                )
            self._record(plain(problem.name), split, plain(problem.reason))

        self._seen[split] += batch.size + len(batch.skipped)
        self._skipped[split] += len(batch.skipped)
        if batch.skipped:
            share = self._skipped[split] / self._seen[split]
            refuse_many(
                self._data, share, len(self._names), split_size, f"the {split} samples so far"
            )

    def _record(self, name: str, split: str, reason: str) -> None:
        self._catch_up()
        if csv_cell(name) in self._names:
            return
        self._names.add(csv_cell(name))
        if len(self._names) <= NAMED_IN_LOG:
            log.warning(f"Skipping {name}: {reason}. data.on_error=fail would stop here.")
        elif len(self._names) == NAMED_IN_LOG + 1:
            log.warning("Further unreadable files are listed in the run directory only.")
        if self._path:
            with self._path.open("a", newline="", encoding="utf-8") as file:
                header = [("path", "split", "reason")] if file.tell() == 0 else []
                csv.writer(file).writerows([*header, map(csv_cell, (name, split, reason))])

    def _catch_up(self) -> None:
        """Take in what other ranks, and this run before it was resumed, have listed."""
        if self._path and self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._bytes_read)
                lines = file.read().decode(errors="replace").splitlines()
                self._bytes_read = file.tell()
            self._names |= {row[0] for row in csv.reader(lines) if row} - {"path"}
