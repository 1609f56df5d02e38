"""Deciding when to stop, for a signal or for memory, and saying what to change."""

import errno
import re
from collections.abc import Sequence

import torch

from leanloop.console import log
from leanloop.errors import OutOfMemory
from leanloop.memory.buffers import OverBudget
from leanloop.memory.findings import PARTS
from leanloop.memory.machine import memory_room
from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.rows import added_parts, held_parts
from leanloop.memory.sizes import MIB, format_size
from leanloop.run.world import World
from leanloop.signals import StopRequests

NEAR = 0.98  # of memory.limit
_ALLOCATION_FAILURE = re.compile("can't allocate memory|out of memory|bad_alloc|not enough memory")


def safety_margin(total: int) -> int:
    """What must stay available on a machine or in a container of this size."""
    return min(total // 16, 512 * MIB)


class Guard:
    def __init__(
        self,
        limit: str | int,
        advice: Sequence[str],
        monitor: MemoryMonitor,
        stop: StopRequests,
        world: World,
    ) -> None:
        self._limit, self._advice = limit, " ".join(advice)
        self._monitor, self._stop, self._world = monitor, stop, world
        self.stage = "start"  # named if memory runs out
        self._recent_peak = 0
        monitor.on_tick = self._watch

    def announce(self) -> None:
        limit, measure = self._monitor.limit_bytes, self._monitor.stages["start"]["measure"]
        log.info(f"Memory limit: {format_size(limit)} (memory.limit={self._limit}).")
        if measure != "pss":
            log.warning(
                f"This system has no PSS, so memory is {measure.upper()}, which is rougher."
            )
        if self._limit != "auto" and limit > memory_room()[0]:
            log.warning(
                "memory.limit is more than this machine has, so the guard may act too late."
            )

    def stop_watching(self) -> None:
        self._monitor.on_tick = lambda: None

    def check(self) -> None:
        """Every rank calls this between steps, and either all of them raise or none does."""
        held, self._recent_peak = max(self._recent_peak, self._monitor.held_now()), 0
        total, available = memory_room() if self._limit == "auto" else (0, 0)
        mine = (self.signalled, held, available < safety_margin(total))
        signalled, helds, short_of_memory = zip(*self._world.gather_numbers(mine), strict=True)
        if any(signalled):
            raise self._stop.interruption
        if any(short_of_memory):
            raise self._out_of_memory("The machine or container is almost out of memory")
        by_machine = dict.fromkeys(self._world.leaders, 0.0)
        for leader, rank_held in zip(self._world.leaders, helds, strict=True):
            by_machine[leader] += rank_held
        most, limit = max(by_machine.values()), self._limit
        if limit != "auto" and most > NEAR * self._monitor.limit_bytes:
            raise self._out_of_memory(f"{format_size(most)} held reached memory.limit={limit}")

    @property
    def signalled(self) -> bool:
        return self._stop.received is not None

    def explain(self, error: BaseException) -> OutOfMemory | None:
        """The message for a failed allocation. None if `error` is something else."""
        if isinstance(error, OverBudget):
            return OutOfMemory(str(error))
        failed = (
            isinstance(error, MemoryError | torch.OutOfMemoryError)
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
            or (isinstance(error, RuntimeError) and _ALLOCATION_FAILURE.search(str(error)))
        )
        where = "device" if isinstance(error, torch.OutOfMemoryError) else "host"
        return self._out_of_memory(f"A {where} allocation failed") if failed else None

    def _watch(self) -> None:
        """Runs on the monitor's thread, since a single step can use up all the memory."""
        self._recent_peak = max(self._recent_peak, self._monitor.held_bytes)
        if self._limit == "auto":
            total, available = memory_room()
            if available < safety_margin(total) / 2:
                self.stop_watching()
                self._stop.abort(self._out_of_memory(f"Only {format_size(available)} were left"))

    def _out_of_memory(self, what: str) -> OutOfMemory:
        where = f"at step {self._monitor.step}, stage {self.stage}"
        return OutOfMemory(f"{what} {where}. {self._diagnosis()}")

    def _diagnosis(self) -> str:
        row = self._monitor.mark("out_of_memory")
        now = held_parts(row)
        warm = self._monitor.stages.get("optimizer_step")
        before = held_parts(warm) if warm else now
        part = max(now, key=lambda name: now[name] - before[name])
        gain = now[part] - before[part]
        if gain < 16 * MIB:
            sizes = (f"{name} {format_size(size)}" for name, size in added_parts(row).items())
            return f"Nothing grew since the first step ({', '.join(sizes)}). Try {self._advice}."
        name, fix = PARTS[part]
        if part == "shared" and gain <= row["cache_bytes"]:
            fix = "The cache is filling."
        return (
            f"{name} grew by {format_size(gain)} since the first step. {fix} "
            f"To make room, try {self._advice}."
        )
