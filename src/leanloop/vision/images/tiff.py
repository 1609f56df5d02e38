"""What Pillow cannot do with a TIFF: tell a stack from a pyramid, and decode some deep formats."""

import io
import logging
import re
from itertools import islice
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leanloop.system.errors import ignoring_errors
from leanloop.vision.images.cost import check_room
from leanloop.vision.images.faults import Unsupported

if TYPE_CHECKING:
    from tifffile import TiffFile

SIGNATURE = re.compile(rb"II[*+]\0|MM\0[*+]")
# Many writers of pyramids do not mark the reduced pages, so this share of each side counts as one.
REDUCED = 0.75


class Page(NamedTuple):
    values: NDArray[Any]  # height x width x 1, 3 or 4
    orientation: int
    profile: bytes | None


def first_page(content: bytes) -> Page:
    """Pillow has no mode for colour in floats, or for grey in doubles."""
    with _open(io.BytesIO(content)) as file:
        page = file.pages.first
        stored = page.samplesperpixel * page.bitspersample / 8  # and as much again to scale it
        check_room(page.imagelength, page.imagewidth, 2 * stored)
        bands = (int(page.photometric), page.samplesperpixel)
        is_real = page.dtype is not None and page.dtype.kind in "uif"
        if bands not in ((1, 1), (2, 3), (2, 4), (1, 3)) or not is_real:
            raise Unsupported(f"unsupported ({bands[1]} bands of {page.dtype}); convert it to PNG")
        values, axis = page.asarray(), page.axes.find("S")
        values = np.moveaxis(values, axis, -1) if axis >= 0 else values[..., None]
        return Page(values, page.tags.valueof("Orientation", 1), page.iccprofile)


def is_stack(source: IO[bytes]) -> bool:
    """Whether a later page is a picture of its own, and not a mask, a thumbnail or a reduction."""
    with ignoring_errors(), _open(source) as file:  # a damaged later page harms no pixel
        first = file.pages.first
        for later in islice(file.pages, 1, None):
            page = later.aspage()
            scale = max(page.imagelength / first.imagelength, page.imagewidth / first.imagewidth)
            if not (page.is_reduced or page.is_mask or scale <= REDUCED):
                return True
    return False


def _open(source: IO[bytes]) -> "TiffFile":
    import tifffile  # imported here, since most workers never need it

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # its errors are raised as well
    return tifffile.TiffFile(source)
