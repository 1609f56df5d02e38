"""How a picture comes to have the model's shape, without any randomness."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from leanloop.config import AugmentConfig, DataConfig
from leanloop.images.decode import Pixels

# A JPEG decoded at reduced size is sharper than a true resize. Leaving this much for the resize
# that follows keeps evaluation's pixels close to torchvision's.
SHRINK_MARGIN = 1.4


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

    @classmethod
    def of(cls, data: DataConfig, augment: AugmentConfig) -> Self:
        crop = augment.eval_crop if augment.resize == "crop" else 1.0
        return cls(data.shape, augment.resize, crop, augment.interpolation, data.channels)

    @property
    def before_crop(self) -> tuple[int, int]:
        return round(self.shape[0] / self.eval_crop), round(self.shape[1] / self.eval_crop)

    def __call__(self, picture: Decodable) -> Tensor:
        return self._center_crop(picture) if self.mode == "crop" else self._whole(picture)

    def resize(self, pixels: Pixels, height: int, width: int) -> Tensor:
        """In uint8 with channels last, torch's resize is three times as fast as Pillow's."""
        batch = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
        resized = F.interpolate(batch, (height, width), mode=self.interpolation, antialias=True)
        return self.with_channels(resized[0].permute(1, 2, 0))

    def with_channels(self, image: Tensor) -> Tensor:
        if image.shape[2] == self.channels:
            return image
        return torch.from_numpy(np.array(Image.fromarray(image.numpy()).convert("L")))[..., None]

    def _whole(self, picture: Decodable) -> Tensor:
        scales = [ours / length for ours, length in zip(self.shape, picture.size, strict=True)]
        scales = [min(scales)] * 2 if self.mode == "pad" else scales
        height, width = (max(1, round(s * n)) for s, n in zip(scales, picture.size, strict=True))
        image = self.resize(picture.decode(1 / max(scales) / SHRINK_MARGIN)[0], height, width)
        down, across = self.shape[0] - height, self.shape[1] - width
        top, left = round(down / 2), round(across / 2)
        return F.pad(image, (0, 0, left, across - left, top, down - top))

    def _center_crop(self, picture: Decodable) -> Tensor:
        """For a square, this is torchvision's `Resize(side / crop)` and `CenterCrop(side)`."""
        (rows, columns), cover = self.shape, self.before_crop
        target, tightest = max(zip(cover, picture.size, strict=True), key=lambda p: p[0] / p[1])
        height, width = (int(target * length / tightest) for length in picture.size)
        top, left = round((height - rows) / 2), round((width - columns) / 2)
        pixels, factor = picture.decode(shrink=tightest / target / SHRINK_MARGIN)
        excess = sorted((picture.size[0] * cover[1], picture.size[1] * cover[0]))
        if factor == 1 and excess[1] <= 2 * excess[0]:
            return self.resize(pixels, height, width)[top : top + rows, left : left + columns]
        # Slower, but it takes fractional edges and never enlarges the whole of a thin strip.
        y, x = picture.size[0] / height / factor, picture.size[1] / width / factor
        right = min((left + columns) * x, pixels.shape[1])
        box = (left * x, top * y, right, min((top + rows) * y, pixels.shape[0]))
        resampling = Image.Resampling[self.interpolation.upper()]
        image = Image.fromarray(pixels).resize((columns, rows), resampling, box)
        return self.with_channels(torch.from_numpy(np.array(image)))
