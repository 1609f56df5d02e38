"""Deciding when to stop, for a signal or for memory, and saying what to change."""

import errno
import re

import torch

from leanloop.config import Config
from leanloop.errors import OutOfMemory
from leanloop.memory.buffers import OverBudget
from leanloop.memory.findings import PARTS
from leanloop.memory.machine import memory_room
from leanloop.memory.rows import added_parts, held_parts
from leanloop.memory.sizes import MIB, format_size
from leanloop.recipe.model import choose_activations
from leanloop.run.records import Records
from leanloop.run.world import World
from leanloop.signals import StopRequests

NEAR = 0.98  # of memory.limit
_ALLOCATION_FAILURE = re.compile("can't allocate memory|out of memory|bad_alloc|not enough memory")


def safety_margin(total: int) -> int:
    """What must stay available on a machine or in a container of this size."""
    return min(total // 16, 512 * MIB)


class Guard:
    def __init__(self, cfg: Config, records: Records, stop: StopRequests, world: World) -> None:
        self._cfg, self._records, self._stop, self._world = cfg, records, stop, world
        self._monitor = records.monitor
        self._recent_peak = 0
        self._aborted = False
        self._monitor.on_glance = self._watch

    def check(self) -> None:
        """Between steps, on every rank. All of them raise, or none."""
        held, self._recent_peak = max(self._recent_peak, self._monitor.held_now()), 0
        total, available = memory_room() if self._cfg.memory.limit == "auto" else (0, 0)
        mine = (self.signalled, held, available < safety_margin(total))
        signalled, helds, squeezed = zip(*self._world.gather_numbers(mine), strict=True)
        if any(signalled):
            raise self._stop.interruption
        if any(squeezed):
            raise self._out_of_memory("The machine or container is almost out of memory")
        by_machine = dict.fromkeys(self._world.leaders, 0.0)
        for leader, rank_held in zip(self._world.leaders, helds, strict=True):
            by_machine[leader] += rank_held
        most, limit = max(by_machine.values()), self._cfg.memory.limit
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
        """On the monitor's thread, since a single step can take all that is left."""
        self._recent_peak = max(self._recent_peak, self._monitor.held_bytes)
        if self._cfg.memory.limit == "auto" and not self._aborted:
            total, available = memory_room()
            if available < safety_margin(total) / 2:
                self._aborted = True
                self._stop.abort(self._out_of_memory(f"Only {format_size(available)} were left"))

    def _out_of_memory(self, what: str) -> OutOfMemory:
        where = f"at step {self._monitor.step}, stage {self._records.doing}"
        return OutOfMemory(f"{what} {where}. {self._diagnosis()}")

    def _diagnosis(self) -> str:
        row = self._monitor.mark("out_of_memory")
        now = held_parts(row)
        warm = self._monitor.stages.get("optimizer_step")
        before = held_parts(warm) if warm else now
        part = max(now, key=lambda name: now[name] - before[name])
        gain = now[part] - before[part]
        advice = " ".join(leaner(self._cfg))
        if gain < 16 * MIB:
            sizes = (f"{name} {format_size(size)}" for name, size in added_parts(row).items())
            return f"Nothing grew since the first step ({', '.join(sizes)}). Try {advice}."
        name, mend = PARTS[part]
        if part == "shared" and self._cfg.data.cache == "ram":
            mend = "The RAM cache is filling."
        return (
            f"{name} grew by {format_size(gain)} since the first step. {mend} "
            f"To make room, try {advice}."
        )


def leaner(cfg: Config) -> list[str]:
    """Overrides that save memory, all of which a resumed run accepts."""
    advice = []
    if cfg.data.cache == "ram":
        advice.append("data.cache=disk")
    if cfg.memory.keep_freed:
        advice.append("memory.keep_freed=false")
    if cfg.data.storage == "list":
        advice.append("data.storage=mmap")
    could_be_lean = cfg.model.builder == "densenet" and not cfg.trainer.compile
    if could_be_lean and choose_activations(cfg) != "lean":
        advice.append("model.activations=lean")
    batch = cfg.loader.batch_size
    if parts := next((n for n in range(2, batch // 2 + 1) if batch % n == 0), None):
        steps = cfg.trainer.accumulate_steps * parts  # the same global batch, in smaller pieces
        advice += [f"loader.batch_size={batch // parts}", f"trainer.accumulate_steps={steps}"]
    return advice or ["loader.num_workers=0, or a larger memory.limit"]
