"""Killing workers that grow toward the limit, and saying what became of them."""

from typing import Any

from leanloop.data.pool import WorkerKilled, WorkerPool
from leanloop.memory.bounds import WORKER_THREADS, Bound
from leanloop.memory.budget import STOP, MemoryBudget
from leanloop.memory.findings import unnamed
from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.sizes import MIB, format_size
from leanloop.memory.terms import term
from leanloop.memory.tree import Reading
from leanloop.system.console import log
from leanloop.system.errors import OutOfMemory

LEAST_GROWTH = 16 * MIB
USUAL_CAUSES = (
    " The usual causes are large images, the imports of spawned workers, and a source that keeps "
    "something between samples or reads a Python list that belongs in a leanloop.PackedList."
)


class WorkerWatch:
    """The loader's `Supervisor`: it ends workers that grow, and says if new ones may start."""

    def __init__(self, monitor: MemoryMonitor, may_replace: bool) -> None:
        self._monitor, self._may_replace = monitor, may_replace
        self.changes: dict[str, Any] = {}  # to the settings, so far
        self._pools: list[WorkerPool] = []  # a run may have several loaders
        self._bounds: dict[int, Bound] = {}
        self._replacements, self._is_settled = 0, False
        self._copies: int | None = None  # what an estimate misses of replaced workers
        self._main_usual = 0  # the main process's peak in the first step
        # Of the present workers' private memory:
        self._usual = self._latest = self._fastest_rise = self._killed_for = 0

    def watch(self, pool: WorkerPool) -> None:
        if pool in self._pools:
            return
        now = self._monitor.sampler.estimate()
        if not self._pools:
            self._main_usual = self._monitor.sampler.main_peak = now.main.anonymous
        others = [each for each in self._pools if each.pids]
        if self._killed_for or not others:  # or what the others have gained would be forgotten
            self._usual = self._latest = now.workers.private
            self._killed_for = self._fastest_rise = 0
            self._is_settled = False
        self._pools = [*others, pool]

    def settled(self) -> Reading:
        """The memory between two steps. What new workers take in their first is no growth."""
        sampler = self._monitor.sampler
        if self._is_settled:
            return sampler.estimate()
        now = sampler.estimate()
        if self._replacements and self._copies is None:
            # Only a PSS sample shows the old copies that they keep of what the step has changed.
            estimated, now = now, sampler.read()
            self._copies = max(0, now.held - estimated.held)
        self._usual, self._is_settled = now.workers.private, True
        if not self._replacements:
            self._main_usual = sampler.main_peak
        return now

    def allow(self, size: int) -> None:
        """Each may take all that is left, since one image may need it. Several are killed in time."""
        pids = [pid for pool in self._pools for pid in pool.pids]
        self._bounds = {pid: self._bounds.get(pid) or Bound(pid, WORKER_THREADS) for pid in pids}
        for bound in self._bounds.values():
            bound.move(size)

    def kill(self) -> None:
        for pool in self._pools:
            pool.kill()

    def kill_if_near_limit(self, now: Reading, room: MemoryBudget) -> bool:
        """Kill the workers, if they have grown most and the next step might not fit beside them."""
        if not (pools := self._pools):
            return False
        size, main_peak = now.workers.private, self._monitor.sampler.main_peak
        self._usual = min(self._usual, size)
        self._fastest_rise, self._latest = max(self._fastest_rise, size - self._latest), size
        before_next_tick = min(2 * self._fastest_rise, room.ceiling // 12)
        needed = main_peak - now.main.anonymous + before_next_tick
        if self._monitor.sampler.has_unread_processes:
            needed += self._copies or 0
        growth, others = size - self._usual, main_peak - self._main_usual
        if growth < max(others, LEAST_GROWTH) or not any(pool.pids for pool in pools):
            return False
        if needed < room.headroom(STOP):
            return False
        self._killed_for = max(self._killed_for, growth)
        self.kill()
        return True

    def approve(self, loss: WorkerKilled, batches: int, changes: dict[str, int] | None) -> None:
        kind, cause, fix = "worker_killed", str(loss), ""
        named = self._monitor.explain("workers") if self._killed_for else None
        if self._killed_for:
            kind, size = "workers_growth", format_size(self._killed_for)
            cause = f"The workers grew by {size} in {batches:,} batches, and neared the limit."
            fix = f" {named['message']}" if named else USUAL_CAUSES
        if not self._may_replace:
            raise OutOfMemory(cause + fix, "workers") from None
        if changes is None:
            raise OutOfMemory(
                f"{cause} One worker alone cannot make the batch at step {self._monitor.step}. "
                f"Shrink the largest images, repair the source, or raise {term('memory_limit')}."
            ) from None
        self._replacements += 1
        times = f" ({self._replacements:,} times in all)" if self._replacements > 1 else ""
        outcome = f"New workers went on from the same position{times}."
        finding = unnamed(kind, f"{cause} {outcome}{fix}")
        if named:
            finding |= {"culprit": named["culprit"], "location": named["location"]}
        self._monitor.report(finding)
        self.changes.update(changes)
        for key, value in changes.items():
            log.warning(
                f"The run goes on with {key}={value}, since the workers lasted {batches} batches."
            )
