"""uint8 images to the floats that a model takes, once a batch."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from leanloop.memory.buffers import allocate, require_room

CHUNK_BYTES = 2**20  # small enough to stay in a core's cache between the two passes


class Normalize:
    """Takes uint8 batches, channels last or first. Anything else is passed through.

    The caller owns each result. Fresh memory costs more in page faults than the arithmetic does,
    so unless `preallocate` is "none", a result's memory is used again once nothing refers to it.
    """

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        preallocate: str = "none",
        limit: str | int = "auto",
        channels_last: bool = True,
    ) -> None:
        self._channels_last = channels_last  # the result's layout in memory
        self._scale = 1 / (255 * torch.tensor(std))
        self._shift = -torch.tensor(mean) / torch.tensor(std)
        self._preallocate, self._limit = preallocate, limit
        self._spare: deque[NDArray[Any]] = deque(maxlen=4)
        self._largest = 0

    def reserve(self, images: Tensor) -> int:
        """Make room for a batch like this one, and return its size in bytes."""
        has_buffer = self._takes(images) and self._preallocate != "none"
        return self._new(images).nbytes if has_buffer else 0

    def __call__(self, images: Tensor) -> Tensor:
        if not self._takes(images):
            return images
        if images.shape[3] != len(self._scale):
            images = images.permute(0, 2, 3, 1)
        out = self._new(images)
        if self._scale.device != images.device:
            self._scale, self._shift = self._scale.to(images.device), self._shift.to(images.device)

        if not self._channels_last:
            planes = out.view(len(out), len(self._scale), *out.shape[1:3])
            planes.copy_(images.permute(0, 3, 1, 2))
            shift, scale = self._shift[:, None, None], self._scale[:, None, None]
            return torch.addcmul(shift, planes, scale, out=planes)

        # A whole row at a time vectorises; three channels at a time does not.
        scale, shift = (t.repeat(images.shape[2]) for t in (self._scale, self._shift))
        chunk = max(1, CHUNK_BYTES // out[0].nbytes) if images.is_cpu else len(images)
        for source, target in zip(images.split(chunk), out.split(chunk), strict=True):
            rows = target.copy_(source).flatten(2)
            torch.addcmul(shift, rows, scale, out=rows)
        return out.permute(0, 3, 1, 2)

    def _takes(self, batch: object) -> bool:
        return is_images(batch, len(self._scale))

    def _new(self, images: Tensor) -> Tensor:
        if self._preallocate == "none" or not images.is_cpu:  # a GPU's allocator reuses by itself
            return torch.empty(images.shape, device=images.device)
        size, block = images.numel(), self._spare.pop() if self._spare else None
        if block is None or block.size < size:
            if size > self._largest:  # the check is too slow for every step
                fix = "Lower loader.batch_size, and raise trainer.accumulate_steps to match."
                require_room(4 * size, self._limit, "The float batch", fix)
                self._largest = size
            block = allocate(size, torch.float32, self._preallocate).numpy()
        # The tensor's storage keeps `lent` alive for as long as any view or graph refers to it.
        lent = block[:size].reshape(images.shape)
        weakref.finalize(lent, self._spare.append, block)
        return torch.from_numpy(lent)


def is_images(batch: object, channels: int) -> bool:
    return (
        isinstance(batch, Tensor)
        and batch.dtype == torch.uint8
        and batch.dim() == 4
        and channels in (batch.shape[1], batch.shape[3])
    )
