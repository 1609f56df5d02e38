"""A memory log for any loop: a row at each mark, the peaks in between, and findings."""

import os
import threading
import time
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Self, TypeVar

from . import findings, gpu, highest
from .allocator import release_freed_memory
from .budget import MemoryBudget
from .diagnosis import Diagnosis
from .findings import Finding, Sample
from .highest import Peak, Variables
from .measure import open_file_limit, open_files
from .rows import Row, add_to_stages, append_row, breakdown, stage_table
from .sampler import FOR_A_ROW, Sampler
from .sizes import parse_size
from .tree import Reading
from .verdicts import Situation, Verdicts
from .waits import Waits

T = TypeVar("T")

HISTORY_LENGTH = 512
HISTORY_SECONDS = 3  # the longest gap in the history, for a loop that makes few marks
DIAGNOSIS_SECONDS, SNAPSHOT_SECONDS = 2, 0.3


class MemoryMonitor:
    """Logs what this process and all its descendants hold.

        with MemoryMonitor("memory.jsonl") as monitor:
            monitor.mark("loaded")
            for step, batch in enumerate(monitor.timed(loader)):
                ...
                monitor.mark("train", step)
        print(monitor.table(), monitor.findings)

    A PSS sample is slow, so a repeated stage gets one only as often as the time budget allows.
    In between, its rows come from each process's RSS and say `"estimated": true`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        limit: str | int = "auto",
        rank: int = 0,
        pid: int | None = None,
        probe: bool = True,
    ) -> None:
        """`pid` names another process to watch. Without the probe, no line or variable is named."""
        self._pid, self.sampler = pid, Sampler(pid)
        self.diagnosis = Diagnosis(pid or os.getpid(), probe)
        self.sampler.on_tick = self._tick
        self.sampler.limit = self.limit_bytes = (
            MemoryBudget.now(limit, self.held_bytes).ceiling
            if limit == "auto"
            else parse_size(limit)
        )
        self.rank, self.step = rank, 0
        self.cache_bytes = 0  # shared memory may grow this far without it being a leak
        self.resets_device_peak = False  # at each row; someone else's loop may be reading it
        self.waits = Waits()
        self.on_tick: Callable[[], None] = lambda: None
        self.listeners: list[Callable[[], None]] = []  # which may take their time, after `on_tick`
        self.room: Callable[[], MemoryBudget] = lambda: MemoryBudget.now(limit, self.held_bytes)
        self.last_step: int | None = None  # if it is known; growth that ends before it is harmless
        self.stages: dict[str, Row] = {}

        self._gpu = gpu.current()
        self._path: Path | None = None
        self._unwritten: list[Row] = []
        self._history: list[Sample] = []
        self._lowest: Reading | None = None  # of the ticks since the history's last sample
        self._latest_row: Row = {"open_files": 0, "device": {}}
        self._spacing = 0.0
        self._carried_peak = self._quiet_until_step = 0
        self._verdicts = Verdicts(self.diagnosis)
        self._first_step = time.monotonic(), 0  # from which the run's speed is judged
        self._logged: list[tuple[str, str | None]] = []  # the findings that a row last had
        self._remembered_at = self._next_diagnosis = time.monotonic()
        self._lock = threading.RLock()
        if path is not None:
            self.write_to(path)

    def __enter__(self) -> Self:
        self.diagnosis.start(self.diagnosis.folder)
        self._allow_snapshots()
        self.sampler.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.sampler.__exit__()
        self._read_news()
        self.diagnosis.stop()
        self.diagnose()

    @property
    def held_bytes(self) -> int:
        return self.sampler.latest.held

    @property
    def peak_bytes(self) -> int:
        return self.sampler.peak

    @property
    def peak(self) -> Peak:
        """The line at which the memory was highest, and the largest variables then."""
        with self._lock:
            self._read_news()
            return self.diagnosis.peak(self.peak_bytes)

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
        self.diagnosis.end_of_stage(stage)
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
            found = self._verdicts.all()
            # So that the log of a run that is killed still says what was growing.
            if (names := [(each["kind"], each["culprit"]) for each in found]) != self._logged:
                row["findings"], self._logged = found, names
            if self._path:
                append_row(self._path, row)
            elif is_new:
                self._unwritten.append(row)
            add_to_stages(self.stages, row)
        return row

    def timed(self, batches: Iterable[T]) -> Generator[T, None, None]:
        """Yield from a loader and time the waits, to tell whether it is too slow for the model."""
        return self.waits.timed(batches)

    def held_now(self) -> int:
        """A cheap estimate, fast enough for every step."""
        return self.sampler.estimate().held

    def forget_warm_up(self, until_step: int = 0) -> None:
        """Judge growth from here on. Before that step, announce only what a variable explains."""
        with self._lock:
            self._quiet_until_step, self._first_step = until_step, (time.monotonic(), self.step)
            self._history.clear()

    def table(self) -> str:
        return stage_table(self.stages.values())

    @property
    def findings(self) -> list[Finding]:
        """What looks wrong so far, as dicts of `kind`, `message`, `culprit` and `location`."""
        self.diagnose()
        return sorted(self._verdicts.all(), key=lambda each: not each["culprit"])

    def report(self, finding: Finding) -> None:
        """Keep the latest finding of each kind, and log the first."""
        self._verdicts.add_event(finding)

    def explain(self, part: str) -> Finding | None:
        """The variable that makes a part grow, for a caller who knows that it does."""
        with self._lock:
            self._read_news()
            found = self._verdicts.explanations(self._room())
        return next((each.finding for each in found if each.part == part), None)

    def look_now(self) -> None:
        """Between two steps, where nothing can be mistaken for growth."""
        release_freed_memory()  # which makes room for the snapshot
        self.sampler.estimate()
        self.sampler.workers_rate = 0  # they have made the batches that were asked for
        self._allow_snapshots()
        self.diagnosis.look_now()

    def device_holders(self, error: BaseException) -> Variables:
        """The largest variables on the GPUs, with those of the functions that `error` has ended."""
        self.diagnosis.look_now(error)
        self._read_news()
        return self.diagnosis.device_holders() or []

    def note_high(self, pid: int, level: int, function: str, location: str) -> None:
        with self._lock:
            self.diagnosis.highest.add_high(pid, highest.High(level, function, location))

    def _read_news(self) -> None:
        with self._lock:
            latest = self.sampler.latest
            self.diagnosis.read(highest.Reading(latest.held, latest.levels))

    def _allow_snapshots(self) -> None:
        room = self.room()  # a limit that has been passed is evidently not one that kills
        left = room.headroom(0) if room.held < room.limit else room.available
        # The workers go on growing during a snapshot, and a guard in the main process waits.
        self.diagnosis.allow(max(0, left - int(SNAPSHOT_SECONDS * self.sampler.workers_rate)))

    def _tick(self) -> None:
        self.on_tick()
        self._read_news()
        self._allow_snapshots()
        now = time.monotonic()
        with self._lock:
            # A reading from the middle of a slow step would pass its activations off as the floor.
            if not self._lowest or self.held_bytes <= self._lowest.held:
                self._lowest = self.sampler.latest
            if now > self._remembered_at + HISTORY_SECONDS:
                self._remember(self._describe(self._lowest))
            if now > self._next_diagnosis and self._history:
                self._next_diagnosis = now + DIAGNOSIS_SECONDS
                self.diagnose(is_final=False)
        for listener in list(self.listeners):
            listener()

    def _describe(self, reading: Reading) -> Row:
        row = breakdown(reading) | {"cache_bytes": self.cache_bytes}
        device = self.diagnosis.fullest_card() if self._pid else gpu.read(self._gpu)
        row |= {"open_files": open_files(self._pid), "device": device}
        return row | {"sampling_seconds": self.sampling_seconds}

    def _remember(self, row: Row) -> None:
        self._remembered_at = seconds = time.monotonic()
        sample = Sample(seconds, findings.parts_of(row))
        if self._history and seconds - self._history[-1].seconds < self._spacing:
            sample = self._history.pop().merged(sample)
        self._history.append(sample)
        self._latest_row, self._lowest = row, None
        if len(self._history) == HISTORY_LENGTH:  # halve it, or the monitor itself would leak
            self._history = list(map(Sample.merged, self._history[::2], self._history[1::2]))
            self._spacing = (seconds - self._history[0].seconds) / len(self._history)

    def diagnose(self, is_final: bool = True) -> None:
        """Unless it is final, a finding is announced only once the growth has lasted."""
        with self._lock:
            self._read_news()
            settled = self.diagnosis.settled - time.time() + time.monotonic()  # after the imports
            now = Situation(
                history=[sample for sample in self._history if sample.seconds >= settled],
                room=self._room(),
                held=self.held_bytes,
                minutes_left=self._minutes_left(),
                starved=findings.starvation(self.waits.seconds, self.waits.looped_seconds),
                is_warming_up=self.step < self._quiet_until_step,
            )
            self._verdicts.judge(now, is_final)

    def _minutes_left(self) -> float | None:
        began, first = self._first_step
        if self.last_step is None or self.step <= first:
            return None
        return (time.monotonic() - began) / 60 * (self.last_step - self.step) / (self.step - first)

    def _room(self) -> dict[str, int]:
        is_past = self.peak_bytes > self.limit_bytes
        room = dict.fromkeys(findings.PARTS, 0 if is_past else self.limit_bytes - self.held_bytes)
        room["open_files"] = open_file_limit() - self._latest_row["open_files"]
        if device := self._latest_row["device"]:
            room["device"] = device["limit_bytes"] - device["allocated_bytes"]
        return room
