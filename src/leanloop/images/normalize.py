"""uint8 images to the floats that a model takes, once a batch."""

import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leanloop.memory.buffers import allocate, require_room

CHUNK_BYTES = 2**20  # small enough to stay in a core's cache between the two passes


class Normalize:
    """Takes uint8 batches, channels last or first. Anything else is passed through.

    Unless `preallocate` is "none", every result is a view of one buffer, and lasts until the next
    call. A fresh buffer for each batch costs more in page faults than the arithmetic does.
    """

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        preallocate: str = "none",
        limit: str | int = "auto",
    ) -> None:
        self._scale = 1 / (255 * torch.tensor(std))
        self._shift = -torch.tensor(mean) / torch.tensor(std)
        self._preallocate, self._limit = preallocate, limit
        self.buffer = torch.empty(0)

    def reserve(self, images: Tensor) -> None:
        """Make room for a batch like this. Call it after the workers have forked: they would keep
        the old copy of every page that the trainer then writes."""
        if self._preallocate == "none" or not _is_images(images):
            return
        if images.numel() > self.buffer.numel():
            if images.device.type == "cpu":
                mend = "Lower loader.batch_size, and raise trainer.accumulate_steps to match."
                require_room(4 * images.numel(), self._limit, "The float batch", mend)
                self.buffer = allocate(images.numel(), torch.float32, self._preallocate)
            else:
                make = torch.zeros if self._preallocate == "zeros" else torch.empty
                self.buffer = make(images.numel(), device=images.device)

    def __call__(self, images: Tensor) -> Tensor:
        if not _is_images(images):
            return images
        if images.shape[3] != 3:
            images = images.permute(0, 2, 3, 1)
        self.reserve(images)
        if self._preallocate == "none":
            out = self._fresh(images)
        else:
            out = self.buffer[: images.numel()].view(images.shape)
        if self._scale.device != images.device:
            self._scale, self._shift = self._scale.to(images.device), self._shift.to(images.device)

        # A whole row at a time vectorises; three channels at a time does not.
        scale, shift = (t.repeat(images.shape[2]) for t in (self._scale, self._shift))
        chunk = max(1, CHUNK_BYTES // out[0].nbytes) if images.is_cpu else len(images)
        for source, target in zip(images.split(chunk), out.split(chunk), strict=True):
            rows = target.copy_(source).flatten(2)
            torch.addcmul(shift, rows, scale, out=rows)
        return out.permute(0, 3, 1, 2)

    def _fresh(self, images: Tensor) -> Tensor:
        return torch.empty(images.shape, device=images.device)


class RecyclingNormalize(Normalize):
    """The caller owns each result. Its pages are used again once every view of it is gone."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(mean, std)
        self._spare: deque[NDArray[np.float32]] = deque(maxlen=2)

    def _fresh(self, images: Tensor) -> Tensor:
        block = self._spare.pop() if self._spare else None
        if block is None or block.size != images.numel():
            block = np.empty(images.numel(), np.float32)
        lent = block.reshape(images.shape)  # the tensor's storage keeps this alive
        weakref.finalize(lent, self._spare.append, block)
        return torch.from_numpy(lent)


def _is_images(batch: object) -> bool:
    return (
        isinstance(batch, Tensor)
        and batch.dtype == torch.uint8
        and batch.dim() == 4
        and 3 in (batch.shape[1], batch.shape[3])
    )
