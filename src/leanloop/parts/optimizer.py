"""The optimizer that `optimizer` names."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from leanloop.config.plugins import build, locate_target, parameters
from leanloop.config.schema import Config, OptimizerConfig
from leanloop.config.unread import refuse_unread
from leanloop.memory import gpu
from leanloop.system.console import log
from leanloop.system.errors import UserError
from leanloop.system.nested import as_overrides

Groups = list[dict[str, Any]]
SHOWN = ("lr", "momentum", "weight_decay")  # the settings that are also an optimizer's arguments


def create_optimizer(cfg: Config, groups: Groups, model: nn.Module) -> torch.optim.Optimizer:
    """A setting that is null is not passed, so the optimizer's own default holds."""
    given = {key: value for key, value in cfg.optimizer if key in SHOWN and value is not None}
    make = _own_optimizer if cfg.optimizer.target else _named_optimizer
    optimizer = make(cfg.optimizer, groups, given, model)
    name = type(optimizer).__name__
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise UserError(f"{name} has no rate to schedule. Set optimizer.lr.")
    values = {key: optimizer.defaults[key] for key in SHOWN if key in optimizer.defaults}
    log.info(f"Optimizer: {name} with {' '.join(as_overrides(values))}")
    _refuse_unused_settings(cfg, optimizer)
    return optimizer


def _refuse_unused_settings(cfg: Config, optimizer: torch.optim.Optimizer) -> None:
    """Such as a momentum for Adam. A `_target_` may pass one on under another name."""
    section, has = cfg.optimizer, optimizer.defaults
    takes = parameters(locate_target("optimizer", section.spec)) if section.target else has
    unused = [k for k in SHOWN if k not in takes and has.get(k, 0) != getattr(section, k)]
    reader = section.target or type(optimizer).__name__
    refuse_unread(cfg, [f"optimizer.{key}" for key in unused], reader, nothing=[None])


def _named_optimizer(
    cfg: OptimizerConfig, groups: Groups, given: dict[str, Any], model: nn.Module
) -> torch.optim.Optimizer:
    kinds: dict[str, Any] = {
        name.lower(): kind
        for name, kind in vars(torch.optim).items()
        if inspect.isclass(kind) and "weight_decay" in inspect.signature(kind).parameters
    }
    if not (kind := kinds.get(cfg.name.lower())):
        raise UserError(f"optimizer.name={cfg.name} is not one of {', '.join(sorted(kinds))}.")
    wanted = given | {"fused": True} if _can_fuse(kind, groups, model, cfg.arguments) else given
    options = {key: wanted[key] for key in wanted if key in inspect.signature(kind).parameters}
    try:
        optimizer: torch.optim.Optimizer = kind(groups, **options | cfg.options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{cfg.name} cannot be built ({error}). Check optimizer.options.") from None
    return optimizer


def _own_optimizer(
    cfg: OptimizerConfig, groups: Groups, given: dict[str, Any], model: nn.Module
) -> torch.optim.Optimizer:
    # On a GPU, only a fused step can be skipped without waiting for the device.
    on_gpu = all(gpu.is_gpu(p.device) for group in groups for p in group["params"])
    kind = locate_target("optimizer", cfg.spec)
    fused = {"fused": True} if on_gpu and _can_fuse(kind, groups, model, cfg.arguments) else {}
    optimizer = build(
        "optimizer", cfg.spec, groups, default_kwargs=given | fused, optional_kwargs=given
    )
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optimizer._target_={cfg.target} does not give a torch optimizer.")
    return optimizer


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
