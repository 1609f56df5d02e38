"""Shuffling in constant memory. This file needs only torch."""

import hashlib
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

from torch.utils.data import Sampler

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
        epoch, index = divmod(position, self.size)
        keys = _round_keys(self.seed, self.stream, epoch)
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
