"""What the allocator says of growth that no variable explains."""

import ctypes
import mmap
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from .system import libc, read_small

USUAL_HOLES = 64 * 2**20
USUAL_SWING = 12 * 2**20  # of the memory in use, as a batch comes and goes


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
            mallinfo = libc.mallinfo2
            mallinfo.restype = _MallInfo
            mapped, _, _, allocated, free = mallinfo().figures[4:9]
            writable = int(read_small("/proc/self/statm").split()[5]) * mmap.PAGESIZE
            return cls(level, free, mapped + allocated, writable)
        return cls(level, 0, 0, 0)


class HeapHistory:
    def __init__(self, first: Heap) -> None:
        self._first, self._began = first, monotonic()
        self._later: deque[tuple[float, Heap]] = deque(maxlen=256)

    def add(self, heap: Heap) -> None:
        self._later.append((monotonic() - self._began, heap))

    def growth(self) -> dict[str, int]:
        """`to_come` is the most that may follow, if the growth since the warm-up has an end."""
        age, last = self._later[-1]
        old = next(heap for seconds, heap in self._later if seconds >= age / 4)
        gain, whole_gain = last.level - old.level, last.level - self._first.level
        holes = last.holes - self._first.holes
        is_mostly_holes = holes > whole_gain / 2
        allocated = max(last.in_use - old.in_use, last.reserved - old.reserved)
        is_filling = gain > 0 and last.reserved and allocated < gain / 4
        # Any heap gains some holes before it settles. They come in bursts, so a lull counts too.
        is_lull = is_mostly_holes and last.in_use - old.in_use < USUAL_SWING
        is_settling = holes < USUAL_HOLES and (0 < gain < 2 * (last.holes - old.holes) or is_lull)
        return {
            "gain": whole_gain,
            "is_mostly_holes": is_mostly_holes,
            "is_filling": bool(is_filling),
            "to_come": last.reserved - last.level if is_filling else USUAL_HOLES * is_settling,
        }
