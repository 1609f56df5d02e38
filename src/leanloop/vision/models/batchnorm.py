"""Keeping a non-finite batch, or one too small for BatchNorm, from ending a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from leanloop.system.errors import UserError


class BatchNormGuard:
    def __init__(self, parts: list[object], batch_size: int) -> None:
        self._modules = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        self._batch_size, kinds = batch_size, ("running_mean", "running_var")
        self._statistics = [b for name, b in self._modules.named_buffers() if name.endswith(kinds)]
        self._last_finite = torch.cat(self._statistics or [torch.empty(0)])

    def undo_non_finite_statistics(self) -> None:
        """One non-finite batch would corrupt the running statistics permanently."""
        if buffers := self._statistics:
            now = torch.cat(buffers)
            self._last_finite = now.where(now.isfinite(), self._last_finite)
            torch._foreach_copy_(buffers, self._last_finite.split(list(map(len, buffers))))

    @contextmanager
    def suppressing_too_small(self, size: int) -> Iterator[None]:
        """BatchNorm cannot train on a single sample once a feature map has shrunk to one pixel.

        The block then ends early, and leaves no trace in the statistics or the random state.
        """
        if size > 1:
            yield
            return
        buffers, random_state = [b.clone() for b in self._modules.buffers()], torch.get_rng_state()
        try:
            yield
        except (ValueError, RuntimeError) as error:  # torch.compile turns one into the other
            if "more than 1 value per channel" not in str(error):
                raise
            if self._batch_size == 1:
                raise UserError(
                    "BatchNorm cannot train on one image this small. Raise loader.batch_size."
                ) from None
            torch.set_rng_state(random_state)
            for buffer, before in zip(self._modules.buffers(), buffers, strict=True):
                buffer.detach().copy_(before)
