"""How much memory workers need to decode images, from a sample of headers and file sizes."""

import heapq
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from PIL import Image

from leanloop.data import storage
from leanloop.vision.images.decode import jpeg_factor, open_with_pillow
from leanloop.vision.images.faults import MAX_PIXELS

FILE_SIZES, HEADERS, LARGEST_FILES = 4000, 300, 8
ROUNDS = 3
TYPICAL_CROP = 0.6  # of the picture's shorter side
SECONDS = 0.15  # for the sizes and again for the headers of a split, in case the storage is slow
# Bytes for each pixel while a file is decoded. The largest of those that apply counts.
BY_FORMAT = {"WEBP": 16, "JPEG2000": 20, "AVIF": 10, "HEIF": 10}
BY_MODE = {"RGB": 4, "1": 5, "L": 5, "P": 5, "I;16": 15, "I": 18, "F": 18}
OTHER_MODES, DEEP_COLOUR, PROGRESSIVE_JPEG = 8, 30, 3
WHOLE_JPEG = 7.5  # libjpeg's array and Pillow's copy take 7, and turning it upright takes 8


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
    with suppress(Exception), open_with_pillow(path) as image:  # a broken file is skipped later
        if (pixels := image.width * image.height) <= MAX_PIXELS:
            return int(pixels * _bytes_a_pixel(image, side))
    return 0


def _bytes_a_pixel(image: Image.Image, side: int | None) -> float:
    # How much smaller than the file a typical crop is decoded.
    shrink = TYPICAL_CROP * min(image.size) / side if side else None
    if image.format in ("JPEG", "MPO"):
        if shrink is None:  # a progressive file's coefficients are freed before Pillow's copy
            return WHOLE_JPEG
        progressive = PROGRESSIVE_JPEG * bool(image.info.get("progressive"))
        return 5 / jpeg_factor(shrink) ** 2 + progressive
    is_deep = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
    by_mode = DEEP_COLOUR if is_deep else BY_MODE.get(image.mode, OTHER_MODES)
    as_array = 0 if shrink is None else 8 / max(1, int(shrink)) ** 2
    return max(by_mode, BY_FORMAT.get(str(image.format), 0)) + as_array
