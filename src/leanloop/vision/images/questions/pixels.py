"""Questions about pixels that no single file can answer, from a small sample of the files."""

import io
import math
import random
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from leanloop.config.schema import DataConfig
from leanloop.data import storage
from leanloop.system.errors import ignoring_errors
from leanloop.vision.images import tiff
from leanloop.vision.images.colour import Extent, deep_values, is_deep_colour, is_deep_grey
from leanloop.vision.images.cost import bytes_a_pixel, check_room, naming
from leanloop.vision.images.decode import content_behind, open_with_pillow, read_file
from leanloop.vision.images.notes import Reading, Unclear, as_is
from leanloop.vision.images.overlap import overlapped

# For each suffix. Every start pays for the first look, so it is short. While the default range
# is in doubt the look goes on, so that the range on offer comes from many files.
FIRST_HEADERS, FIRST_DECODED, FIRST_VALUES = 64, 4, 2**20
MOST_FILES, MOST_VALUES = 512, 2**28
DARK = 1 / 4  # of the default range: 14 bits in 16, or fewer
BIT_DEPTHS = (8, 10, 12, 14, 16)

# The formats that can be deep, by how their names end and by how their content begins.
_ENDINGS = (".png", ".tif", "tiff", ".pgm", ".ppm", ".pnm", ".jp2", ".j2k")
_MAY_BE_DEEP = re.compile(rb"\x89PNG|P[2356f]\s|\0\0\0\x0cjP|\xff\x4f|" + tiff.SIGNATURE.pattern)


def ask_about_pixels(
    base: Path, paths: Iterable[str], data: DataConfig, is_range_known: bool = False
) -> None:
    """`paths` are below `base`. The same paths in the same order give the same question."""
    samples = _samples(paths)
    if _is_range_open(data) and not is_range_known:
        extents: dict[str, Extent] = {}
        for names in samples:
            _measure(base, names, extents)
        _ask_about_range(extents)
    first = [*chain.from_iterable(names[:FIRST_HEADERS] for names in samples)]
    first = [] if "stacks" in data.as_is else first
    for name, is_stack in zip(
        first, overlapped(_is_stack, [f"{base}/{n}" for n in first]), strict=True
    ):
        if is_stack:
            raise Unclear(
                f"{name} is a stack of several pages, and a file gives only one image. To use "
                "every page, save each as a file.",
                Reading("If the first page is enough", as_is(data, "stacks")),
            )


def has_deep_images(base: str, paths: Iterable[str]) -> bool:
    return any(_read_if_deep(f"{base}/{path}") is not None for path in paths)


def ask_about_images(images: Iterable[tuple[str, Image.Image]], data: DataConfig) -> None:
    """The same judgement of a few open images, each after its name."""
    extents = {}
    for name, image in images if _is_range_open(data) else ():
        with suppress(OSError, ValueError):  # a broken image is reported when it is loaded
            content = content_behind(image) if data.as_displayed else b""
            if (values := _values_in(content) if content else deep_values(image, b"")) is not None:
                extents[name] = Extent.of(values)
    _ask_about_range(extents)


def _is_range_open(data: DataConfig) -> bool:
    return data.value_range is None and "value_range" not in data.as_is


def _samples(paths: Iterable[str]) -> list[list[str]]:
    """A shuffled one for each suffix, so that a few TIFFs among a million JPEGs are seen."""
    rng, seen = random.Random(0), dict.fromkeys(("", *_ENDINGS), 0)
    kept: dict[str, list[str]] = {ending: [] for ending in seen}
    for path in paths:
        ending = ending if (ending := path[-4:].lower()) in seen else ""
        seen[ending] += 1
        if seen[ending] <= MOST_FILES:
            kept[ending].append(path)
        elif (place := int(rng.random() * seen[ending])) < MOST_FILES:
            kept[ending][place] = path
    return [rng.sample(names, len(names)) for names in kept.values()]


def _measure(base: Path, names: list[str], extents: dict[str, Extent]) -> None:
    """Adds the extents of as many deep files as it takes."""
    decoded = total = 0
    for opened, name in enumerate(names):
        has_looked = opened >= FIRST_HEADERS or (decoded >= FIRST_DECODED and total >= FIRST_VALUES)
        if has_looked and (total >= MOST_VALUES or not _misfit(extents)):
            return
        if (values := _read_if_deep(f"{base}/{name}")) is not None:
            extents[name] = Extent.of(values)
            decoded, total = decoded + 1, total + values.size


def _is_stack(path: str) -> bool:
    if _begins_with(path, tiff.SIGNATURE):
        with suppress(OSError), storage.open_file(path) as file:
            return tiff.is_stack(file)
    return False


def _begins_with(path: str, signature: re.Pattern[bytes]) -> bool:
    with suppress(ValueError):  # a pipe or a missing file is reported when it is loaded
        return bool(signature.match(read_file(path, 16)))
    return False


def _read_if_deep(path: str) -> NDArray[Any] | None:
    if not _begins_with(path, _MAY_BE_DEEP):
        return None
    with naming(path), ignoring_errors():  # a broken file is reported when it is loaded
        try:
            with open_with_pillow(path) as image:
                is_deep = is_deep_grey(image) or is_deep_colour(image)
            return _values_in(read_file(path)) if is_deep else None
        except UnidentifiedImageError:
            values = tiff.first_page(read_file(path)).values
            return None if values.dtype == np.uint8 else values
    return None


def _values_in(content: bytes) -> NDArray[Any] | None:
    with open_with_pillow(io.BytesIO(content)) as image:
        check_room(image.height, image.width, bytes_a_pixel(image, None))
        return deep_values(image, content)


def _misfit(extents: Mapping[str, Extent]) -> Extent | None:
    """That of the floats or else the integers, if together they do not fit their default range."""
    for is_float in (True, False):
        if alike := [each for each in extents.values() if each.is_float == is_float]:
            together = Extent(min(x.least for x in alike), max(x.most for x in alike), is_float)
            is_blank = together.least == together.most == 0
            is_dark = together.most <= DARK * together.default_white and not is_blank
            if together.exceeds_default or is_dark:
                return together
    return None


def _ask_about_range(extents: Mapping[str, Extent]) -> None:
    if not (misfit := _misfit(extents)):
        return
    alike = (name for name, each in extents.items() if each.is_float == misfit.is_float)
    example = max(alike, key=lambda name: (extents[name].exceeds_default, extents[name].most))
    readings = [
        Reading(f"If {black} is black and {white} is white", {"data.value_range": [black, white]})
        for black, white in (_fitting_range(misfit), (0, misfit.default_white))
    ]
    raise Unclear(
        f"A sample of the images, such as {example}, has {misfit}. The default range of 0 to "
        f"{misfit.default_white} would clip them or leave them dark. One range applies to all "
        "16-bit and float images.",
        *readings,
    )


def _fitting_range(extent: Extent) -> tuple[float, float]:
    """That of a usual bit depth, or else the measured one, rounded outward."""
    least, most = extent.least, extent.most
    is_8_bit = DARK * 255 < most <= 255
    if least >= 0 and most < 2**16 and (is_8_bit or not extent.is_float):
        return 0, next(2**bits - 1 for bits in BIT_DEPTHS if most < 2**bits)
    if least == most:
        least, most = min(least, 0), max(most, 0)
    decimals = 1 - math.floor(math.log10(most - least))  # two digits of the span
    step = 10**-decimals  # an integer where it can be, so that the setting has no ".0"
    black, white = math.floor(least / step) * step, math.ceil(most / step) * step
    return round(black, decimals), round(white, decimals)
