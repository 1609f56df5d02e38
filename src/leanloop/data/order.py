"""Which sample stands at which position of the stream. All of it is arithmetic on one integer."""

import hashlib
import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, pairwise

import numpy as np
from torch.utils.data import Sampler

from leanloop.data.packed import PackedList

_MASK = 2**64 - 1


@dataclass(frozen=True)
class Shuffled:
    """Position to index: every index once a pass, in a new order each pass, without a table.

    `randperm(n).tolist()` takes 40 bytes an index. This is a Feistel network on the smallest
    square grid that holds `size`, applied again whenever it lands outside.
    """

    size: int
    seed: int
    stream: int = 0

    def __call__(self, position: int) -> int:
        lap, index = divmod(position, self.size)
        keys = _round_keys(self.seed, self.stream, lap)
        side = max(8, math.isqrt(self.size - 1) + 1)  # a smaller grid mixes unevenly
        while True:
            row, column = divmod(index, side)
            for key in keys:
                mixed = (column + key) * 0x9E3779B97F4A7C15 & _MASK
                mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK
                row, column = column, (row + (mixed * side >> 64)) % side
            index = row * side + column
            if index < self.size:
                return index


@lru_cache(maxsize=8)
def _round_keys(*key: int) -> tuple[int, ...]:
    return struct.unpack("<8Q", hashlib.blake2b(repr(key).encode()).digest())


class Balanced:
    """Position to index: the classes take turns, and each walks its own shuffled passes."""

    def __init__(self, labels: Iterable[int], seed: int) -> None:
        array = np.fromiter(labels, np.int32)
        self._by_class = PackedList(map(int, np.argsort(array, kind="stable")))
        edges = [0, *np.unique(array, return_counts=True)[1].cumsum().tolist()]
        self._spans = list(pairwise(edges))
        self._seed = seed

    def __call__(self, position: int) -> int:
        label = Shuffled(len(self._spans), self._seed)(position)
        start, stop = self._spans[label]
        turn = position // len(self._spans)
        return self._by_class[start + Shuffled(stop - start, self._seed, 1 + label)(turn)]


class InfiniteSampler(Sampler[int]):
    """Endless shuffled indices below `size`, in constant memory.

    `start` is the number of samples that all ranks together have consumed. Each rank takes every
    `world_size`-th position from there.
    """

    def __init__(
        self, size: int, seed: int = 0, start: int = 0, rank: int = 0, world_size: int = 1
    ) -> None:
        if size < 1 or start < 0 or not 0 <= rank < world_size:
            raise ValueError("InfiniteSampler needs size >= 1, start >= 0, 0 <= rank < world_size.")
        self._order = Shuffled(int(size), int(seed))
        self._first, self._stride = int(start + rank), int(world_size)

    def __iter__(self) -> Iterator[int]:
        return map(self._order, count(self._first, self._stride))


@dataclass(frozen=True)
class StepPlan:
    """The positions that this rank trains on at each optimizer step."""

    size: int
    batch_size: int
    accumulate_steps: int
    by_epoch: bool
    rank: int = 0
    world_size: int = 1

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulate_steps * self.world_size

    def steps_in(self, epochs: int) -> int:
        if self.by_epoch:
            return epochs * -(-self.size // self.global_batch)
        return -(-epochs * self.size // self.global_batch)

    def batches(self, steps: Iterable[int]) -> Iterator[range]:
        """`accumulate_steps` ranges a step. At an epoch's end some are short, or empty."""
        for step in steps:
            start, size = step * self.global_batch, self.global_batch
            if self.by_epoch:
                epoch, within = divmod(step, self.steps_in(1))
                start = epoch * self.size + within * self.global_batch
                size = min(size, (epoch + 1) * self.size - start)
            positions = range(start, start + size)
            for n in range(self.rank, self.accumulate_steps * self.world_size, self.world_size):
                yield positions[n * self.batch_size : (n + 1) * self.batch_size]


def one_pass(size: int, batch_size: int, rank: int = 0, world_size: int = 1) -> Iterator[range]:
    """This rank's batches of an evaluation. The last may be empty: padding would bias the score."""
    plan = StepPlan(size, batch_size, 1, True, rank, world_size)
    return plan.batches(range(plan.steps_in(1)))
