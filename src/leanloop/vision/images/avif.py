"""An AVIF's crop box. Pillow reports its rotation and its mirroring, but not this."""

import struct
from collections.abc import Iterator
from contextlib import suppress

from PIL import Image


def cropped(image: Image.Image, content: bytes) -> Image.Image:
    """`image` is as it is stored, because the box applies before any turn."""
    # Viewers show the whole picture if the box is damaged, or does not lie inside it.
    with suppress(KeyError, IndexError, ZeroDivisionError, struct.error):
        numbers = struct.unpack(">4IiIiI", _primary_properties(content)[b"clap"])
        # Four fractions: the box's size, and how far its centre is from the picture's.
        width, height, across, down = (numbers[n] / numbers[n + 1] for n in (0, 2, 4, 6))
        left = round((image.width - width) / 2 + across)
        top = round((image.height - height) / 2 + down)
        right, bottom = left + round(width), top + round(height)
        if 0 <= left < right <= image.width and 0 <= top < bottom <= image.height:
            return image.crop((left, top, right, bottom))
    return image


def _primary_properties(content: bytes) -> dict[bytes, memoryview]:
    """A thumbnail or a tile in the same file has other properties than the main picture."""
    meta = dict(_boxes(dict(_boxes(memoryview(content)))[b"meta"][4:]))
    primary = int.from_bytes(meta[b"pitm"][4:])
    tables = dict(_boxes(meta[b"iprp"]))
    properties = list(_boxes(tables[b"ipco"]))
    numbers = _associations(tables[b"ipma"])[primary]
    return dict(properties[number - 1] for number in numbers if number)


def _associations(table: memoryview) -> dict[int, list[int]]:
    """For each item, the numbers of its properties, which count from 1."""
    version, flags = table[0], table[3]
    item_format = struct.Struct(">IB" if version else ">HB")
    code, mask = ("H", 0x7FFF) if flags & 1 else ("B", 0x7F)  # the top bit means "essential"
    items, start = {}, 8
    while start < len(table):
        item, count = item_format.unpack_from(table, start)
        numbers = struct.Struct(f">{count}{code}")
        items[item] = [each & mask for each in numbers.unpack_from(table, start + item_format.size)]
        start += item_format.size + numbers.size
    return items


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The name and the content of each box of an ISO base media file."""
    while len(data) >= 8:
        size, header = int.from_bytes(data[:4]) or len(data), 8
        if size == 1:
            size, header = int.from_bytes(data[8:16]), 16
        yield bytes(data[4:8]), data[header:size]
        data = data[max(size, header) :]
