"""What this process and its descendants hold: a PSS sample, kept up to date by RSS samples."""

import os
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass

import psutil

from .measure import RssSample, Usage, read_proc, read_process, read_rss, reset_high_water_mark
from .sizes import MIB


@dataclass(frozen=True)
class Reading:
    main: Usage
    workers: Usage  # every descendant
    worker_count: int
    measure: str  # "pss"; or "pss_total", "uss" or "rss" where the system offers nothing better
    peak: int  # since the estimate before
    main_peak: int  # the same for the main process's anonymous pages

    @property
    def held(self) -> int:
        return self.main.held + self.workers.held


class Tree:
    """`read` may run on one thread while `estimate` goes on being called on another."""

    def __init__(self, main: int | None = None) -> None:
        self._main = main or os.getpid()
        self._rss_samples: dict[int, RssSample] = {}
        self._unread: dict[int, RssSample] = {}  # the first sight of those born since the reading
        self.has_changed = False  # whether a process has come or gone since the reading
        self._truth = self._read_all()
        # A main process that was itself forked shares some pages with its parent.
        self._outside = max(0, _uncounted(self._truth[0], self._main, self._truth[0]))

    @property
    def is_alone(self) -> bool:
        """Whether an RSS sample is as good as a reading, since no page is shared with anyone."""
        known, now = self._truth[0], read_rss(self._main)
        usage, then = known[self._main]
        is_unshared = usage.held == usage.anonymous and not then.shared and not now.shared
        return is_unshared and len(known) == 1 and not psutil.Process(self._main).children()

    def read(self) -> None:
        if self.is_alone:
            return
        # A process that comes or goes meanwhile changes the others' shares of their common pages.
        for _ in range(3):
            before, truth = self._descendants(self._main), self._read_all()
            if before == self._descendants(self._main):
                self._truth = truth
                return

    def estimate(self, with_shared: bool = True) -> Reading:
        """The PSS sample, plus what each process has gained since. It misses copy-on-write."""
        (known, measure, system_shared), before = self._truth, self._rss_samples
        self._rss_samples = rss_samples = {}
        for pid in {*known, *self._descendants(self._main)}:
            with suppress(psutil.Error):  # it has just exited
                rss_samples[pid] = read_rss(pid)
        self.has_changed = rss_samples.keys() != known.keys()
        self._unread = {
            pid: min(
                self._unread.get(pid, rss_samples[pid]), rss_samples[pid], key=lambda g: g.anonymous
            )
            for pid in rss_samples.keys() - known.keys()
        }
        usages, mapped = {}, 0
        for pid, now in rss_samples.items():
            usage, then = known.get(pid) or (Usage(), self._unread[pid])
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
        gone = (usage for pid, (usage, _) in known.items() if pid not in rss_samples)
        inherited = sum(usage.held - usage.shared - usage.private for usage in gone)
        if measure == "pss":
            # An exiting process shows no memory, but keeps its share of the forked pages a while.
            inherited = max(inherited, _uncounted(known, self._main, rss_samples) - self._outside)
        main = main._replace(held=main.held + shared + inherited, shared=main.shared + shared)
        spikes = _spikes(before, rss_samples)
        # What the other processes gained meanwhile may have come only after a spike.
        gains = {pid: rss_samples[pid].anonymous - before[pid].anonymous for pid in spikes}
        extra = (spike - max(0, sum(gains.values()) - gains[pid]) for pid, spike in spikes.items())
        peak = main.held + workers.held + max([0, *extra])
        main_peak = main.anonymous + spikes.get(self._main, 0)
        # So that a worker's next spike shows too. The main process's mark is the user's ru_maxrss.
        for pid in usages:
            now = rss_samples[pid]
            if now.highest_rss - now.rss > 4 * MIB and reset_high_water_mark(pid):
                rss_samples[pid] = now._replace(highest_rss=now.rss)
        return Reading(main, workers, len(usages), measure, peak, main_peak)

    def _read_all(self) -> tuple[dict[int, tuple[Usage, RssSample]], str, int]:
        known = {}
        for child in psutil.Process(self._main).children(recursive=True):
            with suppress(psutil.Error):
                known[child.pid] = read_process(child.pid)[:2]
        usage, now, measure = read_process(self._main)
        return known | {self._main: (usage, now)}, measure, _system_shared()

    def _descendants(self, pid: int) -> list[int]:
        """Cheap, but Linux only and blind to those of other threads, which `read` finds."""
        children = map(int, read_proc(f"{pid}/task/{pid}/children").split())
        return [each for child in children for each in (child, *self._descendants(child))]


def read_tree() -> Reading:
    return Tree().estimate()


def _uncounted(known: dict[int, tuple[Usage, RssSample]], main: int, living: Container[int]) -> int:
    """The least of the main process's own pages that a reading has not counted for the living."""
    counted = sum(usage.held - usage.shared for pid, (usage, _) in known.items() if pid in living)
    return known[main][0].anonymous - counted


def _moved(usage: Usage, gain: int, now: RssSample) -> Usage:
    gain = max(gain, usage.shared - usage.held)
    private = max(0, usage.private + gain)
    return Usage(usage.held + gain, usage.shared, private, now.anonymous, now.rss, now.reserved)


def _spikes(before: dict[int, RssSample], after: dict[int, RssSample]) -> dict[int, int]:
    """A new high-water mark reveals a spike that came and went between two RSS samples."""
    return {
        pid: now.highest_rss - now.rss if now.highest_rss > before[pid].highest_rss else 0
        for pid, now in after.items()
        if pid in before
    }


def _system_shared() -> int:
    found = re.search(rb"\nShmem:\s+(\d+)", read_proc("meminfo"))
    return int(found[1]) * 1024 if found else 0
