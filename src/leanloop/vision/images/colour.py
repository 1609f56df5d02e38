"""Any of Pillow's pixel formats to 8-bit RGB. `convert("RGB")` alone clips and drops alpha."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from leanloop.config.schema import DataConfig
from leanloop.vision.images.faults import Ambiguous
from leanloop.vision.images.profiles import to_srgb


@dataclass(frozen=True)
class PixelRules:
    """How a file's values become 8-bit colours."""

    value_range: Sequence[float] | None = None
    as_displayed: bool = True  # whether colour profiles and crop boxes apply
    stretches: bool = False  # whether a file outside the default range is scaled by itself
    takes_first_page: bool = False  # of a TIFF stack

    @classmethod
    def of(cls, data: DataConfig) -> Self:
        as_is = data.as_is
        return cls(data.value_range, data.as_displayed, "value_range" in as_is, "stacks" in as_is)


DEFAULT_RULES = PixelRules()


class Extent(NamedTuple):
    """The least and the most of a deep image's values. Deep means more than 8 bits."""

    least: float
    most: float
    is_float: bool

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        colours, is_float = values[..., :3], values.dtype.kind == "f"
        if is_float and not (finite := np.isfinite(colours)).all():
            colours = colours[finite] if finite.any() else np.zeros(1)
        return cls(float(colours.min()), float(colours.max()), is_float)

    @property
    def default_white(self) -> int:
        return 1 if self.is_float else 65535

    @property
    def exceeds_default(self) -> bool:
        slack = self.default_white / 20  # resampling overshoots a little
        return self.least < -slack or self.most > self.default_white + slack

    def __str__(self) -> str:
        return f"values from {self.least:g} to {self.most:g}"


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def is_deep_colour(image: Image.Image) -> bool:
    """Ask before loading, after which Pillow has only the high 8 bits."""
    return _raw_layout(image).startswith(("RGB;16", "RGBA;16"))


def deep_values(image: Image.Image, content: bytes) -> NDArray[Any] | None:
    """Height x width x 1, 3 or 4 values, or None for 8 bits. `content` is as in `to_rgb`."""
    if is_deep_grey(image):
        return np.asarray(image)[..., None]
    if content and is_deep_colour(image):
        low = _low_bytes(image, content, _raw_layout(image))
        return np.asarray(image).astype(np.uint16) << 8 | low
    return None


def to_rgb(image: Image.Image, content: bytes, rules: PixelRules) -> Image.Image:
    """Loads `image`, which was opened from `content` if that is known."""
    layout, values = _raw_layout(image), deep_values(image, content)
    image.load()
    flat = image
    if values is not None:
        flat = _to_8_bits(values, image.info, rules)
    elif layout in ("L;2", "L;4") and "transparency" in image.info:
        # Pillow widens these pixels to 8 bits, but not the value that marks transparent ones.
        top = 2 ** int(layout[-1]) - 1
        if image.info["transparency"] <= top:
            image.info["transparency"] *= 255 // top

    if rules.as_displayed:
        flat = to_srgb(flat, image.info.get("icc_profile"))
    if flat.has_transparency_data:
        cutout = flat if flat.mode == "RGBA" else flat.convert("RGBA")
        flat = Image.new("RGB", cutout.size, "white")
        flat.paste(cutout, mask=cutout)
    return flat if flat.mode == "RGB" else flat.convert("RGB")


def array_to_rgb(values: NDArray[Any], profile: bytes | None, rules: PixelRules) -> Image.Image:
    """For height x width x 1, 3 or 4 values that Pillow could not decode."""
    if values.dtype == np.uint8:
        image = Image.fromarray(values.squeeze(2) if values.shape[2] == 1 else values)
    else:
        image = _to_8_bits(values, {}, rules)
    image.info["icc_profile"] = profile
    return to_rgb(image, b"", rules)


def _black_and_white(values: NDArray[Any], rules: PixelRules) -> Sequence[Any]:
    if rules.value_range:
        return rules.value_range
    extent = Extent.of(values)
    if not extent.exceeds_default:
        return 0, extent.default_white
    if rules.stretches:
        return np.float32(min(extent.least, 0)), np.float32(max(extent.most, extent.default_white))
    raise Ambiguous(
        f"has {extent}, outside the default range of 0 to {extent.default_white}. "
        "Give one range for all the images: data.value_range=[black,white]"
    )


def _to_8_bits(values: NDArray[Any], info: dict[Any, Any], rules: PixelRules) -> Image.Image:
    black, white = _black_and_white(values, rules)
    colours = values[..., :3].astype(np.float32)
    colours -= black
    colours *= 255 / (white - black)
    np.nan_to_num(colours, copy=False).clip(0, 255, out=colours).round(out=colours)
    bands = [*np.moveaxis(colours.astype(np.uint8), -1, 0)]
    if values.shape[-1] == 4:
        alpha = values[..., 3]
        alpha = (255 * alpha.clip(0, 1)).round() if alpha.dtype.kind == "f" else alpha >> 8
        bands.append(alpha.astype(np.uint8))
    elif "transparency" in info:
        bands.append((values != info["transparency"]).any(-1).astype(np.uint8) * 255)
    return Image.fromarray(np.dstack(bands) if len(bands) > 1 else bands[0])


def _raw_layout(image: Image.Image) -> str:
    """How the file stores a pixel, such as "RGB;16B". Known only before loading."""
    tiles = image.tile if isinstance(image, ImageFile.ImageFile) else []
    arguments = tiles[0].args if tiles else None
    layout = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return layout if isinstance(layout, str) else ""


def _low_bytes(image: Image.Image, content: bytes, layout: str) -> NDArray[np.uint8]:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    other = layout[:-1] + ("L" if layout.endswith("B") else "B")
    again = Image.open(io.BytesIO(content), formats=[str(image.format)])
    again.tile = [
        tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        for tile in again.tile
    ]
    return np.asarray(again)
