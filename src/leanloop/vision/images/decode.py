"""The one image reader: any supported file to upright 8-bit RGB, or `Unreadable` and why."""

import io
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import IO, Self

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, UnidentifiedImageError

from leanloop.data import storage
from leanloop.data.source import Unreadable
from leanloop.data.storage.files import MAX_FILE_BYTES, too_large
from leanloop.system.errors import Failure, UserError, raise_if_out_of_memory
from leanloop.system.patching import patched
from leanloop.vision.images import avif, cost, tiff
from leanloop.vision.images.colour import (
    DEFAULT_RULES,
    PixelRules,
    array_to_rgb,
    is_deep_colour,
    to_rgb,
)
from leanloop.vision.images.faults import Ambiguous, Unsupported, check_size
from leanloop.vision.images.profiles import conversion

Pixels = NDArray[np.uint8]

# Pillow knows many more formats, some of which start other programs. Only these are tried.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "JPEG2000", "PPM")
_HEIC = rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)"
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|....ftypavi[fs]|BM.{12}[\x0c-\x7c]\0\0\0|GIF8[79]a"
    rb"|II[*+]\0|MM\0[*+]|\0\0\0\x0cjP  |\xff\x4f\xff\x51|P[56]\s+(#|\d+\s+\d+\s)|" + _HEIC,
    re.DOTALL,
)
_END_MARKER = b"\xff\xd9"
# What decoders say of a kind of file that they do not know, as opposed to a broken one.
_UNSUPPORTED = re.compile(
    r"(?i)cannot handle|not supported|not implemented|requires the 'imagecodecs'"
    r"|unsupported (bmp (compression|pixel|bitfields)|jpeg|color)"
)
# What libjpeg says when it had to make pixels up. Its other warnings are harmless quirks.
_LOST_PIXELS = re.compile(r"[Pp]remature end|bad Huffman|bad arithmetic|instead of RST")


def read_image(path: str | os.PathLike[str], value_range: Sequence[float] | None = None) -> Pixels:
    """Upright sRGB at full size, as a uint8 array of height x width x 3.

    Transparency is put on white, and a stack gives its first page. `value_range` is (black, white)
    for 16-bit and float files. A file that cannot be read raises `ValueError`, and so does one
    that exceeds the default range when none is given.
    """
    rules = PixelRules(value_range, takes_first_page=True)
    return Picture(os.fspath(path), rules).decode(shrink=1)[0]


