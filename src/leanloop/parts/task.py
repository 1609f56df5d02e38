"""The task that `task` names: a recipe's own, or one that is imported."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from leanloop.config.plugins import build, locate, parameters
from leanloop.config.schema import Config, TaskConfig
from leanloop.config.unread import refuse_unread
from leanloop.run.directions import direction_of
from leanloop.system.errors import UserError


def create_task(
    cfg: Config,
    tasks: Mapping[str, Any],
    classes: list[str],
    normalize: Callable[[Tensor], Tensor],
    device: torch.device,
) -> Any:
    """`tasks` are the classes that `task.name` can choose."""
    make = task_class(cfg, tasks)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.seed + 1)  # not the draws that made the model
        if cfg.task.target:
            task = _target_task(cfg, make, classes, normalize)
        else:
            task = make(cfg, classes, normalize)
    if lacking := [name for name in ("loss", "best_metric") if not hasattr(task, name)]:
        raise UserError(f"{cfg.task.maker} has no {lacking[0]}. See Task in the recipe's tasks.py.")
    names = getattr(make, "metric_names", None) if cfg.task.maker in tasks else None
    if names and cfg.task.metric not in ("auto", *names):
        raise UserError(f"task.metric={cfg.task.metric}: use auto, {', '.join(names)}.")
    if isinstance(task, nn.Module):
        task.to(device)
    return task


def task_class(cfg: Config, tasks: Mapping[str, Any]) -> Any:
    setting = "task._target_" if cfg.task.target else "task.name"
    return tasks.get(cfg.task.maker) or locate(setting, cfg.task.maker, ", ".join(tasks))


def split_loss(result: Tensor | dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """What a task's `loss` returned, as the loss itself and all the values to log."""
    values = result if isinstance(result, dict) else {"loss": result}
    if not isinstance(values.get("loss"), Tensor):
        raise UserError('A task\'s loss() must return a tensor, or a dict with one as "loss".')
    return values["loss"], values


def choose_metric(cfg: TaskConfig, task: Any) -> None:
    """Set the task's `best_metric` and `higher_is_better`, or ask if the direction is unknown."""
    metric = task.best_metric if cfg.metric == "auto" else cfg.metric
    if cfg.higher_is_better != "auto":
        is_higher = cfg.higher_is_better
    elif metric == task.best_metric and _states_direction(task):
        is_higher = task.higher_is_better
    else:
        is_higher = direction_of(metric)
    for name, value in {"best_metric": metric, "higher_is_better": is_higher}.items():
        if getattr(task, name, None) != value:  # it may be a property
            setattr(task, name, value)


def _states_direction(task: Any) -> bool:
    """A direction that is inherited from the class of another metric says nothing of this one."""
    for owner in (task, *type(task).__mro__):
        names = getattr(owner, "__dict__", {})
        if "higher_is_better" in names or "best_metric" in names:
            return "higher_is_better" in names
    return hasattr(task, "higher_is_better")


def _target_task(
    cfg: Config, make: Any, classes: list[str], normalize: Callable[[Tensor], Tensor]
) -> Any:
    defaults = {"cfg": cfg, "classes": classes, "normalize": normalize, "num_classes": len(classes)}
    if cfg.task.label_smoothing is not None:
        defaults["label_smoothing"] = cfg.task.label_smoothing
    task = build("task", cfg.task.spec, default_kwargs=defaults)
    if "cfg" not in (takes := parameters(make)):
        unread = ["task.class_weights", "augment.mixup"]
        unread += [] if "label_smoothing" in takes else ["task.label_smoothing"]
        refuse_unread(cfg, unread, cfg.task.maker)
    return task
