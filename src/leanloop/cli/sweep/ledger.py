"""What became of each job of a sweep. It is kept on disk, since jobs may run on other machines."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from tabulate import tabulate

from leanloop.memory.sizes import MIB
from leanloop.store.files import read_json, write_csv, write_json
from leanloop.system.console import first_few, for_shell, log, plain

COLUMNS = ("job", "overrides", "status", "exit_status", "metric", "peak_bytes", "run_dir")
FOLD_COLUMNS = ("overrides", "folds", "metric", "mean", "std", "min", "max")
_FOLD = "data.fold"
# A job goes on from an earlier one that differs only in its length or in how it is carried out.
_SAME_JOB = re.compile(
    r"memory\.|logger\b|data\.(storage|cache)|trainer\.(epochs|max_steps|stop_after)"
    r"|trainer\.(log_every|checkpoint_|report|device|deterministic|threads|compile)"
    r"|loader\.(num_workers|prefetch_factor|start_method|pin_memory|timeout|max_eval_batch_size)"
)


@dataclass
class Entry:
    start: str  # of the sweep, which may be started several times
    job: int
    overrides: str  # those that tell it from the other jobs
    swept: list[str]  # their keys
    digests: dict[str, str]  # of each setting
    run_dir: str  # from the sweep's folder
    exit_status: int | None = None

    def differences(self, other: "Entry") -> list[str]:
        return sorted({key for key, _ in self.digests.items() ^ other.digests.items()})

    def may_continue(self, other: "Entry") -> bool:
        swept = (*self.swept, *other.swept)
        return all(_SAME_JOB.match(key) and key not in swept for key in self.differences(other))


@dataclass(frozen=True)
class Ledger:
    folder: Path
    start: str

    @property
    def stop_marker(self) -> Path:
        """While this file exists, no further job starts. Any text in it is a refusal."""
        return self.folder / ".jobs" / f"{self.start}.stop"

    @property
    def salt(self) -> str:
        """The sweep's first start, so that digests of secrets can be compared between starts."""
        return min((entry.start for entry in self.entries()), default=self.start)

    def write(self, entry: Entry) -> None:
        self.stop_marker.parent.mkdir(exist_ok=True)
        write_json(self.folder / ".jobs" / f"{entry.start}_{entry.job}.json", asdict(entry))

    def entries(self) -> Iterator[Entry]:
        """Of every start, the latest first."""
        for path in sorted(self.folder.glob(".jobs/*.json"), reverse=True):
            with suppress(TypeError):
                yield Entry(**read_json(path))

    def current(self) -> list[Entry]:
        return sorted((e for e in self.entries() if e.start == self.start), key=lambda e: e.job)

    def place(self, entry: Entry, outdated: set[str]) -> bool:
        """Give a job the folder that it had before, unless that is `outdated`, or else a free one.

        True if the same job has just finished there, in this start of the sweep.
        """
        latest: dict[str, Entry] = {}
        for each in self.entries():
            latest.setdefault(each.run_dir, each)
        usable = [e for e in latest.values() if e.run_dir not in outdated and self._can_check(e)]
        # Another job of this start may still be using its folder.
        earlier = [e for e in usable if e.start != self.start or e.job == entry.job]
        done = [e for e in usable if e.exit_status == 0]
        same = [e for e in done + earlier if e.digests == entry.digests]
        if known := same or [e for e in earlier if entry.may_continue(e)]:
            entry.run_dir = known[0].run_dir
        else:
            namesake = next((e for e in earlier if e.overrides == entry.overrides), None)
            if namesake and not outdated:
                changed = first_few(entry.differences(namesake))
                print(f"Job {entry.job} starts anew, since {changed} changed.")
            names = (entry.run_dir + (f"_{n}" if n > 1 else "") for n in count(1))
            entry.run_dir = next(name for name in names if name not in {*latest, *outdated})
        return bool(same) and same[0].exit_status == 0 and same[0].start == self.start

    def _can_check(self, entry: Entry) -> bool:
        """Without its checkpoints, nothing tells which data a finished run had."""
        has_checkpoint = any((self.folder / entry.run_dir).glob("checkpoints/*.pt"))
        return has_checkpoint or self.summary(entry).get("status") != "finished"

    def summary(self, entry: Entry) -> dict[str, Any]:
        return read_json(self.folder / entry.run_dir / "summary.json")

    def report(self) -> None:
        """The table, on the terminal and as sweep.csv."""
        if not (rows := [self._row(entry) for entry in self.current()]):
            return
        write_csv(self.folder / "sweep.csv", COLUMNS, ([r[key] for key in COLUMNS] for r in rows))
        scored = [row for row in rows if row["metric"] is not None]
        summary = scored[0]["summary"] if scored else {}
        lines = [
            (r["job"], plain(r["overrides"]), r["status"], r["metric"], _mib(r["peak_bytes"]))
            for r in rows
        ]
        header = ("job", "overrides", "status", summary.get("metric", "metric"), "peak MiB")
        log.info("\n" + tabulate(lines, header, floatfmt=".4f", intfmt=",", missingval="-"))
        if len({row["summary"].get("metric") for row in scored}) > 1:
            log.info("\nThe jobs have different metrics, so none is named the best.")
        elif scored and any(_FOLD in row["swept"] for row in rows):
            self._report_folds(rows, summary.get("metric", "metric"))
        elif scored and "higher_is_better" in summary:
            best = (max if summary["higher_is_better"] else min)(scored, key=lambda r: r["metric"])
            log.info(f"\nThe best is job {best['job']}, in {best['run_dir']}")
        log.info(f"The table is in {self.folder / 'sweep.csv'}")
        log.info(f"To compare the curves: leanloop report {for_shell(str(self.folder))}")

    def _report_folds(self, rows: list[dict[str, Any]], metric: str) -> None:
        """The best fold means nothing, so jobs that differ only in their fold are averaged."""
        groups = defaultdict(list)
        for row in rows:
            others = re.sub(rf"\+*{re.escape(_FOLD)}=\S+ ?", "", row["overrides"]).strip()
            # Jobs whose overrides are masked look alike.
            swept = tuple(key for key in row["swept"] if key != _FOLD)
            digests = tuple(v for key, v in row["digests"].items() if key.startswith(swept))
            groups[others, digests].append(row["metric"])
        lines = []
        for (others, _), values in groups.items():
            if known := [value for value in values if value is not None]:
                average, spread = mean(known), stdev(known) if len(known) > 1 else 0.0
                lines.append((others, len(known), metric, average, spread, min(known), max(known)))
                log.info(
                    f"\n{others and f'{plain(others)}: '}{metric} over {len(known)} of "
                    f"{len(values)} folds has the mean {average:.4f} and the standard deviation "
                    f"{spread:.4f}, from {min(known):.4f} to {max(known):.4f}."
                )
        write_csv(self.folder / "folds.csv", FOLD_COLUMNS, lines)

    def _row(self, entry: Entry) -> dict[str, Any]:
        summary, code = self.summary(entry), entry.exit_status
        if code != 0 and summary.get("status") == "finished":  # of an earlier start
            summary = {}
        unsaid = {None: "unfinished", 2: "refused", 75: "interrupted"}.get(code, "failed")
        return asdict(entry) | {
            "status": summary.get("status", "killed" if code and code < 0 else unsaid),
            "metric": summary.get("best_metric"),
            "peak_bytes": summary.get("peak_bytes"),
            "run_dir": str(self.folder / entry.run_dir),
            "summary": summary,
        }


def _mib(size: int | None) -> int | None:
    return size and round(size / MIB)
