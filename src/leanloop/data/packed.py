"""A list that workers can read without copying it."""

import io
import operator
import pickle
import struct
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, TypeVar, overload

import numpy as np
import torch

from leanloop.console import log
from leanloop.memory.machine import free_shared_memory
from leanloop.memory.mapped import MappedBytes
from leanloop.memory.sizes import MIB, format_size

T = TypeVar("T")
STORAGES = ("mmap", "numpy", "tensor", "list")
_SPAN = struct.Struct("=2q")


class PackedList(Sequence[T]):
    """A read-only sequence of anything picklable, held as one block of bytes.

    Reading an item of a Python list writes its reference count, so a forked worker ends up with a
    copy of every page it reads from. Here an item is unpickled on demand and nothing is written.

    - `mmap`: a temporary file, which every process maps and the kernel can page out.
    - `tensor`: shared memory.
    - `numpy`: private memory, shared by fork but copied by spawn and forkserver.
    - `list`: the plain list, kept to be measured.
    """

    def __init__(self, items: Iterable[T], storage: str = "mmap") -> None:
        if storage not in STORAGES:
            raise ValueError(f"storage must be one of {', '.join(STORAGES)}, not {storage!r}.")
        self._block: Any
        if storage == "list":
            self._block = list(items)
            self._length = len(self._block)
        else:
            # Through a file, so that neither the items nor a growing buffer are ever all in memory.
            spool = MappedBytes.temporary()
            with open(spool.descriptor, "r+b", closefd=False) as file:
                self._length, self._table = _pack(items, file)
                self._block, storage = _load(spool, file, storage)
        self.storage = storage

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[i] for i in range(self._length)[index]]
        index = range(self._length)[operator.index(index)]
        item: T = self._block[index] if self.storage == "list" else self._unpack(self._bytes, index)
        return item

    def __iter__(self) -> Iterator[T]:
        if self.storage == "list":
            return (item for item in self._block)
        block = self._bytes
        return (self._unpack(block, index) for index in range(self._length))

    @property
    def held_bytes(self) -> int:
        """The memory that one copy takes. For a list it is an estimate."""
        if self.storage == "list":
            sample = self[:: max(1, self._length // 100)]
            return sum(map(_footprint, sample)) * self._length // max(1, len(sample))
        return 0 if self.storage == "mmap" else len(self._bytes)

    def copy_per_worker(self, forked: bool) -> int:
        """The bytes that each worker ends up copying."""
        copied = self.storage == "list" or (self.storage == "numpy" and not forked)
        return self.held_bytes if copied else 0

    @property
    def _bytes(self) -> memoryview:
        block = self._block.numpy() if self.storage == "tensor" else self._block
        view: memoryview = block.view if self.storage == "mmap" else block.data
        return view

    def _unpack(self, block: memoryview, index: int) -> Any:
        start, stop = _SPAN.unpack_from(block, self._table + 8 * index)
        return pickle.loads(block[start:stop])


def _pack(items: Iterable[Any], file: IO[bytes]) -> tuple[int, int]:
    """Write the items and then their offsets. Returns the count and where the offsets start."""
    offsets = array("q", [0])
    for item in items:
        offsets.append(offsets[-1] + file.write(pickle.dumps(item, pickle.HIGHEST_PROTOCOL)))
    file.write(offsets)
    file.flush()
    return len(offsets) - 1, offsets[-1]


def _load(spool: MappedBytes, file: io.BufferedRandom, storage: str) -> tuple[Any, str]:
    size, room = file.tell(), free_shared_memory()
    if storage == "tensor" and room is not None and size + 8 * MIB > room:
        log.warning(
            f"{format_size(size)} do not fit /dev/shm, so storage=tensor falls back to mmap. "
            "Raise Docker's --shm-size to keep it."
        )
        storage = "mmap"
    if storage == "mmap":
        return spool, storage
    file.seek(0)
    block = np.fromfile(file, np.uint8)
    return (torch.from_numpy(block).share_memory_() if storage == "tensor" else block), storage


def _footprint(item: Any) -> int:
    parts = item if isinstance(item, tuple) else ()
    return sys.getsizeof(item) + 8 + sum(sys.getsizeof(p) for p in parts if isinstance(p, str))
