"""Bytes that every process maps instead of copying, however the processes were started."""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

_CLOSE_ON_EXEC = 1


class MappedBytes:
    """An open file, mapped on first use. Sent to another process, it travels as a path."""

    def __init__(self, path: str | os.PathLike[str], descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor = os.open(path, os.O_RDWR | getattr(os, "O_BINARY", 0))
        self.descriptor = descriptor
        self._path = os.fspath(path)
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def temporary(cls, *, in_memory: bool = False) -> Self:
        """An empty file. On Linux it has no name, so even a killed run leaves nothing behind."""
        if in_memory and sys.platform == "linux":
            # Shared memory outside /dev/shm's limit. Through libc, since conda's Python lacks it.
            descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"leanloop", _CLOSE_ON_EXEC)
            if descriptor < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return cls("", descriptor)
        descriptor, path = tempfile.mkstemp(prefix="leanloop-")
        mapped = cls(path, descriptor)
        if sys.platform == "linux":
            os.unlink(path)
        else:
            weakref.finalize(mapped, _remove, path, os.getpid())
        return mapped

    @cached_property
    def view(self) -> memoryview:
        return memoryview(mmap.mmap(self.descriptor, 0))

    def __reduce__(self) -> tuple[Any, ...]:
        """An ordinary pickle may outlive the file, so it takes the content."""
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


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # not a forked worker
        with suppress(OSError):
            os.unlink(path)
