"""The learning rate at each step."""

import math
from typing import Any

from torch.optim import Optimizer

from leanloop.config import Config, ScheduleConfig
from leanloop.data.unread import changed_settings, warn_of_no_effect
from leanloop.run.scheduler import TorchScheduler


class WarmupAndDecay:
    """A function of the step, so there is no state to save and a run can be extended."""

    def __init__(self, cfg: ScheduleConfig, optimizer: Optimizer, total_steps: int) -> None:
        self._cfg, self._optimizer, self._total = cfg, optimizer, total_steps

    def set_rate(self, step: int) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor(self._cfg, step, self._total)

    def validated(self, scores: dict[str, float], task: Any) -> None:
        """Only a scheduler such as `ReduceLROnPlateau` looks at the scores."""


def build_schedule(
    cfg: Config, optimizer: Optimizer, total_steps: int, steps_per_epoch: int
) -> WarmupAndDecay | TorchScheduler:
    changed, target = changed_settings(cfg, "schedule"), cfg.schedule.target
    unread = ("name", "warmup", "final_factor") if target else ("interval", "options")
    keys = [key for key in changed if key.removeprefix("schedule.") in unread]
    warn_of_no_effect(keys, target or f"schedule.name={cfg.schedule.name}")
    if target:
        return TorchScheduler(cfg.schedule, optimizer, total_steps, steps_per_epoch)
    return WarmupAndDecay(cfg.schedule, optimizer, total_steps)


def rate_factor(cfg: ScheduleConfig, step: int, total: int) -> float:
    """The share of the peak rate at `step`, counted from 0."""
    warmup = round(cfg.warmup * total)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / max(1, total - warmup)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    return cfg.final_factor + (1 - cfg.final_factor) * left[cfg.name]