class Picture:
    """A file whose upright `size` is known, so that a crop can be chosen before decoding."""

    size: tuple[int, int]  # height, width
    _pixels = 0  # as the header has told Pillow

    def __init__(self, path: str, rules: PixelRules = DEFAULT_RULES) -> None:
        self._path, self._rules = path, rules
        # All reading comes first, so that a failing disk is never taken for a broken image.
        self.content = read_file(path)
        self._image: Image.Image | None = None
        with self._as_unreadable():
            if not self._open_as_jpeg():
                self._image = self._decode_whole()
                self.size = self._image.height, self._image.width

    @classmethod
    def of(cls, image: Image.Image, name: str, rules: PixelRules = DEFAULT_RULES) -> Self:
        """An image that someone else has opened. It is left as it is."""
        picture = cls.__new__(cls)
        picture._path, picture._rules, picture.content = name, rules, b""
        with picture._as_unreadable():
            if rules.as_displayed and (content := content_behind(image)):
                picture.content = content
                picture._image = picture._decode_with_pillow()
            else:
                picture._image = picture._upright_rgb(image.copy())
        picture.size = picture._image.height, picture._image.width
        return picture

    def decode(self, shrink: float) -> tuple[Pixels, float]:
        """The pixels, and the factor by which they are smaller than `size`: at most `shrink`."""
        factor = max(1, int(shrink))
        with self._as_unreadable():
            if image := self._image:
                return np.array(image.reduce(factor) if factor > 1 else image), factor
            factor = cost.jpeg_factor(shrink)
            decoded = self._decode_jpeg(factor)
            return np.array(decoded) if isinstance(decoded, Image.Image) else decoded, factor

    def whole(self) -> Image.Image:
        """At full size, and without the copies that an array would take. Do not change it."""
        with self._as_unreadable():
            decoded = self._image or self._decode_jpeg(1)
            return decoded if isinstance(decoded, Image.Image) else Image.fromarray(decoded)

    def _open_as_jpeg(self) -> bool:
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(self.content, strict=False)
        except (ValueError, KeyError):
            return False
        check_size(height, width)
        self._stored_size = height, width
        self._space = {"Gray": "L", "CMYK": "CMYK", "YCCK": "CMYK"}.get(colours, "RGB")
        self._orientation, self._profile = _jpeg_tags(self.content)
        self.size = (width, height) if self._orientation in (5, 6, 7, 8) else (height, width)
        return True

    def _decode_jpeg(self, factor: int) -> Pixels | Image.Image:
        """In whichever form takes no further copy."""
        cost.check_room(*self._stored_size, 5 / factor**2 if factor > 1 else cost.WHOLE_JPEG)
        pixels = self._decode_with_libjpeg(factor)
        if pixels is None:
            return self._decode_with_pillow(factor)
        has_profile = self._profile and self._rules.as_displayed
        to_srgb = conversion(self._profile, self._space) if has_profile else None
        if self._orientation == 1 and not to_srgb:
            return pixels
        image = Image.fromarray(pixels)
        del pixels  # or a large photo would be held three times
        return _turned(to_srgb(image) if to_srgb else image, self._orientation)

    def _decode_with_libjpeg(self, factor: int) -> Pixels | None:
        """Unlike Pillow, it notices missing data. None means: use Pillow."""
        height, width = (math.ceil(side / factor) for side in self._stored_size)
        smaller = {"min_height": height, "min_width": width} if factor > 1 else {}
        try:
            colours = "CMYK" if self._space == "CMYK" else "RGB"
            pixels: Pixels = simplejpeg.decode_jpeg(self.content, colours, **smaller)
        except ValueError as error:
            if "end of JPEG file" in str(error) and not self.content.endswith(_END_MARKER):
                self.content += _END_MARKER  # some cameras omit only the end marker
                return self._decode_with_libjpeg(factor)
            if "Insufficient memory" in str(error):  # for a progressive file's coefficients
                raise MemoryError from None
            if _LOST_PIXELS.search(str(error)):
                raise
            return None
        return None if colours == "CMYK" else pixels

    def _decode_whole(self) -> Image.Image:
        try:
            return self._decode_with_pillow()
        except UnidentifiedImageError:
            if not tiff.SIGNATURE.match(self.content):
                raise
        page = tiff.first_page(self.content)
        self._refuse_stack()
        return _turned(array_to_rgb(page.values, page.profile, self._rules), page.orientation)

    def _decode_with_pillow(self, factor: int = 1) -> Image.Image:
        with open_with_pillow(io.BytesIO(self.content)) as image:
            each_pixel = cost.bytes_a_pixel(image, factor if factor > 1 else None)
            self._pixels = image.height * image.width
            if image.format != "WEBP":  # which was checked before it took half of that
                cost.check_room(image.height, image.width, each_pixel)
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                self._refuse_stack()
            if factor > 1:
                image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
            return self._upright_rgb(image)

    def _refuse_stack(self) -> None:
        if not self._rules.takes_first_page and tiff.is_stack(io.BytesIO(self.content)):
            fix = "Save each page as a file, or add stacks to data.as_is to use only the first."
            raise Ambiguous(f"is a stack of several pages. {fix}")

    def _upright_rgb(self, image: Image.Image) -> Image.Image:
        rgb = to_rgb(image, self.content, self._rules)
        if image.format == "AVIF" and self._rules.as_displayed:
            rgb = avif.cropped(rgb, self.content)
        with suppress(SyntaxError, TypeError, ValueError):  # damaged EXIF harms no pixel
            # Read after loading: Pillow has turned a TIFF by then, and removed the tag.
            _turned(rgb, image.getexif().get(ExifTags.Base.Orientation, 1))
        return rgb

    @contextmanager
    def _as_unreadable(self) -> Iterator[None]:
        with cost.naming(self._path), self._explaining_faults():
            yield

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, Failure):
            raise
        except Ambiguous as error:
            raise UserError(f"{self._path} {error}") from None
        except UnidentifiedImageError:
            raise Unreadable(self._path, _why_unidentified(self.content)) from None
        except Unsupported as error:
            raise Unreadable(self._path, str(error)) from None
        except Exception as error:  # decoders raise almost anything on damaged input
            if cost.is_short_of_room(self._pixels):
                raise MemoryError from None
            fault = "unsupported" if _UNSUPPORTED.search(str(error)) else "damaged or cut short"
            raise Unreadable(self._path, f"{fault} ({error})") from None


