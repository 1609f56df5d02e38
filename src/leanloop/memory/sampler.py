"""Following a process tree's memory closely, for a small share of the time."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Self

import psutil

from .sizes import GIB, MIB
from .tree import Reading, Tree

log = logging.getLogger(__name__)

TICK_SECONDS, SHORTEST_TICK_SECONDS = 0.1, 0.02
# Near the limit, a tick comes before the rest could be used up: at this much a second, or at
# three times the growth that was lately seen.
SUDDEN_GROWTH = GIB
# Shares of the time that PSS samples may take: while nothing happens, while memory moves or the
# limit is near, for a row of the log, and while copy-on-write may be nearing the limit.
CALM, BUSY, FOR_A_ROW, URGENT = 0.005, 0.015, 0.02, 0.05
FIRST_COPIES = 32 * MIB  # what a forked worker that was never read may have copied
WHOLE_SHARE = 0.024  # for all sampling together; above it, a PSS sample waits if it can


class Sampler:
    """One thread reads every process's RSS at each tick. Another reads the PSS, which is slow."""

    def __init__(self, main: int | None = None) -> None:
        self._started = self._pss_at = time.monotonic()
        began, self._tree = time.thread_time(), Tree(main)
        self.seconds = self._pss_cost = time.thread_time() - began
        self.latest = self._tree.estimate()
        self.peak = self._peak_since_asked = self._held_at_pss = self.latest.held
        self.main_peak = 0  # of its anonymous pages, since someone last set this
        self.limit = float("inf")
        self.has_cache = False
        self.whole_share, self.tick_seconds = WHOLE_SHARE, TICK_SECONDS
        self.on_tick: Callable[[], None] = lambda: None
        self._pause, self._growth_rate, self._at_last_tick = TICK_SECONDS, 0.0, self._growing()
        self.workers_rate = 0.0  # the fastest growth of late, in a second
        self._workers_at_last_tick = self.latest.workers.private
        self._unseen_rate = 0.0  # of copy-on-write, which only a PSS sample shows
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=[job], name="memory monitor", daemon=True)
            for job in (self._tick, self._sample_pss_when_due)
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()

    def estimate(self) -> Reading:
        """Fast enough for every step."""
        with self._lock:
            began = time.thread_time()
            # Each worker maps the same pages of a cache, so their RSS would count them many times.
            self.latest = self._tree.estimate(with_shared=not self.has_cache)
            self._peak_since_asked = max(self._peak_since_asked, self.latest.peak)
            self.peak = max(self.peak, self.latest.peak)
            self.main_peak = max(self.main_peak, self.latest.main_peak)
            self.seconds += time.thread_time() - began
            return self.latest

    def read(self) -> Reading:
        """Take a PSS sample, which costs about 30 ms for each GiB of each process."""
        began = time.thread_time()
        self._tree.sample_pss()
        with self._lock:
            self._pss_cost = time.thread_time() - began
            self.seconds += self._pss_cost
            estimated, now = self.latest, time.monotonic()
            read = self.estimate()
            unseen = (read.workers.private - read.workers.anonymous) - (
                estimated.workers.private - estimated.workers.anonymous
            )
            self._unseen_rate = unseen / max(1, now - self._pss_at)
            self._pss_at, self._held_at_pss = now, read.held
            return read

    def can_afford(self, share: float = float("inf")) -> bool:
        """Whether a PSS sample now keeps to this share since the last, and to the whole share."""
        now = time.monotonic()
        is_within = self.seconds + self._pss_cost < self.whole_share * (now - self._started)
        # Copy-on-read is diagnosed from PSS samples alone, so they must not be rare meanwhile.
        is_copying = share < 1 and self._unseen_rate > MIB / 2
        return self._is_older(CALM) or ((is_within or is_copying) and self._is_older(share))

    @property
    def has_unread_processes(self) -> bool:
        return self._tree.has_changed

    def leave_out(self, pid: int) -> None:
        """For a process that the monitor's own thread has started."""
        self._tree.left_out = {pid}

    def take_peak(self) -> int:
        """The most that was held since the last call."""
        with self._lock:
            peak, self._peak_since_asked = self._peak_since_asked, self.latest.held
        return peak

    def _is_older(self, share: float) -> bool:
        return time.monotonic() - self._pss_at >= self._pss_cost / share

    def _repeat(self, job: Callable[[], float]) -> None:
        pause, has_failed = TICK_SECONDS, False
        while not self._closing.wait(pause):
            try:
                pause = job()
            except (OSError, MemoryError, psutil.Error):
                pass  # even /proc takes a file descriptor and memory, and a command may have ended
            except Exception:  # the guard runs on this thread, and must outlive a fault in the rest
                if not has_failed:
                    log.exception("The memory monitor has met an error, and goes on.")
                has_failed = True

    def _tick(self) -> float:
        spare = self.limit - self.estimate().held
        earlier, self._workers_at_last_tick = (
            self._workers_at_last_tick,
            self.latest.workers.private,
        )
        rate = (self.latest.workers.private - earlier) / self._pause
        self.workers_rate = max(0.02**self._pause * self.workers_rate, rate)
        began = time.thread_time()
        self.on_tick()
        self.seconds += time.thread_time() - began
        before, self._at_last_tick = self._at_last_tick, self._growing()
        self._growth_rate = max(0.9 * self._growth_rate, (self._growing() - before) / self._pause)
        seconds_left = spare / max(SUDDEN_GROWTH, 3 * self._growth_rate)
        self._pause = max(SHORTEST_TICK_SECONDS, min(self.tick_seconds, seconds_left))
        return self._pause

    def _growing(self) -> int:
        """A step that only returns to the peak of the one before is no danger."""
        return self.main_peak + self.latest.workers.private

    def _sample_pss_when_due(self) -> float:
        held = self.latest.held
        is_busy = abs(held - self._held_at_pss) > held / 50 or held > 0.8 * self.limit
        is_busy = is_busy or self.has_unread_processes
        unseen = self._unseen_rate * (time.monotonic() - self._pss_at)
        unseen += self.has_unread_processes * self.latest.worker_count * FIRST_COPIES
        is_urgent = unseen > abs(self.limit - held) / 3
        if self.can_afford(BUSY if is_busy else CALM) or (is_urgent and self._is_older(URGENT)):
            self.read()
        return 2 * self.tick_seconds
