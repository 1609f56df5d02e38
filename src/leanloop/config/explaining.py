"""Hydra's and pydantic's errors as one line that names the setting and the fix."""

import difflib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from leanloop.config.composing import as_dict, shipped_settings
from leanloop.config.schema import PATH_KEYS, Config, settings
from leanloop.system.errors import UserError, wants_traceback

_OPEN_ENDED = re.compile(r"\.options\.|^logger\.|^data\.datasets\.|^predict\.transform\.")
_OWN_PRIMARY = (
    "A primary config of your own gets leanloop's settings if it starts with "
    "`defaults: [leanloop, _self_]`."
)


@contextmanager
def explaining_settings() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValidationError) as error:
        if wants_traceback():
            raise
        explain = _invalid if isinstance(error, ValidationError) else _not_composed
        raise UserError(explain(error)) from None
    except ValueError as error:
        if not str(error).startswith("Config group override must be"):
            raise
        raise UserError(
            f"{error}. Name a choice that --help lists, or remove the group with ~."
        ) from None


def refuse_lookalikes(cfg: Config) -> None:
    """Anyone may add a key, but `+trianer.epochs=3` is hardly meant as one of their own."""
    if "unread_settings" in cfg.data.as_is:
        return
    raw = as_dict(cfg.origin.composed, resolve=False) if cfg.origin.composed else {}
    for own in raw.keys() & (cfg.model_extra or {}).keys() - {"name"}:
        close = difflib.get_close_matches(own, Config.model_fields, 1, 0.85)
        close += [key for key, _, _ in settings(cfg) if key.endswith(f".{own}")]
        if close and f"${{{own}" not in str(raw):  # unless a setting refers to it
            raise UserError(
                f"leanloop does not read your key {own}. Did you mean {close[0]}? If the key is "
                "for your own code, add unread_settings to data.as_is, as in "
                "'data.as_is=[unread_settings]'."
            )


def _unknown(key: str, how_to_add: str = "") -> str:
    if _OPEN_ENDED.search(key):
        return f"{key} is not in the config yet. Add it with a plus: +{key}=VALUE"
    known = list(shipped_settings())
    if key in known:
        return f"The config has no {key}. {_OWN_PRIMARY}"
    close = difflib.get_close_matches(key, known, 1) or [k for k in known if k.endswith(f".{key}")]
    hint = f"Did you mean {close[0]}?" if close else "--help lists the settings."
    return f"There is no setting {key}. {hint}{how_to_add}"


def _invalid(error: Any) -> str:
    def key_of(problem: Any) -> str:
        depth = 1 if problem["loc"][0] in ("seed", *PATH_KEYS) else 2
        return ".".join(map(str, problem["loc"][:depth]))

    first = error.errors()[0]
    key = key_of(first)
    if first["type"] in ("extra_forbidden", "typo"):
        return _unknown(f"{key}.{first['msg']}" if first["type"] == "typo" else key)
    if first["type"] == "missing":
        return f"{key} is missing. Give it a value. {_OWN_PRIMARY}"
    reasons = [problem["msg"] for problem in error.errors() if key_of(problem) == key]
    wanted = ", or ".join(re.sub(r"^(Input should be|Value error,) ", "", r) for r in reasons)
    lead = "use " if reasons[0].startswith("Input should be") else ""
    return f"{key}={first['input']} is not allowed: {lead}{wanted}."


def _not_composed(error: Any) -> str:
    text = str(error).strip() or str(error.__cause__)
    if match := re.match(r"Could not override '([^']+)'", text):
        key = match[1]
        if key.startswith("hydra"):
            return f"Hydra has no setting {key}. --cfg hydra lists them, and a plus adds one."
        section = key.partition(".")[0]
        if section in ("model", "task", "optimizer", "schedule"):
            return _unknown(key, f" A new argument of a _target_ takes a plus: +{key}=VALUE")
        is_ours = section in Config.model_fields
        return _unknown(key, "" if is_ours else f" A key of your own takes a plus: +{key}=VALUE")
    if isinstance(error, MissingConfigException) and error.options:
        is_plugin = str(error.missing_cfg_file).startswith(("hydra/launcher", "hydra/sweeper"))
        install = ", or install its plugin (the extras are joblib, optuna and submitit)" * is_plugin
        return (
            f"There is no {error.missing_cfg_file}. Use one of {', '.join(error.options)}{install}."
        )
    if isinstance(error, OverrideParseException):
        how = "with quotes around odd values"
        if os.path.exists(error.override):
            how = "as in data.root=PATH or checkpoint=PATH"
        return f"Cannot read {error.override!r}. Write KEY=VALUE, {how}."
    if match := re.match(r"Ambiguous value for argument '(.*)'", text):
        return (
            f"{match[1]} lists several values. Add --multirun, or use leanloop compare. A list "
            "goes in [brackets]."
        )
    if text.startswith("Error merging override") and error.__cause__:
        return f"{text}: {str(error.__cause__).splitlines()[0]}"
    key = getattr(error, "full_key", None)
    return (f"{key}: " if key else "") + text.splitlines()[0]
