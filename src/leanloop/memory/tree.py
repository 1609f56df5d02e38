"""What a process tree holds: its PSS now and then, and the change in its RSS since."""

import os
import re
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from .measure import (
    RssSample,
    Usage,
    descendants,
    read_proc,
    read_process,
    read_rss,
    reset_high_water_mark,
)
from .sizes import MIB


@dataclass(frozen=True)
class Reading:
    main: Usage
    workers: Usage  # every descendant
    worker_count: int
    measure: str  # "pss"; or "pss_total", "uss" or "rss" where the system offers nothing better
    peak: int  # since the estimate before
    main_peak: int  # the same for the main process's anonymous pages
    levels: dict[int, int] = field(default_factory=dict)  # each one's anonymous pages

    @property
    def held(self) -> int:
        return self.main.held + self.workers.held


class PssSample(NamedTuple):
    processes: dict[int, tuple[Usage, RssSample]]  # by pid, each with its RSS at that moment
    measure: str
    system_shared: int

    def uncounted(self, main: int, living: Container[int]) -> int:
        """The least of the main process's own pages that are not counted for the living."""
        usages = (usage for pid, (usage, _) in self.processes.items() if pid in living)
        return self.processes[main][0].anonymous - sum(each.held - each.shared for each in usages)


class Tree:
    """`sample_pss` may run on one thread while `estimate` goes on being called on another."""

    def __init__(self, main: int | None = None) -> None:
        self._main = main or os.getpid()
        self._rss: dict[int, RssSample] = {}  # at the latest estimate
        self._newborn: dict[int, RssSample] = {}  # the lowest RSS of those that have no PSS yet
        self.has_changed = False  # whether a process has come or gone since the PSS sample
        self.left_out: set[int] = set()  # helpers of the monitor's own
        self._at_fork: dict[int, int] = {}  # see `_without_inherited`
        self._pss = self._steady_pss() or _read_pss(self._main, _members(self._main))
        # A main process that was itself forked shares some pages with its parent.
        self._outside = max(0, self._pss.uncounted(self._main, self._pss.processes))

    def sample_pss(self) -> None:
        if not self._is_rss_enough():
            self._pss = self._steady_pss() or self._pss

    def _steady_pss(self) -> PssSample | None:
        # A process that comes or goes meanwhile changes the others' shares of their common pages.
        # So does a probe's snapshot, which would otherwise pass for a worker.
        for _ in range(4):
            before = _members(self._main)
            if not any(map(is_snapshot, before.keys() - {self._main})):
                pss = _read_pss(self._main, before.keys() - self.left_out)
                if before == _members(self._main):
                    return self._without_inherited(pss)
            time.sleep(0.05)
        return None

    def estimate(self, with_shared: bool = True) -> Reading:
        """The PSS sample, plus what each process has gained since. It misses copy-on-write."""
        pss, before = self._pss, self._rss
        known, measure, system_shared = pss
        self._rss = rss = {}
        for pid in {*known, *_descendants(self._main)}:
            with suppress(psutil.Error):  # it has just exited
                rss[pid] = read_rss(pid)
        self.has_changed = rss.keys() != known.keys()
        self._newborn = {
            pid: min(self._newborn.get(pid, rss[pid]), rss[pid], key=lambda each: each.anonymous)
            for pid in rss.keys() - known.keys()
        }
        usages, mapped = {}, 0
        for pid, now in rss.items():
            usage, then = known.get(pid) or (Usage(), self._newborn[pid])
            usages[pid] = _moved(usage, now.anonymous - then.anonymous, now)
            mapped += now.shared - then.shared
        if not (main := usages.pop(self._main, None)):
            raise psutil.NoSuchProcess(self._main)
        workers = Usage(*map(sum, zip(*usages.values(), strict=True)))

        # Several processes may map the same pages, so new mappings count little beyond the growth
        # of the system's shared memory.
        shared = max(mapped, -main.shared - workers.shared) if with_shared else 0
        if shared > (slack := main.held // 10):
            shared = min(shared, slack + max(0, _system_shared() - system_shared))
        gone = (usage for pid, (usage, _) in known.items() if pid not in rss)
        inherited = sum(usage.held - usage.shared - usage.private for usage in gone)
        if measure == "pss":
            # An exiting process shows no memory, but keeps its share of the forked pages a while.
            inherited = max(inherited, pss.uncounted(self._main, rss) - self._outside)
        main = main._replace(held=main.held + shared + inherited, shared=main.shared + shared)
        spikes = _spikes(before, rss)
        # What the other processes gained meanwhile may have come only after a spike.
        gains = {pid: rss[pid].anonymous - before[pid].anonymous for pid in spikes}
        extra = (spike - max(0, sum(gains.values()) - gains[pid]) for pid, spike in spikes.items())
        peak = main.held + workers.held + max([0, *extra])
        main_peak = main.anonymous + spikes.get(self._main, 0)
        # So that a worker's next spike shows too. The main process's mark is the user's ru_maxrss.
        for pid in usages:
            now = rss[pid]
            if now.highest_rss - now.rss > 4 * MIB and reset_high_water_mark(pid):
                rss[pid] = now._replace(highest_rss=now.rss)
        levels = {pid: now.anonymous for pid, now in rss.items()}
        return Reading(main, workers, len(usages), measure, peak, main_peak, levels)

    def _without_inherited(self, pss: PssSample) -> PssSample:
        """Where shared pages count in full for everyone, a fork counts for what it has gained."""
        if pss.measure != "rss":
            return pss
        processes, before, self._at_fork = dict(pss.processes), self._at_fork, {}
        for pid, (usage, now) in pss.processes.items():
            if pid != self._main and (parent := _forked_from(pid)) in pss.processes:
                first = min(self._newborn.get(pid, now).rss, pss.processes[parent][1].rss)
                self._at_fork[pid] = inherited = min(before.get(pid, first), usage.held)
                own = usage.held - inherited
                processes[pid] = usage._replace(held=own, private=own), now
        return pss._replace(processes=processes)

    def _is_rss_enough(self) -> bool:
        """It is for a single process that shares no page with anyone."""
        known, now = self._pss.processes, read_rss(self._main)
        usage, then = known[self._main]
        is_unshared = usage.held == usage.anonymous and not then.shared and not now.shared
        return is_unshared and len(known) == 1 and len(_members(self._main)) == 1


def read_tree() -> Reading:
    return Tree().estimate()


def is_snapshot(pid: int) -> bool:
    """Only a probe's snapshot has no signal to send to its parent as it ends."""
    return _stat(pid)[35:36] == [b"0"]


def _members(main: int) -> dict[int, list[bytes]]:
    """Each process, with a count that moves whenever a child of it has ended."""
    return {pid: _stat(pid)[8:9] for pid in (main, *descendants(main))}


def _forked_from(pid: int) -> int | None:
    """Its parent, unless it has started another program."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.cmdline() == psutil.Process(process.ppid()).cmdline():
            return process.ppid()
    return None


def _stat(pid: int) -> list[bytes]:
    return read_proc(f"{pid}/stat").rpartition(b")")[2].split()


def _read_pss(main: int, pids: Iterable[int]) -> PssSample:
    processes = {}
    for pid in set(pids) - {main}:
        with suppress(psutil.Error):
            processes[pid] = read_process(pid)[:2]
    usage, now, measure = read_process(main)
    return PssSample(processes | {main: (usage, now)}, measure, _system_shared())


def _descendants(pid: int) -> list[int]:
    """Cheap, but Linux only and blind to those of other threads, which `_members` finds."""
    children = map(int, read_proc(f"{pid}/task/{pid}/children").split())
    return [each for child in children for each in (child, *_descendants(child))]


def _moved(usage: Usage, gain: int, now: RssSample) -> Usage:
    gain = max(gain, usage.shared - usage.held)
    private = max(0, usage.private + gain)
    return Usage(usage.held + gain, usage.shared, private, now.anonymous, now.rss, now.reserved)


def _spikes(before: dict[int, RssSample], after: dict[int, RssSample]) -> dict[int, int]:
    """A new high-water mark reveals a spike that came and went between two estimates."""
    return {
        pid: now.highest_rss - now.rss if now.highest_rss > before[pid].highest_rss else 0
        for pid, now in after.items()
        if pid in before
    }


def _system_shared() -> int:
    found = re.search(rb"\nShmem:\s+(\d+)", read_proc("meminfo"))
    return int(found[1]) * 1024 if found else 0
