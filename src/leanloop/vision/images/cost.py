"""How much memory decoding a file takes, from its header alone."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import Image

from leanloop.memory.bounds import memory_left
from leanloop.memory.buffers import InputTooLarge
from leanloop.memory.sizes import MIB, format_size
from leanloop.vision.images.faults import check_size

# Bytes for each pixel while a file is decoded. The largest of those that apply counts.
BY_FORMAT = {"WEBP": 16, "JPEG2000": 20, "AVIF": 10, "HEIF": 10, "GIF": 5}
BY_MODE = {"RGB": 4, "1": 5, "L": 5, "P": 5, "I;16": 15, "I": 18, "F": 18}
OTHER_MODES, DEEP_COLOUR, PROGRESSIVE_JPEG = 8, 30, 3
WHOLE_JPEG = 7.5  # libjpeg's array and Pillow's copy take 7, and turning it upright takes 8
SMALL = 16 * MIB  # the guard's margin covers this, and asking what is left takes time
HEAD_BYTES = 30
_NO_ROOM = "too little memory is left to decode it. Shrink or remove the file."


def bytes_a_pixel(image: Image.Image, shrink: float | None) -> float:
    """If it is decoded so much smaller, or else whole and with no array made of it."""
    if image.format in ("JPEG", "MPO"):
        if shrink is None:  # a progressive file's coefficients are freed before Pillow's copy
            return WHOLE_JPEG
        progressive = PROGRESSIVE_JPEG * bool(image.info.get("progressive"))
        return 5 / jpeg_factor(shrink) ** 2 + progressive
    is_deep = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
    by_mode = DEEP_COLOUR if is_deep else BY_MODE.get(image.mode, OTHER_MODES)
    as_array = 0 if shrink is None else 8 / max(1, int(shrink)) ** 2
    return max(by_mode, BY_FORMAT.get(str(image.format), 0)) + as_array


def jpeg_factor(shrink: float) -> int:
    """The largest of libjpeg's fast reductions that is at most `shrink`."""
    return max(n for n in (1, 2, 4, 8) if n <= max(1, shrink))


def check_room(height: int, width: int, each_pixel: float) -> None:
    """Such a file is not skipped as a broken one is, or the result would depend on the memory."""
    check_size(height, width)
    if (size := height * width * each_pixel) > SMALL and size > (left := memory_left()):
        raise InputTooLarge(
            f"{width}x{height} pixels take {format_size(size)} to decode, but only "
            f"{format_size(left)} are left. Shrink or remove the file."
        )


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Any shortage in this block is put down to that file."""
    try:
        yield
    except MemoryError as error:
        why = str(error) if isinstance(error, InputTooLarge) else _NO_ROOM
        raise InputTooLarge(f"{path}: {why.removeprefix(f'{path}: ')}") from None


def is_short_of_room(pixels: int) -> bool:
    """Whether a decoder may have failed for lack of memory. Most report that as damage."""
    return (size := pixels * DEEP_COLOUR) > SMALL and size > memory_left()


def check_canvas(head: bytes) -> None:
    """Pillow allocates a WebP's or a GIF's canvas as it opens the file, before it tells the size."""
    with suppress(struct.error):  # the file is cut short, which the decoder will say
        if head.startswith(b"GIF8"):
            width, height = struct.unpack_from("<HH", head, 6)
            check_room(height, width, BY_FORMAT["GIF"])
        elif re.match(rb"RIFF....WEBPVP8[ LX]", head, re.DOTALL):
            width, height = _webp_size(head)
            check_room(height, width, BY_FORMAT["WEBP"])


def _webp_size(head: bytes) -> tuple[int, int]:
    if head[15:16] == b"X":  # extended: 24 bits for each side
        return 1 + int.from_bytes(head[24:27], "little"), 1 + int.from_bytes(head[27:30], "little")
    if head[15:16] == b"L":  # lossless: 14 bits for each
        (bits,) = struct.unpack_from("<I", head, 21)
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    width, height = struct.unpack_from("<HH", head, 26)
    return width & 0x3FFF, height & 0x3FFF
