"""`schedule.interval=auto`: whether a scheduler is meant to advance by steps or by epochs."""

import math
from typing import Any

from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from leanloop.config.plugins import locate_target, parameters
from leanloop.config.schema import Target
from leanloop.system.errors import UserError

LENGTH = ("total_steps", "T_max", "total_iters", "num_training_steps")  # as constructors name it
_COUNTS = ("step_size", "milestones", "T_max", "T_0", "total_iters")  # epochs, in torch's docs


def length_arguments(spec: Target) -> list[str]:
    """Those that get the run's length. With `epochs`, OneCycleLR works that out by itself."""
    takes = parameters(locate_target("schedule", spec))
    return [key for key in LENGTH if key in takes and not {key, "epochs"} & spec.keys()]


def choose_interval(spec: Target) -> str:
    units = {_unit(part) for part in _with_parts(spec)} - {None}
    if len(units) > 1:
        raise _question("Some of these schedulers usually count steps, and others epochs.")
    return "epoch" if "epoch" in units else "step"


def question_odd_counts(spec: Target, interval: str, steps: int, steps_per_epoch: int) -> None:
    """Ask if an argument suits this run only in the other unit."""
    epochs = math.ceil(steps / steps_per_epoch)
    for part in _with_parts(spec):
        for key, value in part.items():
            if _suits_only_other_unit(key, value, interval, epochs, steps):
                raise _question(
                    f"{part['_target_']} usually advances at each {interval}, but {key}={value} "
                    f"does not suit that in a run of {epochs:,} epochs and {steps:,} steps."
                )


def _unit(spec: Target) -> str | None:
    """None if it has no count of its own, so that either unit gives the same curve."""
    kind = locate_target("schedule", spec)
    takes, is_given_length = parameters(kind), bool(length_arguments(spec))
    if kind in (OneCycleLR, CyclicLR):
        return "step"
    if isinstance(kind, type) and issubclass(kind, ReduceLROnPlateau):
        return None
    if getattr(kind, "__module__", "").startswith("torch.optim") and "lr_lambda" not in takes:
        is_chain = "schedulers" in spec and "milestones" not in spec
        return None if is_given_length or is_chain else "epoch"
    in_epochs = {name for name in takes if "epoch" in name} - {"last_epoch"}
    if is_given_length and (not in_epochs or "steps_per_epoch" in takes):
        return "step"
    raise _question(f"{spec['_target_']} may count steps or epochs.")


def _suits_only_other_unit(key: str, value: Any, interval: str, epochs: int, steps: int) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, int | float):
        return False
    if interval == "step":
        return key == "total_steps" and first <= epochs < steps
    if key == "gamma":
        return 0 < first < 1 and first**epochs > 0.99 and first**steps < 0.9
    return key in _COUNTS and epochs < first <= steps


def _with_parts(spec: Target) -> list[Target]:
    return [spec, *(each for part in spec.get("schedulers") or () for each in _with_parts(part))]


def _question(text: str) -> UserError:
    return UserError(
        f"{text}\n"
        "  If your loop calls scheduler.step() after each batch, add: schedule.interval=step\n"
        "  If it does so after each epoch, add: schedule.interval=epoch"
    )
