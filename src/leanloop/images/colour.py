"""Any of Pillow's pixel formats to 8-bit RGB. `convert("RGB")` alone clips and drops alpha."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from leanloop.config import DataConfig

_SETTING = "set data.value_range=[black,white]"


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


def to_rgb(
    image: Image.Image,
    content: bytes,
    value_range: Sequence[float] | None,
    note: Callable[[str], None],
) -> Image.Image:
    """Loads `image`, which was opened from `content` if that is known."""
    layout = _raw_layout(image) if content and isinstance(image, ImageFile.ImageFile) else ""
    image.load()
    flat: Image.Image = image
    if image.mode.startswith(("I", "F")):
        flat = _to_8_bits(np.asarray(image)[..., None], image.info, value_range, note)
    elif layout.startswith(("RGB;16", "RGBA;16")):
        values = np.asarray(image).astype(np.uint16) << 8 | _low_bytes(image, content, layout)
        flat = _to_8_bits(values, image.info, value_range, note)
    elif layout in ("L;2", "L;4") and "transparency" in image.info:
        # Pillow widens these pixels to 8 bits, but not the value that marks transparent ones.
        top = 2 ** int(layout[-1]) - 1
        if image.info["transparency"] <= top:
            image.info["transparency"] *= 255 // top

    if flat.has_transparency_data:
        cutout = flat if flat.mode == "RGBA" else flat.convert("RGBA")
        flat = Image.new("RGB", cutout.size, "white")
        flat.paste(cutout, mask=cutout)
    return flat if flat.mode == "RGB" else flat.convert("RGB")


def array_to_rgb(
    values: NDArray[Any], value_range: Sequence[float] | None, note: Callable[[str], None]
) -> Image.Image:
    """For height x width x 1, 3 or 4 values that Pillow could not decode."""
    if values.dtype != np.uint8:
        return to_rgb(_to_8_bits(values, {}, value_range, note), b"", None, note)
    return to_rgb(
        Image.fromarray(values.squeeze(2) if values.shape[2] == 1 else values), b"", None, note
    )


def _to_8_bits(
    values: NDArray[Any],
    info: dict[Any, Any],
    value_range: Sequence[float] | None,
    note: Callable[[str], None],
) -> Image.Image:
    colours = values[..., :3].astype(np.float32)
    black, white = value_range or (0, 1 if values.dtype.kind == "f" else 65535)
    if value_range is None:
        finite = np.isfinite(colours)
        least, most = colours.min(initial=0, where=finite), colours.max(initial=0, where=finite)
        slack = white / 20  # resampling overshoots a little
        if least < -slack or most > white + slack:
            note(f"values outside 0 to {white} were stretched file by file; {_SETTING}")
            black, white = least, max(most, white)
        elif 0 < most <= white / 4:
            note(f"the values fill little of 0 to {white}, so it looks dark; {_SETTING}")
    colours -= black
    colours *= 255 / (white - black)
    np.nan_to_num(colours, copy=False).clip(0, 255, out=colours).round(out=colours)
    bands = [*np.moveaxis(colours.astype(np.uint8), -1, 0)]
    if values.shape[-1] == 4:
        alpha = values[..., 3]
        bands.append(
            ((255 * alpha.clip(0, 1)).round() if alpha.dtype.kind == "f" else alpha >> 8).astype(
                np.uint8
            )
        )
    elif "transparency" in info:
        bands.append((values != info["transparency"]).any(-1).astype(np.uint8) * 255)
    return Image.fromarray(np.dstack(bands) if len(bands) > 1 else bands[0])


def _raw_layout(image: ImageFile.ImageFile) -> str:
    """How the file stores a pixel, such as "RGB;16B". Known only before loading."""
    arguments = image.tile[0].args if image.tile else None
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
