"""A thread in each process that takes a census whenever the process has grown.

It writes what it finds to a file at once, so that nothing is lost with a worker or a killed script.
"""

import _thread
import atexit
import json
import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from itertools import chain
from typing import Any

from .. import gpu
from ..measure import open_files, read_rss
from . import copies, roots
from .census import Census
from .heap import Heap, HeapHistory
from .registries import MOST_COPIED_BYTES, GrowingRegistries
from .threads import InBackward, frames, paused, refuse_during_backward
from .trends import Tick, Trends

TICK_SECONDS = 0.2
GROWTH = {"bytes": 2**22, "shared": 2**22, "device": 2**22, "files": 16}  # that calls for a census
AT_A_WORKERS_START = GROWTH | {"bytes": 12 * 2**20}
# The shares of the time that censuses may take: while something grows, and otherwise.
WHILE_GROWING, OTHERWISE = 0.04, 0.008
FIRST_CENSUSES, AT_FIRST = 6, 0.25  # a fast leak must be named before it ends the run
UNEXPLAINED = 3  # after so many new highs that no variable explains, libraries are searched too
# A program has started after so many ticks without an import. On a slow machine it takes as many as
# the imports did.
QUIET_TICKS = 15
MANY_IMPORTS = 20  # growth is judged anew after so many
WHOLE_WALK_BYTES = 16 * 2**20  # of its parent's pages, that a forked process copies once


