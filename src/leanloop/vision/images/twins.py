"""Recognising a file by its content, while reading as little as will do."""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, count
from typing import Any, cast

import numpy as np

from leanloop.data import storage
from leanloop.vision.images.found import FoundFiles, Row, in_batches
from leanloop.vision.images.overlap import overlapped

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
        if size := storage.status(path).size:
            for length in (size,) if size <= SMALL else (PIECE, LONG_PIECE):
                piece = _middle_piece(path, size, length)
                # Compressed bytes are as good as random. Plain pixels may be a blank margin.
                if length == PIECE and len(set(piece)) > 200:
                    break
            digest = hashlib.sha256(b"%d %b" % (size, piece)).digest()
            return int.from_bytes(digest[:8], signed=True)
    return 0


def marks(base: str, paths: Sequence[str]) -> np.ndarray:
    found = overlapped(lambda path: mark(f"{base}/{path}"), paths)
    return np.fromiter(found, np.int64, len(paths))


def step_for(files: int) -> int:
    """The step at which to go through so many files, so as to mark at most `MOST_MARKED`."""
    return max(1, -(-files // MOST_MARKED))


def find_twins(base: str, files: FoundFiles, sides: np.ndarray | None) -> list[list[int]]:
    """Each set of identical files, by their places. With `sides`, only those on both sides."""
    keys = np.fromiter(files.column("sizes"), np.int64, len(files))
    keys[keys == 0] = -1
    if np.count_nonzero(_is_shared(keys, sides)) > MOST_COMPARED:
        numbers = map(defaultdict[str, int](count().__next__).__getitem__, files.column("labels"))
        keys |= np.fromiter(numbers, np.int64, len(files)) << 32
    # Each round reads more, of only those files that still share their key with another.
    for read in (_middle, _digest):
        if not (is_suspect := _is_shared(keys, sides)).any():
            return []
        keys[:] = -1
        keys[is_suspect] = np.fromiter(_each(read, base, compress(files, is_suspect)), np.int64)
    sets = defaultdict(list)
    for place in np.flatnonzero(_is_shared(keys, sides)).tolist():
        sets[keys.item(place)].append(place)
    return [*sets.values()]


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


def _each(read: Callable[[str, int], int], base: str, files: Iterator[Row]) -> Iterator[int]:
    for batch in in_batches(files):
        pairs = [*zip(batch.paths, batch.sizes, strict=True)]
        yield from overlapped(lambda pair: read(f"{base}/{pair[0]}", pair[1]), pairs)


def _middle_piece(path: str, size: int, length: int) -> bytes:
    return storage.read(path, max(0, size - length) // 2, min(size, length))


def _middle(path: str, size: int) -> int:
    with suppress(OSError):
        return zlib.crc32(_middle_piece(path, size, PIECE))
    return -1


def _digest(path: str, size: int) -> int:
    with suppress(OSError), storage.open_file(path) as file:
        digest = hashlib.file_digest(cast(Any, file), "sha256").digest()
        return int.from_bytes(digest[:8]) >> 1
    return -1
