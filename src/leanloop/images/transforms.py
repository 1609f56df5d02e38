"""From a picture to the uint8 square that travels to the trainer: height x width x 3."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from leanloop.config import AugmentConfig
from leanloop.errors import UserError
from leanloop.images.decode import Pixels
from leanloop.plugins import build

ASPECTS = (3 / 4, 4 / 3)
# A JPEG decoded at reduced size is sharper than a true resize. Leaving this much for the resize
# that follows keeps evaluation's pixels close to torchvision's.
SHRINK_MARGIN = 1.4


class Decodable(Protocol):
    size: tuple[int, int]

    def decode(self, shrink: float) -> tuple[Pixels, float]:
        """The pixels, and the factor by which they are smaller than `size`."""


class TrainTransform:
    """A random crop, flips, and whatever else `augment` asks for."""

    def __init__(self, augment: AugmentConfig, side: int) -> None:
        self._least_area, self._flip, self._side = augment.crop_scale, augment.flip, side
        self._interpolation, self._extras = augment.interpolation, _extras(augment)

    def __call__(self, picture: Decodable, rng: np.random.Generator) -> Tensor:
        top, left, height, width = _random_box(*picture.size, self._least_area, rng)
        pixels, factor = picture.decode(shrink=min(height, width) / self._side)
        top, left = int(top / factor), int(left / factor)
        height, width = math.ceil(height / factor), math.ceil(width / factor)
        top, left = min(top, pixels.shape[0] - 1), min(left, pixels.shape[1] - 1)
        pixels = pixels[top : top + height, left : left + width]
        image = resize(pixels, self._side, self._side, self._interpolation)

        mirror, upend = rng.random(2) < 0.5
        if mirror and self._flip != "none":
            image = image.flip(1)
        if upend and self._flip == "both":
            image = image.flip(0)
        return self._apply_extras(image) if self._extras else image

    def _apply_extras(self, image: Tensor) -> Tensor:
        out = image.permute(2, 0, 1)
        for transform in self._extras:
            out = transform(out)
        if not isinstance(out, Tensor) or out.dtype != torch.uint8 or out.shape[:1] != (3,):
            raise UserError(
                "augment.transforms must return uint8 RGB tensors. Leave out ToTensor, ToDtype and "
                "Normalize: the trainer normalises each batch."
            )
        return out.as_subclass(Tensor).permute(1, 2, 0)


def center_crop(picture: Decodable, side: int, crop: float, mode: str = "bilinear") -> Tensor:
    """torchvision's `Resize(side / crop)` and `CenterCrop(side)`."""
    shorter, longer = sorted(picture.size)
    target = round(side / crop)
    height, width = (int(target * length / shorter) for length in picture.size)
    top, left = round((height - side) / 2), round((width - side) / 2)
    pixels, factor = picture.decode(shrink=shorter / target / SHRINK_MARGIN)
    if factor == 1 and longer <= 2 * shorter:
        return resize(pixels, height, width, mode)[top : top + side, left : left + side]
    # Slower, but it takes fractional edges and never enlarges the whole of a thin strip.
    y, x = picture.size[0] / height / factor, picture.size[1] / width / factor
    right, bottom = min((left + side) * x, pixels.shape[1]), min((top + side) * y, pixels.shape[0])
    box = (left * x, top * y, right, bottom)
    image = Image.fromarray(pixels).resize((side, side), Image.Resampling[mode.upper()], box)
    return torch.from_numpy(np.array(image))


def resize(pixels: Pixels, height: int, width: int, mode: str = "bilinear") -> Tensor:
    """In uint8 with channels last, torch's resize is three times as fast as Pillow's."""
    batch = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
    resized: Tensor = F.interpolate(batch, (height, width), mode=mode, antialias=True)
    return resized[0].permute(1, 2, 0)


def _random_box(
    height: int, width: int, least_area: float, rng: np.random.Generator
) -> tuple[int, int, int, int]:
    """(top, left, height, width), distributed as in torchvision's `RandomResizedCrop`."""
    for area, aspect, down, across in rng.random((10, 4)).tolist():
        area = height * width * (least_area + (1 - least_area) * area)
        aspect = ASPECTS[0] * (ASPECTS[1] / ASPECTS[0]) ** aspect
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
            return top, left, rows, columns
    rows, columns = min(height, round(width / ASPECTS[0])), min(width, round(height * ASPECTS[1]))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def _extras(augment: AugmentConfig) -> list[Callable[[Tensor], Any]]:
    # Imported here: a spawned worker that needs none of these is spared torchvision's memory.
    from torchvision.transforms import v2

    extras = []
    if jitter := augment.color_jitter:
        extras.append(v2.ColorJitter(jitter, jitter, jitter))
    if augment.policy != "none":
        policy = v2.TrivialAugmentWide if augment.policy == "trivial" else v2.RandAugment
        extras.append(policy(interpolation=v2.InterpolationMode.BILINEAR))
    return extras + [build("augment.transforms", spec) for spec in augment.transforms]
