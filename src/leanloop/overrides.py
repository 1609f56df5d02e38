"""From Hydra overrides, as a person types them, to one validated `Config`."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from leanloop.config import PATH_KEYS, Config
from leanloop.console import log
from leanloop.errors import UserError

# A wheel carries configs/ inside the package; a clone keeps it at the top.
_PACKAGE = Path(__file__).resolve().parent
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"
)

OmegaConf.register_new_resolver("if_set", lambda value, yes, no: yes if value else no, replace=True)


def load_config(*overrides: str) -> Config:
    """The settings that `leanloop train OVERRIDES...` would use. Bad ones raise `ValueError`."""
    typed = [quote_path(override) for override in overrides]
    try:
        composed = _compose(typed)
        values = _container(composed)
        if values["resume"]:
            values = _on_top_of_run(Path(values["resume"]).expanduser(), composed, typed)
        values.pop("demo", None)  # by now its values are in the settings that refer to them
        cfg = Config.model_validate(values)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(_explain_hydra(error)) from None
    except ValidationError as error:
        raise UserError(_explain_invalid(error)) from None
    for key in PATH_KEYS:
        *section, name = key.split(".")
        owner = getattr(cfg, section[0]) if section else cfg
        if (path := getattr(owner, name)) is not None:
            setattr(owner, name, _checked_path(key, path, cfg))
    return cfg


def announce_demo_settings(cfg: Config, overrides: Sequence[str]) -> None:
    """Name the settings that took their values from the config's `demo` section."""
    if cfg.data.root or cfg.resume:
        return
    composed = _compose([quote_path(override) for override in overrides])
    keys = [key for key, value in _leaves(_container(composed, False)) if "${demo." in str(value)]
    if keys and OmegaConf.select(composed, "demo.enabled"):
        applied = " ".join(f"{key}={OmegaConf.select(composed, key)}".lower() for key in keys)
        is_demo = cfg.data.source in ("folder", "stream") and cfg.data.function == "demo"
        (log.info if is_demo else log.warning)(
            f"Without data.root, the demo's settings apply: {applied}. Set your own, or use "
            "demo.enabled=false for the defaults that suit real data."
        )


def quote_path(override: str, *, sweeping: bool = False) -> str:
    """Hydra's grammar trips on `~ , = (` and accents, and reads 2024_01 as a number."""
    key, equals, value = override.partition("=")
    if not equals or key.lstrip("+") not in PATH_KEYS or value == "null":
        return override
    exists = os.path.exists(os.path.expanduser(value))
    if not exists and re.fullmatch(r"'.*'|\".*\"", value):
        return override
    if exists:
        value = value.replace("${", r"\${")
    paths = value.split(",") if sweeping and not exists and key != "run_dir" else [value]
    return f"{key}=" + ",".join(map(quoted, paths))


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def sweep_choices(overrides: Sequence[str]) -> list[list[str]]:
    """For each override, the plain overrides that it expands to: `a=1,2` gives `a=1` and `a=2`."""
    choices = []
    for text in (quote_path(override, sweeping=True) for override in overrides):
        try:
            parsed = OverridesParser.create().parse_overrides([text])[0]
        except HydraException as error:
            raise UserError(_explain_hydra(error)) from None
        if parsed.is_discrete_sweep():
            key = parsed.get_key_element()
            choices.append([f"{key}={value}" for value in parsed.sweep_string_iterator()])
        elif not parsed.is_sweep_override():  # an interval is for a sweeper plugin to draw from
            choices.append([text])
    return choices


def to_yaml(cfg: Config) -> str:
    return yaml.safe_dump(cfg.model_dump(), sort_keys=False, allow_unicode=True)


def _compose(overrides: Sequence[str]) -> DictConfig:
    # The caller may be a Hydra application itself, and Hydra has one global state.
    state = GlobalHydra.instance()
    outer = state.hydra
    state.clear()
    try:
        with initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
            return compose("config", list(overrides))
    finally:
        GlobalHydra.instance().hydra = outer


