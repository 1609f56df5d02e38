"""A memory log for any loop: a row at each mark, the peaks in between, and findings."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from . import findings
from .findings import Finding, Sample
from .machine import memory_room
from .measure import current_gpu, open_files, read_device, read_quickly, read_tree
from .rows import Row, add_to_stages, append_row, breakdown, stage_table
from .sizes import parse_size

log = logging.getLogger(__name__)
T = TypeVar("T")

TICK_SECONDS = 0.1
READING_SHARE = 0.013  # of wall time; with the quick readings, sampling stays under 2%
HISTORY_LENGTH = 512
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
    In between, its rows follow the main process alone and say `"estimated": true`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        limit: str | int = "auto",
        rank: int = 0,
    ) -> None:
        self._reading = read_tree()
        self.held_bytes = self.peak_bytes = self._reading.held
        self.limit_bytes = (
            self.held_bytes + memory_room()[1] if limit == "auto" else parse_size(limit)
        )
        self.rank, self.step = rank, 0
        self.cache_bytes = 0  # shared memory may grow this far without it being a leak
        self.sampling_seconds = self.waited_seconds = 0.0
        self.on_tick: Callable[[], None] = lambda: None
        self.stages: dict[str, Row] = {}

        self._gpu = current_gpu()
        self._path: Path | None = None
        self._unwritten: list[Row] = []
        self._stage_peak = self.held_bytes
        self._highest_rss = self._reading.quick.highest_rss
        self._history: list[Sample] = []
        self._spacing = 0.0
        self._found: dict[str, Finding] = {}
        self._looped_seconds = 0.0
        self._started = self._next_reading = self._next_diagnosis = time.monotonic()
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="memory monitor", daemon=True)
        if path is not None:
            self.write_to(path)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._thread.join()
        self.diagnose()

    def write_to(self, path: str | os.PathLike[str]) -> None:
        """Append to `path` from now on, starting with the rows marked so far."""
        self._path = Path(path)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        while self._unwritten:
            append_row(self._path, self._unwritten.pop(0) | {"step": self.step})

    def mark(self, stage: str, step: int | None = None) -> Row:
        """Log a row. Its `peak_bytes` is the most that was held since the row before."""
        with self._lock:
            self.step, self._gpu = self.step if step is None else step, current_gpu()
            row = {"stage": stage, "step": self.step, "rank": self.rank, "time": time.time()}
            row |= self._sample(exact=stage not in self.stages)
            row |= {"peak_bytes": self._stage_peak, "limit_bytes": self.limit_bytes}
            self._stage_peak = self.held_bytes
            if self._path:
                append_row(self._path, row)
            elif stage not in self.stages:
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
        with self._lock:
            self._estimate()
            return self.held_bytes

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

    def _watch(self) -> None:
        while not self._closing.wait(TICK_SECONDS):
            with suppress(OSError):  # a process that is out of file descriptors cannot read /proc
                self._tick()
                self.on_tick()

    def _tick(self) -> None:
        with self._lock:
            now = time.monotonic()
            if now > self._next_reading + 1:  # no mark has taken the reading that is due
                self._sample(exact=True)
            else:
                self._estimate()
            if now > self._next_diagnosis and self._history:
                self._next_diagnosis = now + SETTLING_SECONDS / 3
                if now - self._started - self._history[0].seconds > SETTLING_SECONDS:
                    self.diagnose()

    def _estimate(self) -> None:
        began, now = time.thread_time(), read_quickly()
        # A cache's pages may be counted in the workers already, when this process maps them too.
        self._reading = self._reading.updated(now, with_shared=not self.cache_bytes)
        self.held_bytes = self._reading.held
        # A new high-water mark reveals a spike that came and went between two quick readings.
        spike = now.highest_rss - now.rss if now.highest_rss > self._highest_rss else 0
        self._highest_rss = now.highest_rss
        self._stage_peak = max(self._stage_peak, self.held_bytes + spike)
        self.peak_bytes = max(self.peak_bytes, self._stage_peak)
        self.sampling_seconds += time.thread_time() - began

    def _sample(self, exact: bool) -> Row:
        now = time.monotonic()
        exact = exact or now >= self._next_reading
        if exact:
            began = time.thread_time()
            self._reading = read_tree()
            cost = time.thread_time() - began
            self.sampling_seconds += cost
            self._next_reading = now + cost / READING_SHARE
        self._estimate()
        row = breakdown(self._reading)
        row |= {"estimated": not exact, "cache_bytes": self.cache_bytes}
        row |= {"open_files": open_files(), "device": read_device(self._gpu)}
        row |= {"sampling_seconds": self.sampling_seconds}
        self._remember(now - self._started, row)
        return row

    def _remember(self, seconds: float, row: Row) -> None:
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
            room["open_files"] = _open_file_limit() - open_files()
            if device := read_device(self._gpu):
                room["device"] = device["limit_bytes"] - device["allocated_bytes"]
            found = findings.growth(self._history, room, self.held_bytes)
            for finding in found + findings.starvation(self.waited_seconds, self._looped_seconds):
                if finding["kind"] not in self._found:
                    log.warning(finding["message"])
                self._found[finding["kind"]] = finding


def _open_file_limit() -> int:
    return 2**24 if sys.platform == "win32" else os.sysconf("SC_OPEN_MAX")
