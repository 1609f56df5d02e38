"""The optimizer, and the average of the weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from leanloop.config import Config
from leanloop.parts import create_optimizer, head_names

from .tasks import Task


def build_optimizer(cfg: Config, model: nn.Module, task: Task) -> torch.optim.Optimizer:
    groups = _parameter_groups(cfg, model, tuple(f"{name}." for name in head_names(model)))
    if isinstance(task, nn.Module):  # all of a task's parameters are as new as a head
        groups += _parameter_groups(cfg, task, ("",))
    factors = [group.pop("factor") for group in groups]
    optimizer = create_optimizer(cfg, groups, model)
    # The schedule sets each group's rate as a share of its "peak_lr".
    for group, factor in zip(optimizer.param_groups, factors, strict=False):
        group["lr"] = group["peak_lr"] = group["lr"] * factor
    return optimizer


def _parameter_groups(cfg: Config, module: nn.Module, heads: tuple[str, ...]) -> list[Any]:
    """Each has the `factor` on its rate. Names that start with `heads` get a higher one."""
    section = cfg.optimizer
    body = [name for name, _ in module.named_parameters() if not name.startswith(heads)]
    factors = {}
    for number, name in enumerate(reversed(body)):
        # Early layers hold the most general features, so each quarter may train slower than the next.
        quarter = 4 * number // len(body)
        factors[name] = section.layer_decay**quarter
    has_decay = section.options.get("weight_decay", section.weight_decay) != 0
    spares_some = has_decay and not section.decay_norms_and_biases
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            is_spared = spares_some and parameter.dim() < 2
            key = (factors.get(name, section.head_lr_factor), is_spared)
            groups.setdefault(key, []).append(parameter)
    return [
        {"params": weights, "factor": factor} | ({"weight_decay": 0.0} if is_spared else {})
        for (factor, is_spared), weights in groups.items()
    ]


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """An exponential moving average of the parameters and the buffers."""
    # It starts as a copy and decays faster at first, or it would long remember the initial weights.
    decay = min(decay, (1 + step) / (10 + step)) if step else 0.0
    averages = [*average.parameters(), *average.buffers()]
    tensors = [*model.parameters(), *model.buffers()]
    for dtype in {tensor.dtype for tensor in tensors}:  # one fused call for each type
        old = [tensor for tensor in averages if tensor.dtype == dtype]
        new = [tensor for tensor in tensors if tensor.dtype == dtype]
        if dtype.is_floating_point or dtype.is_complex:
            get_ema_multi_avg_fn(decay)(old, new, step)
        else:
            _average_integers(old, new, decay)


def _average_integers(old: list[Tensor], new: list[Tensor], decay: float) -> None:
    """Tensors of one shape are stacked, or each BatchNorm's counter would launch its own kernels."""
    for kind in {(tensor.shape, tensor.device) for tensor in old}:
        averages = [tensor for tensor in old if (tensor.shape, tensor.device) == kind]
        a = torch.stack(averages)
        b = torch.stack([tensor for tensor in new if (tensor.shape, tensor.device) == kind])
        # An entry that has not changed stays as it is, or an index would be rounded down.
        mixed = torch.where(a == b, a, (a * decay + b * (1 - decay)).to(a.dtype))
        torch._foreach_copy_(averages, mixed.unbind())
