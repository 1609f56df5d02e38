"""How a picture comes to have the model's shape, without any randomness."""

import math
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from leanloop.config.schema import AugmentConfig, DataConfig
from leanloop.vision.images.decode import Picture, Pixels

CROPPING = ("crop", "squash")  # the modes that train on a random crop
# A JPEG decoded at reduced size is sharper than a true resize. Leaving this much for the resize
# that follows keeps a draft's pixels close to torchvision's.
SHRINK_MARGIN = 1.4
# A thin strip is not enlarged as a whole to more pixels than this, only to be cropped.
MAX_ENLARGED = 2**23


class Decodable(Protocol):
    size: tuple[int, int]

    def decode(self, shrink: float) -> tuple[Pixels, float]:
        """The pixels, and the factor by which they are smaller than `size`."""


@dataclass(frozen=True)
class Framing:
    """Calling it gives uint8 of height x width x channels, as evaluation sees the picture."""

    shape: tuple[int, int]
    mode: str = "crop"  # `augment.resize`
    eval_crop: float = 1.0
    interpolation: str = "bilinear"
    channels: int = 3
    is_draft: bool = False  # `augment.eval_draft`: faster, but not Pillow's pixels

    @classmethod
    def of(cls, data: DataConfig, augment: AugmentConfig) -> Self:
        mode = augment.resize
        crop = augment.eval_crop if mode in CROPPING else 1.0
        return cls(data.shape, mode, crop, augment.interpolation, data.channels, augment.eval_draft)

    @property
    def crops(self) -> bool:
        return self.mode in CROPPING

    @property
    def before_crop(self) -> tuple[int, int]:
        """The size that the picture is made to cover. timm's squash rounds it down."""
        rounded = math.floor if self.mode == "squash" else round
        return rounded(self.shape[0] / self.eval_crop), rounded(self.shape[1] / self.eval_crop)

    def __call__(self, picture: Picture) -> Tensor:
        return self.draft(picture) if self.is_draft else self._exact(picture.whole())

    def draft(self, picture: Decodable) -> Tensor:
        """Decoded at reduced size where that is possible, and resized in the fastest way."""
        size, (rows, columns) = picture.size, self.shape
        height, width = self._resized(size)
        top, left = self._corner(height, width)
        if self.mode != "crop":
            pixels, _ = picture.decode(1 / max(self._scales(size)) / SHRINK_MARGIN)
            edges = (0, 0, -left, left + columns - width, -top, top + rows - height)
            return F.pad(self.resize(pixels, height, width), edges)  # negative padding crops
        target, tightest = self._tightest_side(size)
        pixels, factor = picture.decode(tightest / target / SHRINK_MARGIN)
        cover = self.before_crop
        excess = sorted((size[0] * cover[1], size[1] * cover[0]))
        if factor == 1 and excess[1] <= 2 * excess[0]:
            return self.resize(pixels, height, width)[top : top + rows, left : left + columns]
        # This is slower, but it takes fractional edges and never enlarges all of a thin strip.
        return self._resize_centre(Image.fromarray(pixels), size, factor)

    def resize(self, pixels: Pixels, height: int, width: int) -> Tensor:
        """In uint8 with channels last, torch's resize is three times as fast as Pillow's."""
        batch = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
        resized = F.interpolate(batch, (height, width), mode=self.interpolation, antialias=True)
        return self.with_channels(resized[0].permute(1, 2, 0))

    def with_channels(self, image: Tensor) -> Tensor:
        if image.shape[2] == self.channels:
            return image
        return torch.from_numpy(np.array(Image.fromarray(image.numpy()).convert("L")))[..., None]

    def _exact(self, image: Image.Image) -> Tensor:
        """Pillow's resize and then the centre, as in torchvision and timm, bit for bit."""
        size = image.height, image.width
        height, width = self._resized(size)
        if self.mode == "crop" and height * width > max(MAX_ENLARGED, math.prod(size)):
            return self._resize_centre(image, size, factor=1)
        top, left = self._corner(height, width)
        box = (left, top, left + self.shape[1], top + self.shape[0])  # black beyond the edges
        return self._as_tensor(image.resize((width, height), self._resampling).crop(box))

    def _resize_centre(self, image: Image.Image, size: tuple[int, int], factor: float) -> Tensor:
        """Resizes only what the crop keeps. `image` is smaller than `size` by `factor`."""
        height, width = self._resized(size)
        (top, left), (rows, columns) = self._corner(height, width), self.shape
        y, x = size[0] / height / factor, size[1] / width / factor
        right, bottom = min((left + columns) * x, image.width), min((top + rows) * y, image.height)
        box = (left * x, top * y, right, bottom)
        return self._as_tensor(image.resize((columns, rows), self._resampling, box))

    def _scales(self, size: tuple[int, int]) -> tuple[float, float]:
        down, across = self.before_crop[0] / size[0], self.before_crop[1] / size[1]
        if self.mode in ("squash", "stretch"):
            return down, across
        scale = min(down, across) if self.mode == "pad" else max(down, across)
        return scale, scale

    def _resized(self, size: tuple[int, int]) -> tuple[int, int]:
        """The picture's height and width before its centre is taken."""
        cover = self.before_crop
        # torchvision's `Resize(side)` rounds down. For other shapes, timm and Pillow round.
        if self.mode == "crop" and (cover[0] == cover[1] or self.is_draft):
            target, tightest = self._tightest_side(size)
            return int(target * size[0] / tightest), int(target * size[1] / tightest)
        down, across = self._scales(size)
        return max(1, round(down * size[0])), max(1, round(across * size[1]))

    def _tightest_side(self, size: tuple[int, int]) -> tuple[int, int]:
        """Of the side that only just covers `before_crop`: its length there, and in `size`."""
        return max(zip(self.before_crop, size, strict=True), key=lambda pair: pair[0] / pair[1])

    def _corner(self, height: int, width: int) -> tuple[int, int]:
        """The top and the left of the centre. They are negative where it is padded."""
        return round((height - self.shape[0]) / 2), round((width - self.shape[1]) / 2)

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _as_tensor(self, image: Image.Image) -> Tensor:
        return self.with_channels(torch.from_numpy(np.array(image)))
