"""How much memory workers need to decode images, from a sample of headers and file sizes."""

import heapq
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from leanloop.data import storage
from leanloop.system.errors import ignoring_errors
from leanloop.vision.images.cost import bytes_a_pixel, naming
from leanloop.vision.images.decode import open_with_pillow
from leanloop.vision.images.faults import MAX_PIXELS

FILE_SIZES, HEADERS, LARGEST_FILES = 4000, 300, 8
ROUNDS = 3
TYPICAL_CROP = 0.6  # of the picture's shorter side
SECONDS = 0.15  # for the sizes and again for the headers of a split, in case the storage is slow


@dataclass
class Decoding:
    """The memory that decoding one split's images takes."""

    files: int
    sampled: list[int]  # the bytes that a fair sample of the files take, largest first
    largest: int

    def peak(self, workers: int, batch_size: int) -> int:
        """A large image takes long, so those of a few rounds of batches may coincide."""
        drawn = min(self.files, ROUNDS * workers * batch_size)
        others = (
            self.sampled[n * len(self.sampled) // drawn] for n in range(1, min(workers, drawn))
        )
        return self.largest + sum(others)


def sample_decoding(base: str, entries: Sequence[Sequence[object]], side: int | None) -> Decoding:
    """Each entry starts with a path below `base`.

    `side` is that of the model's input, or None if the images are always decoded whole.
    """
    sizes, deadline = {}, time.monotonic() + SECONDS
    for number in random.Random(0).sample(range(len(entries)), min(len(entries), FILE_SIZES)):
        with suppress(OSError):
            path = f"{base}/{entries[number][0]}"
            sizes[path] = storage.status(path).size
        if time.monotonic() > deadline:
            break
    large = heapq.nlargest(LARGEST_FILES, sizes, sizes.__getitem__)
    costs = [sizes[path] + _pixel_bytes(path, side) for path in large]
    sampled, deadline = [], time.monotonic() + SECONDS
    for path in list(sizes)[:HEADERS]:
        sampled.append(sizes[path] + _pixel_bytes(path, side))
        if time.monotonic() > deadline:
            break
    sampled = sorted(sampled, reverse=True) or [0]
    return Decoding(len(entries), sampled, max([*costs, sampled[0]]))


def _pixel_bytes(path: str, side: int | None) -> int:
    with naming(path), ignoring_errors(), open_with_pillow(path) as image:  # it is skipped later
        if (pixels := image.width * image.height) <= MAX_PIXELS:
            shrink = TYPICAL_CROP * min(image.size) / side if side else None
            return int(pixels * bytes_a_pixel(image, shrink))
    return 0
