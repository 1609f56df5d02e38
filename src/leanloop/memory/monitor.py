"""A memory log for any loop: a row at each mark, the peaks in between, and findings."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self, TypeVar

from . import findings, gpu
from .budget import Room
from .findings import Finding, Sample
from .measure import open_file_limit, open_files
from .rows import Row, add_to_stages, append_row, breakdown, stage_table
from .sampler import FOR_A_ROW, Sampler
from .sizes import parse_size
from .tree import Reading

log = logging.getLogger(__name__)
T = TypeVar("T")

HISTORY_LENGTH = 512
HISTORY_SECONDS = 3  # the longest gap in the history, for a loop that makes few marks
SETTLING_SECONDS = 30  # no finding is announced mid-run on less history than this


class MemoryMonitor:
    """Logs what this process and all its descendants hold.

        with MemoryMonitor("memory.jsonl") as monitor:
            monitor.mark("loaded")
            for step, batch in enumerate(monitor.timed(loader)):
                ...
                monitor.mark("train", step)
        print(monitor.table(), monitor.findings)

    A true reading is slow, so a repeated stage gets one only as often as the time budget allows.
    In between, its rows come from a glance at each process and say `"estimated": true`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        limit: str | int = "auto",
        rank: int = 0,
    ) -> None:
        self.sampler = Sampler()
        self.sampler.on_tick = self._tick
        self.sampler.limit = self.limit_bytes = (
            Room.now(limit, self.held_bytes).ceiling if limit == "auto" else parse_size(limit)
        )
        self.rank, self.step = rank, 0
        self.cache_bytes = 0  # shared memory may grow this far without it being a leak
        self.resets_device_peak = False  # at each row; someone else's loop may be reading it
        self.waited_seconds = 0.0
        self.on_tick: Callable[[], None] = lambda: None
        self.stages: dict[str, Row] = {}

        self._gpu = gpu.current()
        self._path: Path | None = None
        self._unwritten: list[Row] = []
        self._history: list[Sample] = []
        self._spacing = self._looped_seconds = 0.0
        self._carried_peak = 0
        self._found: dict[str, Finding] = {}
        self._remembered_at = self._next_diagnosis = time.monotonic()
        self._lock = threading.RLock()
        if path is not None:
            self.write_to(path)

    def __enter__(self) -> Self:
        self.sampler.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.sampler.__exit__()
        self.diagnose()

    @property
    def held_bytes(self) -> int:
        return self.sampler.latest.held

    @property
    def peak_bytes(self) -> int:
        return self.sampler.peak

    @property
    def sampling_seconds(self) -> float:
        return self.sampler.seconds

    def write_to(self, path: str | os.PathLike[str]) -> None:
        """Append to `path` from now on, starting with the rows marked so far."""
        self._path = Path(path)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        while self._unwritten:
            append_row(self._path, self._unwritten.pop(0) | {"step": self.step})

    def start_over(self) -> None:
        """Forget the rows so far, and keep new ones until `write_to`. The peak is carried over."""
        self._path, self.cache_bytes, self._carried_peak = None, 0, self.peak_bytes
        for rows in (self._unwritten, self.stages, self._history):
            rows.clear()

    def mark(self, stage: str, step: int | None = None, *, may_estimate: bool = False) -> Row:
        """Log a row. Its `peak_bytes` is the most that was held since the row before."""
        self.step, self._gpu = self.step if step is None else step, gpu.current()
        self.sampler.has_cache, is_new = bool(self.cache_bytes), stage not in self.stages
        if is_new:
            exact = not (may_estimate and self.sampler.latest.worker_count)
            exact = exact or self.sampler.can_afford()
        else:
            exact = self.sampler.can_afford(FOR_A_ROW)
        row = {"stage": stage, "step": self.step, "rank": self.rank, "time": time.time()}
        row |= self._describe(self.sampler.read() if exact else self.sampler.estimate())
        peak, self._carried_peak = max(self.sampler.take_peak(), self._carried_peak), 0
        row |= {"estimated": not exact, "peak_bytes": peak, "limit_bytes": self.limit_bytes}
        if self.resets_device_peak and self._gpu is not None:
            gpu.api().reset_peak_memory_stats(self._gpu)
        with self._lock:
            self._remember(row)
            if self._path:
                append_row(self._path, row)
            elif is_new:
                self._unwritten.append(row)
            add_to_stages(self.stages, row)
        return row

    def timed(self, batches: Iterable[T]) -> Iterator[T]:
        """Yield from a loader and time the waits, to tell whether it is too slow for the model."""
        asked = time.monotonic()
        for batch in batches:
            # The first batch of all includes starting the workers.
            arrived = time.monotonic()
            waited = arrived - asked if self._looped_seconds else 0.0
            self.waited_seconds += waited
            yield batch
            asked = time.monotonic()
            self._looped_seconds += waited + asked - arrived

    def held_now(self) -> int:
        """A cheap estimate, fast enough for every step."""
        return self.sampler.estimate().held

    def forget_warm_up(self) -> None:
        """Judge growth from here on."""
        with self._lock:
            self._history.clear()

    def table(self) -> str:
        return stage_table(self.stages.values())

    @property
    def findings(self) -> list[Finding]:
        """What looks wrong so far, as dicts of `kind` and `message`."""
        self.diagnose()
        return list(self._found.values())

    def report(self, finding: Finding) -> None:
        """Keep the latest finding of each kind, and log the first."""
        if finding["kind"] not in self._found:
            log.warning(finding["message"])
        self._found[finding["kind"]] = finding

    def _tick(self) -> None:
        self.on_tick()
        now = time.monotonic()
        with self._lock:
            if now > self._remembered_at + HISTORY_SECONDS:
                self._remember(self._describe(self.sampler.latest))
            if now > self._next_diagnosis and self._history:
                self._next_diagnosis = now + SETTLING_SECONDS / 3
                if now - self._history[0].seconds > SETTLING_SECONDS:
                    self.diagnose()

    def _describe(self, reading: Reading) -> Row:
        row = breakdown(reading) | {"cache_bytes": self.cache_bytes}
        row |= {"open_files": open_files(), "device": gpu.read(self._gpu)}
        return row | {"sampling_seconds": self.sampling_seconds}

    def _remember(self, row: Row) -> None:
        self._remembered_at = seconds = time.monotonic()
        sample = Sample(seconds, findings.parts_of(row))
        if self._history and seconds - self._history[-1].seconds < self._spacing:
            sample = self._history.pop().merged(sample)
        self._history.append(sample)
        if len(self._history) == HISTORY_LENGTH:  # halve it, or the monitor itself would leak
            self._history = list(map(Sample.merged, self._history[::2], self._history[1::2]))
            self._spacing = (seconds - self._history[0].seconds) / len(self._history)

    def diagnose(self) -> None:
        with self._lock:
            room = dict.fromkeys(findings.PARTS, self.limit_bytes - self.held_bytes)
            room["open_files"] = open_file_limit() - open_files()
            if device := gpu.read(self._gpu):
                room["device"] = device["limit_bytes"] - device["allocated_bytes"]
            found = findings.growth(self._history, room, self.held_bytes)
            for finding in found + findings.starvation(self.waited_seconds, self._looped_seconds):
                self.report(finding)
