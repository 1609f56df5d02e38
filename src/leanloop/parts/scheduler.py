"""Any torch scheduler, stepped as a plain loop would step it, and resumed exactly."""

import copy
import math
import warnings
from itertools import cycle, pairwise
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from leanloop.config.plugins import blaming, build, locate_target, parameters
from leanloop.config.schema import ScheduleConfig, Target
from leanloop.parts.interval import choose_interval, length_arguments, question_odd_counts
from leanloop.system.console import log
from leanloop.system.errors import UserError


class TorchScheduler:
    """Build it before the optimizer is restored, and restore it after."""

    def __init__(
        self,
        cfg: ScheduleConfig,
        optimizer: Optimizer,
        total_steps: int,
        steps_per_epoch: int,
        is_resumed: bool = False,
    ) -> None:
        self._name, self._optimizer = cfg.target, optimizer
        interval = choose_interval(cfg.spec) if cfg.interval == "auto" else cfg.interval
        if cfg.interval == "auto" and not is_resumed:  # a new length must not reopen the question
            question_odd_counts(cfg.spec, interval, total_steps, steps_per_epoch)
        self._every = steps_per_epoch if interval == "epoch" else 1
        self._length, self._advanced = math.ceil(total_steps / self._every), 0
        self._defaults = {
            "optimizer": optimizer,
            "max_lr": [group["lr"] for group in optimizer.param_groups],
            "steps_per_epoch": steps_per_epoch // self._every,
        }
        self._scheduler = self._build(cfg.spec, self._length)
        self._first_groups = copy.deepcopy(
            [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
        )
        self._is_by_score = isinstance(self._scheduler, ReduceLROnPlateau)
        if not self._is_by_score:
            log.info(f"{type(self._scheduler).__name__} advances at each {interval}.")

    def set_rate(self, step: int) -> None:
        """It advances before the next step, not after the last, which OneCycleLR would refuse."""
        with blaming("schedule", f"{self._name} cannot advance"), warnings.catch_warnings():
            # torch would complain of the order of calls after a skipped step or a resume.
            warnings.filterwarnings("ignore", "Detected call of")
            while not self._is_by_score and self._advanced < step // self._every:
                self._scheduler.step()
                self._advanced += 1

    def validated(self, scores: dict[str, float], task: Any) -> None:
        """`mode: min` follows the loss, and `mode: max` the metric that picks best.pt."""
        if not self._is_by_score:
            return
        is_max = self._scheduler.mode == "max"
        name = task.best_metric if is_max or "loss" not in scores else "loss"
        if name not in scores or (name == task.best_metric and task.higher_is_better != is_max):
            raise UserError(
                f"{self._name} has no validation score to {'raise' if is_max else 'lower'}. Give "
                "the data a val split, or change schedule.mode."
            )
        self._scheduler.step(scores[name])

    def state_dict(self) -> dict[str, Any]:
        state = self._scheduler.state_dict()
        return {"scheduler": state, "advanced": self._advanced, "length": self._length}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._is_by_score or state["length"] == self._length:
            self._scheduler.load_state_dict(state["scheduler"])
            self._advanced = state["advanced"]
        elif not self._advanced:  # the run has a new length, so `set_rate` replays the schedule
            for group, first in zip(self._optimizer.param_groups, self._first_groups, strict=False):
                group.update(first)

    def _build(self, spec: Target, length: int) -> Any:
        takes = parameters(locate_target("schedule", spec))
        lengths = dict.fromkeys(length_arguments(spec), length)
        for key in lengths:
            log.info(f"{spec['_target_']} gets {key}={length}, from the length of the run.")
        defaults = self._defaults | lengths
        if parts := spec.get("schedulers"):
            # Those of a SequentialLR take turns, and those of a ChainedScheduler run together.
            turns = [max(1, b - a) for a, b in pairwise([0, *spec.get("milestones", []), length])]
            defaults["schedulers"] = list(map(self._build, parts, cycle(turns)))
            spec = {key: value for key, value in spec.items() if key != "schedulers"}
        positional = [] if "optimizer" in takes else [self._optimizer]
        return build("schedule", spec, *positional, default_kwargs=defaults)