def content_behind(image: Image.Image) -> bytes:
    """The file of an image that is not loaded yet, if loading would lose a crop box or 8 bits."""
    if not (isinstance(image, ImageFile.ImageFile) and image.tile and image.fp) or image.tell():
        return b""
    if image.format != "AVIF" and not is_deep_colour(image):
        return b""
    image.fp.seek(0)  # Pillow seeks again before it loads
    return image.fp.read()


def read_file(path: str, size: int = -1) -> bytes:
    with as_unreadable(path):
        if storage.status(path).size > MAX_FILE_BYTES and size < 0:
            raise too_large()
        return storage.read(path, 0, size)


@contextmanager
def as_unreadable(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise_if_out_of_memory(error)
        raise Unreadable(path, str(error.strerror)) from None


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    """Turns `image` itself."""
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _jpeg_tags(content: bytes) -> tuple[int, bytes]:
    """The orientation and the colour profile."""
    start, orientation, profile = 2, 1, b""
    # Opening with Pillow costs a tenth of a small decode, so look for their segments first.
    while content[start : start + 1] == b"\xff" and content[start + 1] not in (0xE1, 0xE2, 0xFF):
        if content[start + 1] == 0xDA:  # the pixels begin
            return orientation, profile
        start += 2 + int.from_bytes(content[start + 2 : start + 4])
    with suppress(OSError, SyntaxError, TypeError, ValueError), _our_pillow_limits():
        image = Image.open(io.BytesIO(content), formats=["JPEG"])
        profile = image.info.get("icc_profile") or b""
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(2, 9) else 1, profile


@contextmanager
def open_with_pillow(file: str | IO[bytes]) -> Iterator[ImageFile.ImageFile]:
    """Only the header is read."""
    with storage.open_file(file) if isinstance(file, str) else nullcontext(file) as opened:
        cost.check_canvas(opened.read(cost.HEAD_BYTES))
        with _our_pillow_limits(), Image.open(opened, formats=_formats()) as image:
            yield image


@contextmanager
def _our_pillow_limits() -> Iterator[None]:
    """Pillow's limits are globals, which the program around us may have set its own way."""
    with (
        patched(Image, "MAX_IMAGE_PIXELS", None),  # check_size takes its place
        patched(ImageFile, "LOAD_TRUNCATED_IMAGES", False),
        patched(PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_MEMORY),
    ):
        yield


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return tuple(name for name in (*_FORMATS, "HEIF") if name in Image.OPEN)


def _why_unidentified(content: bytes) -> str:
    if not content:
        return "an empty file"
    if re.match(_HEIC, content, re.DOTALL) and "HEIF" not in _formats():
        return "HEIC needs the heic extra: pip install pillow-heif"
    if re.match(rb"(\xef\xbb\xbf)?\s*<", content):
        return "a web page or other markup, not an image"
    return "unsupported, or its header is damaged"
