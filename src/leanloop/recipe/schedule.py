"""The learning rate at each step."""

import math
from typing import Any

from torch.optim import Optimizer

from leanloop.config import Config
from leanloop.parts import TorchScheduler, refuse_unread


class WarmupAndDecay:
    """A function of the step, so there is no state to save and a run can be extended."""

    def __init__(self, cfg: Config, optimizer: Optimizer, total_steps: int) -> None:
        self._cfg, self._optimizer, self._total = cfg, optimizer, total_steps

    def set_rate(self, step: int) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor(self._cfg, step, self._total)

    def validated(self, scores: dict[str, float], task: Any) -> None:
        """Only a scheduler such as `ReduceLROnPlateau` looks at the scores."""


def build_schedule(
    cfg: Config, optimizer: Optimizer, total_steps: int, steps_per_epoch: int, step: int = 0
) -> WarmupAndDecay | TorchScheduler:
    """A `schedule._target_` is any torch scheduler. Without one, it is the schedule above."""
    if target := cfg.schedule.target:
        refuse_unread(cfg, ["schedule.name", "schedule.warmup", "schedule.final_factor"], target)
        return TorchScheduler(cfg.schedule, optimizer, total_steps, steps_per_epoch, step > 0)
    unread = ["schedule.options"]
    if cfg.schedule.interval == "epoch":  # this schedule moves at every step
        unread.append("schedule.interval")
    refuse_unread(cfg, unread, f"schedule.name={cfg.schedule.name}")
    return WarmupAndDecay(cfg, optimizer, total_steps)


def rate_factor(cfg: Config, step: int, total: int) -> float:
    """The share of the peak rate at `step`, counted from 0."""
    warmup = round(cfg.schedule.warmup * total)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / max(1, total - warmup)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    final = cfg.schedule.final_factor
    return final + (1 - final) * left[cfg.schedule.name]
