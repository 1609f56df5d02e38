"""The trackers that `logger` names."""

from collections.abc import Callable
from functools import partial
from typing import Any

from leanloop.config.plugins import build, locate_target
from leanloop.config.schema import Config
from leanloop.system.errors import UserError


def logger_makers(cfg: Config, **known: Any) -> dict[str, Callable[[], Any]]:
    """Their code is imported now, so that a missing extra is an error before the run starts."""
    specs = {name: spec for name, spec in cfg.logger.items() if spec}
    if "_target_" in specs:  # a file in configs/logger/ that gives its logger no name
        specs = {"own": specs}
    specs = {f"logger.{name}": spec for name, spec in specs.items()}
    for key, spec in specs.items():
        if not isinstance(spec, dict):
            raise UserError(f"{key} needs a _target_. Choose one with logger=NAME.")
        locate_target(key, spec)
    return {key: partial(build, key, spec, default_kwargs=known) for key, spec in specs.items()}
