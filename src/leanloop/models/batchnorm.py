"""Keeping the two kinds of batch that BatchNorm cannot take from ending a run."""

from collections.abc import Callable

import torch
from torch import nn

from leanloop.errors import UserError


class BatchNormGuard:
    def __init__(self, model: nn.Module, batch_size: int) -> None:
        self._model, self._batch_size = model, batch_size
        kinds = ("running_mean", "running_var")
        self._statistics = [b for name, b in model.named_buffers() if name.endswith(kinds)]
        self._last_finite = torch.cat(self._statistics or [torch.empty(0)])
        self._takes_one_sample: bool | None = None

    def undo_non_finite_statistics(self) -> None:
        """One non-finite batch would corrupt the running statistics permanently."""
        if buffers := self._statistics:
            now = torch.cat(buffers)
            self._last_finite = now.where(now.isfinite(), self._last_finite)
            torch._foreach_copy_(buffers, self._last_finite.split(list(map(len, buffers))))

    def can_train_on(self, size: int, forward: Callable[[nn.Module], object]) -> bool:
        """BatchNorm cannot train on a single sample once a feature map has shrunk to one pixel."""
        if size != 1:
            return size > 1
        if self._takes_one_sample is None:
            self._takes_one_sample = self._runs(forward)
        if not self._takes_one_sample and self._batch_size == 1:
            raise UserError(
                "BatchNorm cannot train on one image this small. Raise loader.batch_size."
            )
        return self._takes_one_sample

    def _runs(self, forward: Callable[[nn.Module], object]) -> bool:
        """Try it, and leave no trace in the statistics or the random state."""
        before = [buffer.clone() for buffer in self._model.buffers()]
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                forward(self._model)
            return True
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            return False
        finally:
            torch.clear_autocast_cache()  # weights cast under no_grad would get no gradient
            for buffer, saved in zip(self._model.buffers(), before, strict=True):
                buffer.copy_(saved)
