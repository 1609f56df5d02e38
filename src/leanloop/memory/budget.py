"""How much more a process tree may take before something kills it."""

import math
from dataclasses import dataclass

from .launchers import launchers_bytes
from .machine import memory_room
from .sizes import MIB, parse_size

# A margin is a small share of each ceiling. With fewer than this many left, a run is interrupted
# inside a step, is saved and stopped between two steps, or is not started as it is.
INTERRUPT, STOP, START = 0.5, 1.0, 1.5


@dataclass(frozen=True)
class MemoryBudget:
    """There are two ceilings: `memory.limit`, and the machine or container."""

    held: int
    limit: float
    total: int
    available: int

    @classmethod
    def now(cls, limit: str | int, held: int) -> "MemoryBudget":
        return cls(held, math.inf if limit == "auto" else parse_size(limit), *memory_room())

    @property
    def ceiling(self) -> int:
        return self.held + self.headroom(0)

    def headroom(self, margins: float, unmapped: int = 0) -> int:
        """`unmapped` is shared memory in a queue. A container counts it, but it is not held."""
        return int(min(self.under_limit(margins), self._on_machine(margins) - unmapped))

    def under_limit(self, margins: float) -> float:
        return self.limit * (1 - margins / 25) - self.held - launchers_bytes()

    def _on_machine(self, margins: float) -> float:
        return self.available - margins * min(self.total / 16, 512 * MIB)
