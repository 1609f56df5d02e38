"""`data.resize_arrays`: resizing an image that someone else has made into a tensor."""

import torch
from torch import Tensor
from torch.nn import functional as F


def resize_array(image: Tensor, shape: tuple[int, int], interpolation: str) -> Tensor:
    """Its type, its range of values and the order of its axes stay as they are."""
    if _has_channels_last(image):
        return _resize_planes(image.movedim(-1, 0), shape, interpolation).movedim(0, -1)
    return _resize_planes(image, shape, interpolation)


def _has_channels_last(image: Tensor) -> bool:
    if image.dim() < 3:
        return False
    first, middle, last = image.shape[-3:]
    return last < first and last != middle


def _resize_planes(planes: Tensor, shape: tuple[int, int], interpolation: str) -> Tensor:
    if planes.shape[-2:] == shape:
        return planes
    batch = planes.reshape(1, -1, *planes.shape[-2:]).float()
    resized = F.interpolate(batch, shape, mode=interpolation, antialias=True)
    if not planes.is_floating_point():  # bicubic overshoots, and an integer would wrap around
        resized = torch.clamp(resized.round(), batch.min(), batch.max())
    return resized.reshape(*planes.shape[:-2], *shape).to(planes.dtype)
