"""Reduced uint8 pixels, kept once for all workers, in shared memory or in a file.

Each image has a slot, which the first worker to need it fills. A slot's checksum covers its pixels
and the file's name, size and time. So a changed file, a killed run and a power cut all show up the
same way, as a slot to fill again, and workers and ranks need no lock.
"""

import math
import os
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from leanloop.data import storage
from leanloop.data.packed import MappedBytes
from leanloop.memory.buffers import reserve_disk
from leanloop.vision.images.decode import Picture, Pixels, as_unreadable
from leanloop.vision.images.framing import Framing

_HEADER = struct.Struct("<5I")  # the checksum, the stored size and the original size


@dataclass
class Reduced:
    """Cached pixels that can be used like the `Picture` that they came from."""

    stored: Pixels
    size: tuple[int, int]

    def decode(self, shrink: float) -> tuple[Pixels, float]:
        return self.stored, max(self.size) / max(self.stored.shape[:2])


def fit_area(picture: Picture, area: int, framing: Framing) -> Reduced:
    """The whole picture in at most `area` pixels, never enlarged."""
    shrink = max(1, math.sqrt(math.prod(picture.size) / area))
    height, width = (min(area, max(1, int(length / shrink))) for length in picture.size)
    return Reduced(framing.resize(picture.decode(shrink)[0], height, width).numpy(), picture.size)


class PixelCache:
    def __init__(
        self, slots: int, area: int, channels: int, file: Path | None, preallocate: str
    ) -> None:
        self._slot_bytes, self._channels = self.bytes_for(1, area, channels), channels
        size = self.bytes_for(slots, area, channels)
        # Which slots this run has seen to be good, so that each is checked once.
        self._checked = _shared_zeros(slots)
        if file:
            reserve_disk(file, size)
            self._slots = MappedBytes(file)
        else:
            self._slots = _shared_zeros(size)
            if preallocate != "none":  # under "none", each process maps it on first use
                pages = np.frombuffer(self._slots.view, np.uint8)
                if preallocate == "zeros":
                    pages.fill(0)

    @staticmethod
    def bytes_for(slots: int, area: int, channels: int) -> int:
        return slots * (_HEADER.size + channels * area)

    @property
    def is_full(self) -> bool:
        return bool(np.frombuffer(self._checked.view, np.uint8).all())

    def has(self, slot: int, path: str) -> bool:
        if not self._checked.view[slot]:
            view = self._view(slot)
            is_good = _HEADER.unpack_from(view)[0] == _checksum(view, self._channels, _stamp(path))
            if not is_good:
                return False
            self._checked.view[slot] = 1
        return True

    def get(self, slot: int, path: str, make: Callable[[], Reduced]) -> Reduced:
        view = self._view(slot)
        if not self.has(slot, path):
            stamp = _stamp(path)  # first, in case the file changes while it is read
            _store(view, make(), stamp)
            self._checked.view[slot] = 1
        _, rows, columns, height, width = _HEADER.unpack_from(view)
        return Reduced(_pixels(view, rows, columns, self._channels), (height, width))

    def _view(self, slot: int) -> memoryview:
        return self._slots.view[slot * self._slot_bytes : (slot + 1) * self._slot_bytes]


def _stamp(path: str) -> int:
    with as_unreadable(path):
        return zlib.crc32(ascii((path, *storage.status(path))).encode())


def _store(view: memoryview, reduced: Reduced, stamp: int) -> None:
    rows, columns, channels = reduced.stored.shape
    _pixels(view, rows, columns, channels)[:] = reduced.stored
    # Not `pack_into`, which zeroes first: another worker may be storing or reading the same bytes.
    view[4 : _HEADER.size] = _HEADER.pack(0, rows, columns, *reduced.size)[4:]
    view[:4] = _checksum(view, channels, stamp).to_bytes(4, "little")


def _checksum(view: memoryview, channels: int, stamp: int) -> int:
    _, rows, columns, _, _ = _HEADER.unpack_from(view)
    end = _HEADER.size + channels * rows * columns
    return zlib.crc32(view[4:end], stamp) or 1  # 0 is "empty"


def _pixels(view: memoryview, *shape: int) -> Pixels:
    return np.frombuffer(view, np.uint8, math.prod(shape), _HEADER.size).reshape(shape)


def _shared_zeros(size: int) -> MappedBytes:
    mapped = MappedBytes.temporary(in_memory=True)
    os.ftruncate(mapped.descriptor, size)
    return mapped
