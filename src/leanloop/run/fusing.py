"""Which optimizers can update all their parameters in one kernel."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


def can_fuse(
    kind: Any, groups: list[dict[str, Any]], model: nn.Module, arguments: Mapping[str, Any]
) -> bool:
    """Whether the optimizer class `kind` takes `fused=True` beside these `arguments`."""
    weights = [p for group in groups for p in group["params"]]
    kinds = [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW]
    kinds += [torch.optim.Adagrad] if all(p.is_cpu for p in weights) else []
    return (
        kind in kinds
        and all(p.is_floating_point() for p in weights)
        and not any(getattr(module, "sparse", None) is True for module in model.modules())
        and not any(map(arguments.get, ("foreach", "differentiable")))
    )
