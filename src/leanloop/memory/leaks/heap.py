"""What the allocator says of growth that no variable explains."""

import ctypes
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import psutil


class _MallInfo(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_size_t * 10)]


class Heap(NamedTuple):
    level: int  # the process's resident private memory
    holes: int  # what glibc has got back and keeps, mostly because blocks in use lie above it
    in_use: int
    reserved: int  # the addresses that the process may write to

    @classmethod
    def now(cls, level: int) -> "Heap":
        with suppress(AttributeError, OSError, TypeError):
            mallinfo = ctypes.CDLL(None).mallinfo2
            mallinfo.restype = _MallInfo
            mapped, _, _, allocated, free = mallinfo().figures[4:9]
            return cls(level, free, mapped + allocated, psutil.Process().memory_info().data)
        return cls(level, 0, 0, 0)


class HeapHistory:
    def __init__(self, first: Heap) -> None:
        self._first, self._recent = first, deque([first], maxlen=5)

    def add(self, heap: Heap) -> None:
        if heap.level > self._recent[-1].level:
            self._recent.append(heap)

    def growth(self) -> dict[str, int]:
        """`untouched` is what is left to fill, if the latest growth allocated nothing."""
        old, last = self._recent[0], self._recent[-1]
        allocated = max(last.in_use - old.in_use, last.reserved - old.reserved)
        is_filling = last.reserved and allocated < (last.level - old.level) / 4
        return {
            "gain": last.level - self._first.level,
            "holes": last.holes - self._first.holes,
            "untouched": last.reserved - last.level if is_filling else 0,
        }
