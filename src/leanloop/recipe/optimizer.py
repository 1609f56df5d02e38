"""The optimizer, and the average of the weights."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from leanloop.config import Config, OptimizerConfig, as_overrides
from leanloop.console import log
from leanloop.data.unread import refuse_unread
from leanloop.errors import UserError
from leanloop.memory import gpu
from leanloop.models.heads import head_prefixes
from leanloop.plugins import build, locate_target, parameters
from leanloop.recipe.tasks import Task
from leanloop.run.fusing import can_fuse

Groups = list[dict[str, Any]]
SHOWN = ("lr", "momentum", "weight_decay")  # the settings that are also an optimizer's arguments


def build_optimizer(cfg: OptimizerConfig, model: nn.Module, task: Task) -> torch.optim.Optimizer:
    """A setting that is null is not passed, so the optimizer's own default holds."""
    groups = _parameter_groups(cfg, model, head_prefixes(model))
    if isinstance(task, nn.Module):  # all of a task's parameters are as new as a head
        groups += _parameter_groups(cfg, task, ("",))
    factors = [group.pop("factor") for group in groups]
    given = {key: value for key, value in cfg if key in SHOWN and value is not None}
    optimizer = (_own_optimizer if cfg.target else _named_optimizer)(cfg, groups, given, model)
    for group, factor in zip(optimizer.param_groups, factors, strict=False):
        if group.get("lr") is None:
            raise UserError(
                f"{type(optimizer).__name__} has no rate to schedule. Set optimizer.lr."
            )
        group["lr"] = group["peak_lr"] = group["lr"] * factor
    values = {key: optimizer.defaults[key] for key in SHOWN if key in optimizer.defaults}
    log.info(f"Optimizer: {type(optimizer).__name__} with {' '.join(as_overrides(values))}")
    return optimizer


def refuse_unused_settings(cfg: Config, optimizer: torch.optim.Optimizer) -> None:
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
    wanted = given | {"fused": True} if can_fuse(kind, groups, model, cfg.arguments) else given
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
    fused = {"fused": True} if on_gpu and can_fuse(kind, groups, model, cfg.arguments) else {}
    optimizer = build("optimizer", cfg.spec, groups, offered=given | fused, perhaps=given)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optimizer._target_={cfg.target} does not give a torch optimizer.")
    return optimizer


def _parameter_groups(cfg: OptimizerConfig, module: nn.Module, heads: tuple[str, ...]) -> Groups:
    """Each has the `factor` on its rate. Names that start with `heads` get a higher one."""
    body = [name for name, _ in module.named_parameters() if not name.startswith(heads)]
    factors = {}
    for number, name in enumerate(reversed(body)):
        # Early layers hold the most general features, so each quarter may train slower than the next.
        quarter = 4 * number // len(body)
        factors[name] = cfg.layer_decay**quarter
    has_decay = cfg.options.get("weight_decay", cfg.weight_decay) != 0
    spares_some = has_decay and not cfg.decay_norms_and_biases
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            is_spared = spares_some and parameter.dim() < 2
            key = (factors.get(name, cfg.head_lr_factor), is_spared)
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
    averages, tensors = ([*m.parameters(), *m.buffers()] for m in (average, model))
    for dtype in {tensor.dtype for tensor in tensors}:  # one fused call for each type
        old, new = ([t for t in each if t.dtype == dtype] for each in (averages, tensors))
        if dtype.is_floating_point or dtype.is_complex:
            get_ema_multi_avg_fn(decay)(old, new, step)
        else:  # an entry that has not changed stays as it is, or an index would be rounded down
            for a, b in zip(old, new, strict=True):
                a.copy_(torch.where(a == b, a, (a * decay + b * (1 - decay)).to(dtype)))
