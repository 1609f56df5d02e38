"""The optimizer that `optimizer` names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from leanloop.config.plugins import build, locate_target, parameters
from leanloop.config.schema import Config
from leanloop.config.unread import refuse_unread
from leanloop.memory import gpu
from leanloop.system.console import log
from leanloop.system.errors import UserError
from leanloop.system.nested import as_overrides

Groups = list[dict[str, Any]]
SHOWN = ("lr", "momentum", "weight_decay")  # the settings that are also an optimizer's arguments


def create_optimizer(cfg: Config, groups: Groups, model: nn.Module) -> torch.optim.Optimizer:
    """A setting that is null is not passed, so the optimizer's own default holds."""
    section = cfg.optimizer
    given = {key: value for key, value in section if key in SHOWN and value is not None}
    spec = section.spec | {"_target_": section.target or _torch_target(section.name)}
    kind = locate_target("optimizer", spec)
    # On a GPU, only a fused step can be skipped without waiting for the device.
    on_gpu = all(gpu.is_gpu(p.device) for group in groups for p in group["params"])
    is_fused = (on_gpu or not section.target) and _can_fuse(kind, groups, model, section.arguments)
    defaults = given | {"fused": True} if is_fused else given
    optimizer = build("optimizer", spec, groups, default_kwargs=defaults, optional_kwargs=given)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optimizer._target_={section.target} does not give a torch optimizer.")

    name, has = type(optimizer).__name__, optimizer.defaults
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise UserError(f"{name} has no rate to schedule. Set optimizer.lr.")
    values = {key: has[key] for key in SHOWN if key in has}
    log.info(f"Optimizer: {name} with {' '.join(as_overrides(values))}")
    # Such as a momentum for Adam. A `_target_` may pass one on under another name.
    unused = [key for key in given if key not in parameters(kind) and has.get(key, 0) != given[key]]
    refuse_unread(cfg, [f"optimizer.{k}" for k in unused], section.target or name, nothing=[None])
    return optimizer


def _torch_target(name: str) -> str:
    names = {
        each.lower(): each
        for each, kind in vars(torch.optim).items()
        if isinstance(kind, type) and "weight_decay" in parameters(kind)
    }
    if name.lower() not in names:
        raise UserError(f"optimizer.name={name} is not one of {', '.join(sorted(names))}.")
    return f"torch.optim.{names[name.lower()]}"


def _can_fuse(kind: Any, groups: Groups, model: nn.Module, arguments: Mapping[str, Any]) -> bool:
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