class Probe:
    def __init__(self, forked_from: "Probe | None" = None) -> None:
        is_worker = bool(forked_from) or "--multiprocessing-fork" in sys.orig_argv
        self.report: dict[str, Any] = {"pid": os.getpid(), "born": time.time()}
        self.report |= {"is_worker": is_worker, "settled": time.time(), "suspects": [], "walks": []}
        self.lock = threading.RLock()  # held during a census
        self.is_stopped = self.is_setting_up = False
        self._censuses = 0
        self.surveyed: list[copies.Surveyed] = []  # for the workers that this process forks
        self._inherited, self._next_survey = forked_from.surveyed if forked_from else [], 0.0
        # A walk copies the pages that it reads, so a forked one starts with its own frames.
        self._parents_frames = set(map(id, frames())) if forked_from else set()
        self._is_forked, self._has_walked_all = bool(forked_from), False
        self.trends, self._modules = Trends(), len(sys.modules)
        self._modules_at_last_tick = self._quiet_ticks = self._importing_ticks = 0
        self._recent: deque[dict[str, int]] = deque(maxlen=3)  # levels, whose least is the floor
        self._highs: dict[str, int] = {}
        self._lows: dict[str, int] = {}  # since the last census
        self._heap: HeapHistory | None = None
        self._census_at, self._cost, self._unexplained = 0.0, 0.0, 0
        self._registries, self._next_search = GrowingRegistries(), UNEXPLAINED
        self._next_copy_check = 0.0

    def run(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # signals are for the program's own threads
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not self.is_stopped:
            time.sleep(TICK_SECONDS)
            with suppress(Exception):  # a diagnosis must never end a run
                self._tick()

    def survey(self) -> None:
        began = time.monotonic()
        if sys.platform == "linux" and began > self._next_survey:
            self._next_survey = began + 1  # a signal's handler may fork during the walk
            with (
                suppress(Exception),
                paused(before_a_fork=True),
                closing(Census(roots.own_roots())) as census,
            ):
                census.take()
                self.surveyed = copies.survey(census)
            self._next_survey = began + max(0.5, (time.monotonic() - began) / OTHERWISE)

    def look_now(self) -> None:
        """Between two steps, no activations can be mistaken for growth, so one rise is enough."""
        with suppress(Exception):
            now = Tick(time.time(), _levels(), [])
            self._retrying(lambda: self._take_census(now, now.levels, least_rises=1))

    def _tick(self) -> None:
        self._quiet_ticks += len(sys.modules) == self._modules_at_last_tick
        self._importing_ticks += len(sys.modules) != self._modules_at_last_tick
        self._modules_at_last_tick = len(sys.modules)
        if self.is_setting_up or len(sys.modules) > self._modules + MANY_IMPORTS:
            self._modules, self._censuses = len(sys.modules), 0
            self._highs, self._lows, self._heap, self._unexplained = {}, {}, None, 0
            self._recent.clear()
            self.trends.first_seen = None
            if self.is_setting_up or self._quiet_ticks < max(QUIET_TICKS, self._importing_ticks):
                self._quiet_ticks = 0
                self._publish(settled=time.time())
            return
        with self.lock:
            profiler = sys.modules.get("torch.autograd.profiler")  # it would record this thread
            if self.is_stopped or getattr(profiler, "_is_profiler_enabled", False):
                return
            now = Tick(time.time(), _levels(), *roots.running_code())
        self.trends.ticks.append(now)
        self._recent.append(now.levels)
        floors = {measure: min(levels[measure] for levels in self._recent) for measure in GROWTH}
        self._highs = floors | self._highs
        self._lows = {key: min(size, self._lows.get(key, size)) for key, size in floors.items()}
        if self._is_due(now.seconds - self._census_at, floors):
            with self._declaring_copies():
                self._retrying(lambda: self._take_census(now, floors))
        if self._inherited and now.seconds > self._next_copy_check:
            self._next_copy_check = now.seconds + max(0.5, (now.seconds - self.report["born"]) / 20)
            self._check_copies()

    def _is_due(self, waited: float, floors: dict[str, int]) -> bool:
        def is_above(marks: dict[str, int]) -> bool:
            return any(floors[k] > marks[k] + max(least[k], marks[k] // 100) for k in GROWTH)

        least = AT_A_WORKERS_START if self.report["is_worker"] and not self._censuses else GROWTH
        age = time.time() - self.report["settled"]
        if self.report["is_worker"] and self._censuses == 2 and self.trends.has_rises:
            return waited > 2 * TICK_SECONDS  # a small cache is soon full, so confirm it at once
        if is_above(self._highs):
            share = AT_FIRST if self._censuses < FIRST_CENSUSES else WHILE_GROWING
            return waited > max(2 * TICK_SECONDS, self._cost / share, min(30, age / 30))
        # A suspect is looked at again, since it may have levelled off or been freed.
        suspects = self.report["suspects"]
        is_open = any(not (s["is_level"] and s["is_bounded"]) for s in suspects)
        is_rising = any(not (s["is_level"] or s["shrank"]) for s in suspects)
        share = WHILE_GROWING if is_rising else OTHERWISE
        return (is_open or is_above(self._lows)) and waited > max(1, self._cost / share, age / 20)

    @contextmanager
    def _declaring_copies(self) -> Iterator[None]:
        """All workers walk at about the same time, and their RSS does not show what they copy."""
        size = 0 if self._parents_frames or self._has_walked_all else WHOLE_WALK_BYTES
        size += MOST_COPIED_BYTES if self._unexplained >= self._next_search else 0
        if not (self._is_forked and size):
            yield
            return
        earlier = self.report["walks"]
        self._publish(walks=[*earlier, (size, math.inf)])
        try:
            yield
        finally:
            self._publish(walks=[*earlier, (size, time.time())])

    def _retrying(self, action: Callable[[], None]) -> None:
        for _ in range(20):
            with suppress(InBackward), self.lock:
                refuse_during_backward()
                if not self.is_stopped:
                    action()
                return
            time.sleep(0.02)

    def _take_census(self, now: Tick, floors: dict[str, int], least_rises: int = 2) -> None:
        if self._unexplained >= self._next_search:  # a few times in a row, then ever more rarely
            self._registries.search()
            self._next_search = self._unexplained * 4 // 3
        heap, began = Heap.now(floors["bytes"]), time.thread_time()
        highs = {key for key in GROWTH if floors[key] > self._highs[key] + GROWTH[key]}
        # A worker's shared memory also rises as it reads a cache, which a search would not explain.
        is_high = bool(highs - {"shared"} if self.report["is_worker"] else highs)
        starts = chain(roots.own_roots(), self._registries.roots())
        if self._parents_frames:
            starts = chain(roots.frame_roots(self._parents_frames))
        with paused(), closing(Census(starts)) as census:
            census.take()
            self.trends.add(census, now, floors, heap.holes)
        self._census_at, self._cost = time.time(), time.thread_time() - began
        self._highs, self._lows = {k: max(floors[k], self._highs[k]) for k in GROWTH}, floors
        self._censuses += 1
        self._has_walked_all |= not (self._parents_frames or census.is_late)
        self._heap = self._heap or HeapHistory(heap)
        self._heap.add(heap)
        suspects, grown = self.trends.suspects(least_rises), self._heap.growth()
        is_explained = grown["to_come"] or (grown["gain"] > 0 and grown["is_mostly_holes"])
        self._unexplained += is_high and not (suspects or is_explained)
        if self._unexplained >= (UNEXPLAINED if self.trends.has_rises else 2):
            self._parents_frames.clear()
        # Only a whole walk, of the libraries too, shows that no variable holds the memory.
        is_known = is_explained or (self._unexplained >= 2 * UNEXPLAINED and not census.is_late)
        if (
            suspects
            or self.report["suspects"]
            or self.report.get("heap")
            or (is_known and self._censuses > UNEXPLAINED)
        ):
            self._publish(suspects=suspects, heap=grown if is_known else None)

    def _check_copies(self) -> None:
        """Containers that were built in one loop share their pages, so a Dataset's comes first."""
        copied = [(each.copied_bytes(), each) for each in self._inherited]
        most = max(size for size, _ in copied)
        likely = [
            (size, each) for size, each in copied if size >= most / 3 and size > each.size / 5
        ]
        if likely:
            size, each = max(likely, key=lambda pair: ("dataset" in pair[1].name.traits, pair[0]))
            self._publish(copied=asdict(each.name) | {"size": size, "whole": each.size})

    def _publish(self, **news: Any) -> None:
        self.report = self.report | news | {"seen": time.time()}
        is_news = "settled" not in news
        for folder, reader in list(_folders.items()):
            # The folder is made only when there is a finding, so a healthy run leaves nothing.
            if reader != os.getpid() and (is_news or os.path.isdir(folder)):
                os.makedirs(folder, 0o700, exist_ok=True)
                path = os.path.join(folder, str(os.getpid()))
                with open(path, "w") as file:
                    json.dump(self.report, file)
                os.replace(path, f"{path}.json")


_folders: dict[str, int] = {}  # where to report, and which process reads there
_probe: Probe | None = None
_fork: Any = getattr(os, "fork", None)  # which is wrapped only while a probe runs


def attach(folder: str, reader: int) -> None:
    """Report to `folder` from this process, and from each process that it forks."""
    _folders[folder] = reader
    if not _probe:
        _start(Probe())


def detach(folder: str) -> None:
    _folders.pop(folder, None)
    if not _folders:
        _stop()


def current() -> Probe | None:
    return _probe


def _start(probe: Probe) -> None:
    global _probe
    _probe = probe
    if _fork and os.fork is _fork:
        os.fork = _fork_after_a_survey
    _thread.start_new_thread(probe.run, ())  # `threading.enumerate()` stays as the program expects


def _stop() -> None:
    global _probe
    if probe := _probe:
        with probe.lock:
            probe.is_stopped, _probe = True, None
        if _fork and os.fork is _fork_after_a_survey:
            os.fork = _fork


def _fork_after_a_survey() -> int:
    """In a hook of `os.register_at_fork`, a Ctrl-C during the survey would be lost."""
    if probe := _probe:
        with probe.lock:
            probe.survey()
    return int(_fork())


def _before_fork() -> None:
    if _probe:
        _probe.lock.acquire()


def _in_parent() -> None:
    if _probe:
        with suppress(RuntimeError):  # it was attached during the fork
            _probe.lock.release()


def _in_child() -> None:
    if _probe:
        _start(Probe(forked_from=_probe))


def _levels() -> dict[str, int]:
    now = read_rss(os.getpid())
    on_device = gpu.read(gpu.current()).get("allocated_bytes", 0)
    return {
        "bytes": now.anonymous,
        "shared": now.shared,
        "device": on_device,
        "files": open_files(),
    }


atexit.register(_stop)  # a thread that is inside torch while Python exits would abort the process
if _fork:
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
