"""Embedded ICC profiles, which say what colours a file's numbers stand for."""

import io
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

Conversion = Callable[[Image.Image], Image.Image]

# The colour space that a profile must describe to apply to each of Pillow's modes.
_SPACES = {
    **dict.fromkeys(("1", "L", "LA"), "L"),
    **dict.fromkeys(("P", "PA", "RGB", "RGBA"), "RGB"),
    "CMYK": "CMYK",
}
SRGB_TOLERANCE = 2  # of 255: the many profiles for sRGB differ by their rounding


def to_srgb(image: Image.Image, profile: object) -> Image.Image:
    """It may change `image` itself, which spares a copy of a large photo."""
    space = _SPACES.get(image.mode)
    if not (space and isinstance(profile, bytes) and (convert := conversion(profile, space))):
        return image
    if image.has_transparency_data:
        cutout = image.convert("RGBA")
        shown = convert(cutout.convert("RGB"))
        shown.putalpha(cutout.getchannel("A"))
        return shown
    return convert(image if image.mode in ("RGB", "CMYK") else image.convert("RGB"))


@lru_cache(maxsize=32)  # building one takes longer than decoding a small image
def conversion(profile: bytes, space: str) -> Conversion | None:
    """From CMYK, or else from RGB, to sRGB.

    It is None if the profile changes nothing, is damaged, or is for another colour space.
    """
    # LittleCMS's shortcut for grey interpolates between few points, and is far off in the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if space == "L" else ImageCms.Flags.NONE
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, space, "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
    if space == "CMYK":
        return transform.apply
    if not _changes_colours(transform, space):
        return None
    if space == "RGB":
        return transform.apply_in_place
    # Without the shortcut each pixel is slow, so the 256 greys are converted once.
    greys = transform.apply(Image.frombytes("L", (256, 1), bytes(range(256))))
    table = np.asarray(greys)[0].T.ravel().tolist()
    return lambda image: image.point(table)


def _changes_colours(transform: ImageCms.ImageCmsTransform, space: str) -> bool:
    cube = np.mgrid[0:256:15, 0:256:15, 0:256:15].reshape(3, 1, -1).T.astype(np.uint8)
    probe = Image.fromarray(cube).convert(space)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(change).max() > SRGB_TOLERANCE)
