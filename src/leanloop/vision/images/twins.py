"""Recognising a file by its content, while reading as little as will do."""

import hashlib
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import TypeVar

import numpy as np

from leanloop.vision.images.found import FoundFiles
from leanloop.vision.images.overlap import BATCH, overlapped

T = TypeVar("T")
SMALL, PIECE, LONG_PIECE = 2**16, 2**10, 2**20  # bytes
# In a large data set almost every size occurs twice. Beyond this many files, only those with the
# same label are compared, since a copy under another label cannot raise a score.
MOST_COMPARED = 5_000
MOST_MARKED = 50_000  # files of a split, since each start of a run reads a part of them


def mark(path: str) -> int:
    """A signed 64-bit digest of a small file, or of a large one's size and middle.

    It is 0 for a file that is empty or cannot be read.
    """
    with suppress(OSError):
        if size := os.stat(path).st_size:  # a pipe has no size, and would block
            with open(path, "rb", buffering=0) as file:
                for length in (size,) if size <= SMALL else (PIECE, LONG_PIECE):
                    file.seek(max(0, size - length) // 2)
                    piece = file.read(length)
                    # Compressed bytes are as good as random. Plain pixels may be a blank margin.
                    if length == PIECE and len(set(piece)) > 200:
                        break
            digest = hashlib.sha256(b"%d %b" % (size, piece)).digest()
            return int.from_bytes(digest[:8], signed=True)
    return 0


def marks(base: str, paths: Sequence[str]) -> np.ndarray:
    found = overlapped(lambda path: mark(os.path.join(base, path)), paths)
    return np.fromiter(found, np.int64, len(paths))


def step_for(files: int) -> int:
    """The step at which to go through so many files, so as to mark at most `MOST_MARKED`."""
    return max(1, -(-files // MOST_MARKED))


def find_twins(base: str, files: FoundFiles, sides: np.ndarray | None) -> list[list[int]]:
    """Each set of identical files, by their places. With `sides`, only those on both sides."""
    keys = np.empty(len(files), np.int64)
    for start, batch in zip(range(0, len(keys), BATCH), files.batches, strict=True):
        keys[start : start + BATCH] = batch.sizes
    keys[keys <= 0] = -1
    is_suspect = _is_shared(keys, sides)
    if np.count_nonzero(is_suspect) > MOST_COMPARED:
        numbers = defaultdict[str, int](count().__next__)
        for start, batch in zip(range(0, len(keys), BATCH), files.batches, strict=True):
            keys[start : start + BATCH] |= np.array([numbers[x] for x in batch.labels]) << 32
        is_suspect = _is_shared(keys, sides)
    if not is_suspect.any():
        return []
    places = np.flatnonzero(is_suspect)
    middles = _each(lambda path, size: _middle(f"{base}/{path}", size), files, is_suspect)
    keys = np.fromiter(middles, np.int64, len(places))
    is_suspect[places[~_is_shared(keys, None if sides is None else sides[places])]] = False
    digests = _each(lambda path, _: _digest(f"{base}/{path}"), files, is_suspect)
    return [*_sets(np.flatnonzero(is_suspect).tolist(), digests)]


def _is_shared(keys: np.ndarray, sides: np.ndarray | None) -> np.ndarray:
    """A negative key matches none."""
    if sides is None:
        ordered = np.sort(keys[keys >= 0])
        shared = ordered[1:][ordered[1:] == ordered[:-1]]
    else:
        shared = np.intersect1d(keys[sides & (keys >= 0)], keys[~sides & (keys >= 0)])
    if not shared.size:
        return np.zeros(len(keys), bool)
    # np.isin would sort a copy of all the keys again.
    is_shared: np.ndarray = shared.take(np.searchsorted(shared, keys), mode="clip") == keys
    return is_shared


def _each(read: Callable[[str, int], T], files: FoundFiles, is_chosen: np.ndarray) -> Iterator[T]:
    """`read` gets each chosen file's path and size."""
    for number, start in enumerate(range(0, len(is_chosen), BATCH)):
        if places := np.flatnonzero(is_chosen[start : start + BATCH]).tolist():
            batch = files.batches[number]
            chosen = [(batch.paths[n], batch.sizes[n]) for n in places]
            yield from overlapped(lambda file: read(*file), chosen)


def _middle(path: str, size: int) -> int:
    """A checksum of one piece. `open` would take as long again as reading that."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            os.lseek(descriptor, max(0, size - PIECE) // 2, os.SEEK_SET)
            return zlib.crc32(os.read(descriptor, PIECE))
        finally:
            os.close(descriptor)
    return 0


def _digest(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return b""


def _sets(places: list[int], digests: Iterable[bytes]) -> Iterator[list[int]]:
    sets = defaultdict(list)
    for place, digest in zip(places, digests, strict=True):
        sets[digest].append(place)
    return (members for digest, members in sets.items() if digest and len(members) > 1)
