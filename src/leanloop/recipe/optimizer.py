"""The optimizer, and the learning rate as a function of the step."""

import inspect
import math
from typing import Any

import torch
from torch import nn

from leanloop.config import OptimizerConfig, ScheduleConfig
from leanloop.errors import UserError
from leanloop.recipe.model import head_name


def build_optimizer(cfg: OptimizerConfig, model: nn.Module) -> torch.optim.Optimizer:
    kinds: dict[str, Any] = {
        name.lower(): kind
        for name, kind in vars(torch.optim).items()
        if inspect.isclass(kind) and "weight_decay" in inspect.signature(kind).parameters
    }
    if not (kind := kinds.get(cfg.name.lower())):
        raise UserError(f"optimizer.name={cfg.name} is not one of {', '.join(sorted(kinds))}.")

    head = head_name(model)
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            factor = cfg.head_lr_factor if name.startswith(f"{head}.") else 1.0
            decay = cfg.weight_decay if parameter.dim() > 1 else 0.0
            groups.setdefault((factor, decay), []).append(parameter)

    wanted: dict[str, Any] = {"lr": cfg.lr, "momentum": cfg.momentum, "fused": True}
    if cfg.options.get("foreach"):
        del wanted["fused"]
    options = {key: wanted[key] for key in wanted if key in inspect.signature(kind).parameters}
    try:
        optimizer: torch.optim.Optimizer = kind(
            [
                {"params": parameters, "weight_decay": decay, "peak_lr": cfg.lr * factor}
                for (factor, decay), parameters in groups.items()
            ],
            **options | cfg.options,
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{cfg.name} cannot be built ({error}). Check optimizer.options.") from None
    return optimizer


def rate_factor(cfg: ScheduleConfig, step: int, total: int) -> float:
    """The share of the peak rate at `step`, counted from 0. There is no state to save."""
    warmup = round(cfg.warmup * total)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / max(1, total - warmup)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    return cfg.final_factor + (1 - cfg.final_factor) * left[cfg.name]