def _container(config: DictConfig, resolve: bool = True) -> Any:
    return OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)


def _leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and not prefix:
            yield from _leaves(value, f"{name}.")
        else:
            yield prefix + name, value


def _on_top_of_run(run: Path, composed: DictConfig, overrides: Sequence[str]) -> Any:
    """The run's own settings, except those that the overrides name or change."""
    try:
        saved = dict(_leaves(yaml.safe_load((run / "config.yaml").read_text("utf-8"))))
    except (OSError, AttributeError):
        raise UserError(f"resume={run} has no config.yaml. Name a run's directory.") from None
    groups = {"model": "model.name", "data": "data.source"}
    keys = (override.partition("=")[0].lstrip("+~") for override in overrides)
    named = {groups.get(key, key) for key in keys}
    defaults = dict(_leaves(_container(_compose([]), resolve=False)))
    values = _container(composed)
    for key, value in _leaves(_container(composed, resolve=False)):
        if key in saved and key not in named and value == defaults.get(key):
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = saved[key]
    if "run_dir" in named and Path(values["run_dir"]).expanduser().resolve() != run.resolve():
        raise UserError("A run resumes in its own directory. Leave out run_dir, or copy the run.")
    return values | {"run_dir": str(run)}


def _checked_path(key: str, typed: str, cfg: Config) -> str:
    if not typed:
        raise UserError(f"{key} is empty. Give a path, or null.")
    path = Path(os.path.abspath(os.path.expanduser(typed)))
    if key == "data.labels" and not path.exists() and cfg.data.root:
        path = Path(cfg.data.root, typed)
    if key in ("data.root", "data.labels", "checkpoint") and not path.exists():
        raise UserError(f"{key}: {path} does not exist. Check the path.")
    return str(path)


def _unknown(key: str) -> str:
    if ".options." in key:
        return f"{key} is not in the config yet. Add it with a plus: +{key}=VALUE"
    known = [name for name, _ in _leaves(_container(_compose([]), resolve=False))]
    close = difflib.get_close_matches(key, known, 1) or [k for k in known if k.endswith(f".{key}")]
    hint = f"Did you mean {close[0]}?" if close else "--help lists the settings."
    return f"There is no setting {key}. {hint}"


def _explain_invalid(error: ValidationError) -> str:
    def key_of(problem: Any) -> str:
        depth = 1 if problem["loc"][0] in ("seed", *PATH_KEYS) else 2
        return ".".join(map(str, problem["loc"][:depth]))

    first = error.errors()[0]
    key = key_of(first)
    if first["type"] == "extra_forbidden":
        return _unknown(key)
    if first["type"] == "missing":
        return f"{key} is missing. Give it a value."
    reasons = [problem["msg"] for problem in error.errors() if key_of(problem) == key]
    wanted = ", or ".join(re.sub(r"^(Input should be|Value error,) ", "", r) for r in reasons)
    lead = "use " if reasons[0].startswith("Input should be") else ""
    return f"{key}={first['input']} is not allowed: {lead}{wanted}."


def _explain_hydra(error: Exception) -> str:
    text = str(error).strip() or str(error.__cause__)
    if match := re.match(r"Could not override '([^']+)'", text):
        return _unknown(match[1])
    if isinstance(error, MissingConfigException) and error.options:
        return f"There is no {error.missing_cfg_file}. Use one of {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        how = "with quotes around odd values"
        if os.path.exists(error.override):
            how = "as in data.root=PATH or checkpoint=PATH"
        return f"Cannot read {error.override!r}. Write KEY=VALUE, {how}."
    if match := re.match(r"Ambiguous value for argument '(.*)'", text):
        return f"{match[1]} lists several values. Add --multirun, or use leanloop compare."
    return text.splitlines()[0]
