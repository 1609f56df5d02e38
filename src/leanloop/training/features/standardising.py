"""Training a linear head as if its features had a mean of 0 and a deviation of 1.

A frozen body's features may differ in scale by a factor of thousands, and no one learning rate
suits them all. The head's weights stay those for the raw features, apart from the moment of an
optimizer's step, so a checkpoint needs nothing else.
"""

from typing import Any

import torch
from torch import Tensor, nn

from leanloop.training.features.extracting import Extracted

ROWS_AT_ONCE = 512
# A feature that hardly varies is mostly rounding. These are shares of its mean and of the typical
# deviation, below which it is not magnified any further.
LEAST_OF_MEAN, LEAST_OF_TYPICAL = 1 / 8, 1e-4


class Standardised:
    def __init__(self, head: nn.Linear, features: Extracted) -> None:
        mean, std = _mean_and_std(features)
        std = std.maximum(LEAST_OF_MEAN * mean.abs()).clamp(
            min=LEAST_OF_TYPICAL * float(std.mean())
        )
        self._weight, self._bias = head.weight, head.bias
        self._mean, self._std = (each.to(head.weight) for each in (mean, std.where(std > 0, 1)))

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.register_step_pre_hook(self._to_standard)
        optimizer.register_step_post_hook(self._to_raw)

    @torch.no_grad()
    def _to_standard(self, *hook_arguments: Any) -> None:
        weight, bias = self._weight, self._bias
        if weight.grad is not None and bias.grad is not None:
            weight.grad.sub_(bias.grad.outer(self._mean)).div_(self._std)
        bias.add_(weight @ self._mean)
        weight.mul_(self._std)

    @torch.no_grad()
    def _to_raw(self, *hook_arguments: Any) -> None:
        self._weight.div_(self._std)
        self._bias.sub_(self._weight @ self._mean)


def _mean_and_std(features: Extracted) -> tuple[Tensor, Tensor]:
    sums = torch.zeros(2, features.rows.shape[1], dtype=torch.float64)
    is_filled = torch.from_numpy(features.is_filled)
    for rows, chosen in zip(
        features.rows.split(ROWS_AT_ONCE), is_filled.split(ROWS_AT_ONCE), strict=True
    ):
        values = rows[chosen].double()
        sums += torch.stack([values.sum(0), values.square().sum(0)])
    mean, square = sums / max(1, int(is_filled.sum()))
    return mean, (square - mean.square()).clamp(min=0).sqrt()
