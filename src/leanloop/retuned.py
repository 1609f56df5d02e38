"""Defaults may be retuned, and a run that began before that still resumes with its command."""

from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml

from leanloop.composing import Arguments
from leanloop.config import Config, leaves

# For each experiment, the fixed settings that a release has changed, with their former values.
FORMER: dict[str, dict[str, Any]] = {
    "scratch": {"augment.policy": "trivial", "augment.mixup": 0.2},
}


def former_values(cfg: Config, run: Path) -> dict[str, Any]:
    """Those of timm and of a preset that the run began with, unless the user now sets them."""
    if not any(run.glob("checkpoints/*.pt")):
        return {}
    saved: dict[str, Any] = {"augment.interpolation": "bilinear"}  # before it was a setting
    with suppress(OSError, AttributeError, ValueError, yaml.YAMLError):
        saved |= leaves(yaml.safe_load((run / "config.yaml").read_text("utf-8")))
    unset = [key for key, value in cfg.origin.from_model.items() if attrgetter(key)(cfg) == value]
    if cfg.origin.composed:
        hydra = cfg.origin.composed.hydra
        former = FORMER.get(str(hydra.runtime.choices.get("experiment")), {})
        typed = Arguments(list(hydra.overrides.task)).keys
        unset += [key for key, old in former.items() if saved.get(key) == old and key not in typed]
    return {key: saved[key] for key in unset if key in saved}
