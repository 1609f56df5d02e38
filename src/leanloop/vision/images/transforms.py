"""Augmentation: from a picture to the uint8 sample that travels to the trainer."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanloop.config.plugins import build
from leanloop.config.schema import AugmentConfig
from leanloop.system.errors import UserError
from leanloop.vision.images.framing import Decodable, Framing

ASPECTS = (3 / 4, 4 / 3)  # of a crop, against the model's input


class TrainTransform:
    """A random crop or the whole picture, flips, and whatever else `augment` asks for."""

    def __init__(self, augment: AugmentConfig, framing: Framing) -> None:
        self._least_area = augment.crop_scale if framing.crops else None
        self.framing = replace(framing, is_draft=True)  # no other program has to repeat its pixels
        self._flip, self._extras = augment.flip, _extras(augment)

    def __call__(self, picture: Decodable, rng: np.random.Generator) -> Tensor:
        area = self._least_area
        image = self._random_crop(picture, area, rng) if area else self.framing.draft(picture)
        mirror, upend = rng.random(2) < 0.5
        if mirror and self._flip != "none":
            image = image.flip(1)
        if upend and self._flip == "both":
            image = image.flip(0)
        return self._apply_extras(image) if self._extras else image

    def _random_crop(
        self, picture: Decodable, least_area: float, rng: np.random.Generator
    ) -> Tensor:
        rows, columns = self.framing.shape
        top, left, height, width = _random_box(*picture.size, least_area, columns / rows, rng)
        pixels, factor = picture.decode(shrink=min(height / rows, width / columns))
        top, left = int(top / factor), int(left / factor)
        height, width = math.ceil(height / factor), math.ceil(width / factor)
        top, left = min(top, pixels.shape[0] - 1), min(left, pixels.shape[1] - 1)
        return self.framing.resize(pixels[top : top + height, left : left + width], rows, columns)

    def _apply_extras(self, image: Tensor) -> Tensor:
        out = image.permute(2, 0, 1)
        for transform in self._extras:
            out = transform(out)
        if (
            not isinstance(out, Tensor)
            or out.dtype != torch.uint8
            or out.shape[:1] != image.shape[2:]
        ):
            raise UserError(
                "augment.transforms must return uint8 tensors with the same channels. Leave out "
                "ToTensor, ToDtype and Normalize: the trainer normalises each batch."
            )
        return out.as_subclass(Tensor).permute(1, 2, 0)


def _random_box(
    height: int, width: int, least_area: float, shape: float, rng: np.random.Generator
) -> tuple[int, int, int, int]:
    """(top, left, height, width), distributed as in torchvision's `RandomResizedCrop`."""
    narrowest, widest = (shape * each for each in ASPECTS)
    for area, aspect, down, across in rng.random((10, 4)).tolist():
        area = height * width * (least_area + (1 - least_area) * area)
        aspect = narrowest * (widest / narrowest) ** aspect
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
            return top, left, rows, columns
    rows = min(height, max(1, round(width / narrowest)))
    columns = min(width, max(1, round(height * widest)))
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
