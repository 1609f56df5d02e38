"""A list that workers can read without copying it. This file needs only numpy and torch."""

import ctypes
import io
import logging
import mmap
import operator
import os
import pickle
import shutil
import struct
import sys
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, repeat
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import IO, Any, Self, TypeVar, overload

import numpy as np
import torch

log = logging.getLogger(__name__)
T = TypeVar("T")
STORAGES = ("mmap", "numpy", "tensor", "list")
_SPAN = struct.Struct("=2q")
_CLOSE_ON_EXEC = 1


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
        _refuse_what_iterates_otherwise(items)
        self._block: Any
        if storage == "list":
            self._block = list(items)
            self._length = len(self._block)
        else:
            # Writing to a file first means that the items are never all in memory at once.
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

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | PackedList):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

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


def _refuse_what_iterates_otherwise(items: object) -> None:
    if isinstance(items, Mapping):
        problem = "it would keep only the keys. Pack its .items() or .values(), or one of them"
    elif hasattr(type(items), "columns"):
        problem = (
            "it would keep the columns or their names. Pack the rows: .to_dict('records') in "
            "pandas, .to_dicts() in polars, .to_pylist() in Arrow"
        )
    elif isinstance(items, torch.Tensor):
        problem = "each row would hold all of it. Workers share a tensor as it is"
    else:
        return
    raise TypeError(f"PackedList cannot take a {type(items).__name__}: {problem}.")


def _pack(items: Iterable[Any], file: IO[bytes]) -> tuple[int, int]:
    """Write the items and then their offsets. Returns the count and where the offsets start."""
    pickles = map(pickle.dumps, items, repeat(pickle.HIGHEST_PROTOCOL))
    offsets = array("q", accumulate(map(file.write, pickles), initial=0))
    file.write(offsets)
    file.flush()
    return len(offsets) - 1, offsets[-1]


def _load(spool: "MappedBytes", file: io.BufferedRandom, storage: str) -> tuple[Any, str]:
    needed = file.tell() + 2**23  # leaves room for a few batches
    is_limited = storage == "tensor" and os.path.isdir("/dev/shm")
    if is_limited and needed > shutil.disk_usage("/dev/shm").free:
        log.warning(
            f"/dev/shm has less than {needed >> 20:,} MiB, so storage=tensor falls back to mmap. "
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


class MappedBytes:
    """An open file, mapped on first use. Sent to another process, it travels as a path."""

    def __init__(self, path: str | os.PathLike[str], descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor = os.open(path, os.O_RDWR | getattr(os, "O_BINARY", 0))
        self.descriptor = descriptor
        self._path = os.fspath(path)
        self._views: list[memoryview] = []  # a list, so that `_remove` can let go of the map
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False

    @classmethod
    def temporary(cls, *, in_memory: bool = False) -> Self:
        """An empty file. On Linux it has no name, so even a killed run leaves nothing behind."""
        if in_memory and sys.platform == "linux":
            # A memfd is not bound by /dev/shm's size. Conda's Python lacks os.memfd_create.
            descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"leanloop", _CLOSE_ON_EXEC)
            if descriptor < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return cls("", descriptor)
        if sys.platform == "win32":  # what killed runs have left; a file in use refuses to go
            for left in Path(tempfile.gettempdir()).glob("leanloop-*.mapped"):
                with suppress(OSError):
                    left.unlink()
        descriptor, path = tempfile.mkstemp(".mapped", "leanloop-")
        mapped = cls(path, descriptor)
        if sys.platform == "linux":
            os.unlink(path)
        else:
            weakref.finalize(mapped, _remove, path, os.getpid(), mapped._views, mapped._close)
        return mapped

    @property
    def view(self) -> memoryview:
        if not self._views:
            self._views.append(memoryview(mmap.mmap(self.descriptor, 0)))
        return self._views[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """An ordinary pickle may outlive the file, so it holds a copy of the content."""
        return _from_bytes, (bytes(self.view),)

    def _by_reference(self) -> tuple[Any, ...]:
        on_linux = sys.platform == "linux"
        return MappedBytes, (
            f"/proc/{os.getpid()}/fd/{self.descriptor}" if on_linux else self._path,
        )


ForkingPickler.register(MappedBytes, MappedBytes._by_reference)


def _from_bytes(content: bytes) -> MappedBytes:
    mapped = MappedBytes.temporary()
    with open(mapped.descriptor, "wb", closefd=False) as file:
        file.write(content)
    return mapped


def _remove(path: str, owner: int, views: list[memoryview], close: Callable[[], Any]) -> None:
    if sys.platform == "win32":  # which deletes no file that is mapped or open
        views.clear()
        close()
    if os.getpid() == owner:  # not a forked worker
        with suppress(OSError):
            os.unlink(path)
