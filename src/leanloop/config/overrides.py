"""From Hydra overrides, as a person types them, to one validated `Config`."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from leanloop.config.composing import (
    Arguments,
    as_dict,
    quote_path,
    resolving,
    shipped_config,
    shipped_settings,
)
from leanloop.config.defaults import DECIDING
from leanloop.config.explaining import explaining_settings
from leanloop.config.references import as_stored, find_references, refuse_masked
from leanloop.config.schema import PATH_KEYS, Config, Origin, Section, settings
from leanloop.store.upgrade import upgrade, upgrade_config_file
from leanloop.system.addresses import absolute, as_path, is_address
from leanloop.system.console import log
from leanloop.system.errors import UserError
from leanloop.system.nested import as_overrides, leaves, literal, with_texts

# Where nobody has changed Hydra's own default, leanloop chooses a new folder.
_HYDRAS_RUN_DIR = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"
_NEW_RUN_DIR = "outputs/train_${now:%Y-%m-%d_%H-%M-%S}"


def load_config(*overrides: str) -> Config:
    """Hydra's flags that choose a config may be among them."""
    return config_from(Arguments.parse(overrides))


def config_from(arguments: Arguments) -> Config:
    with explaining_settings():
        composed = arguments.composed
        composed.hydra.mode = RunMode.MULTIRUN if arguments.is_job_of_sweep else RunMode.RUN
        run_dir = _settle_run_dir(composed, arguments.keys)
        with resolving(composed):
            is_resumed = OmegaConf.select(composed, "resume")
            job = _on_top_of_run(str(run_dir), composed, arguments) if is_resumed else composed
            values = as_dict(job)
            cfg = from_values(values | {"run_dir": run_dir})
            references = find_references(job, cfg)
    written = dict(leaves(as_dict(composed, resolve=False)))
    uses_demo = (values.get("demo") or {}).get("enabled") and not cfg.resume
    from_demo = tuple(key for key, text in written.items() if uses_demo and "${demo." in str(text))
    from_model = {
        key: value
        for key, value in leaves(values)
        if cfg.model.maker == "timm" and "${model_input:" in str(written.get(key))
    }
    cfg._origin = Origin(composed, from_demo, from_model, references=references)
    untouched = {key for key, text in written.items() if text == shipped_settings().get(key)}
    untouched -= {*arguments.keys}
    cfg.mark_as_unset(key for key, _, _ in settings(cfg) if key in untouched)
    return cfg


def defaults_for(cfg: Config) -> dict[str, Any]:
    """Each setting's default, given the data, model, task and optimizer that `cfg` names."""
    composed, tree = cfg.origin.composed, OmegaConf.create(shipped_config())
    if composed and "demo" in composed:
        tree.demo = composed.demo
    for key in DECIDING:
        # A resumed run has parts that nobody has set again. Only a derived default stays open.
        if cfg.is_set(key) or "${" not in str(shipped_settings().get(key)):
            OmegaConf.update(tree, key, with_texts(cfg.value_of(key), literal), merge=False)
    with resolving(composed) if composed else nullcontext():
        return dict(leaves(as_dict(tree)))


@cache
def default_settings() -> dict[str, Any]:
    """The default choice of each group only repeats config.yaml, so nothing needs composing."""
    values = {key: value for key, value in shipped_config().items() if key != "defaults"}
    with resolving(None):  # or the choices of a job that is under way would count
        return dict(as_dict(OmegaConf.create(values)))


def from_hydra(job: DictConfig) -> Config:
    """From a config that the caller's own application has composed."""
    # A secret that came from outside this node could not be traced.
    alone = DictConfig(as_dict(job, resolve=False))
    OmegaConf.copy_cache(job, alone)
    cfg = from_values(as_dict(alone))
    cfg._origin = Origin(references=find_references(alone, cfg))
    return cfg


def from_values(values: Mapping[str, Any]) -> Config:
    # By now the demo's values are in the settings that refer to them.
    own = {k: _without_paths(v) for k, v in values.items() if k not in ("demo", "hydra")}
    with explaining_settings():
        cfg = Config.model_validate(upgrade(own))
    refuse_masked(cfg.as_dict())
    for key in PATH_KEYS:
        *section, name = key.split(".")
        owner = getattr(cfg, section[0]) if section else cfg
        if (path := getattr(owner, name)) is not None:
            setattr(owner, name, with_texts(path, partial(_checked_path, key, cfg)))
    return cfg


def in_run_dir(cfg: Config, folder: Path) -> Config:
    """Hydra's `output_dir` was a forecast. Only a run that has claimed its folder knows it."""
    changes = {}
    told = cfg.origin.composed.hydra.runtime.output_dir if cfg.origin.composed else str(folder)
    if told != str(folder):
        for name, value in cfg:
            items = {name: value}
            if isinstance(value, Section):
                items = {f"{name}.{key}": item for key, item in value}
            for key, old in items.items():
                if (new := with_texts(old, lambda text: text.replace(told, str(folder)))) != old:
                    changes[key] = new
    return cfg.replace(changes | {"run_dir": str(folder), "resume": None})


def announce_demo_settings(cfg: Config) -> None:
    """Name the settings that took their values from the config's `demo` section."""
    values = dict(leaves(cfg.as_dict()))
    if cfg.origin.from_demo and not cfg.data.root:
        applied = " ".join(as_overrides({key: values[key] for key in cfg.origin.from_demo}))
        log.info(
            f"The demo's settings apply: {applied}. demo.enabled=false gives the defaults that "
            "suit real data."
        )


def sweep_choices(overrides: Sequence[str]) -> list[list[str]]:
    """For each override, the plain overrides that it expands to: `a=1,2` gives `a=1` and `a=2`."""
    choices = [[flag] for flag in overrides if flag.startswith("--")]
    for text in (quote_path(o, sweeping=True) for o in overrides if not o.startswith("--")):
        with explaining_settings():
            parsed = OverridesParser.create().parse_overrides([text])[0]
        # An interval or a glob is for the sweeper to draw from.
        if parsed.is_discrete_sweep() and "glob(" not in text:
            key = parsed.get_key_element()
            choices.append([f"{key}={value}" for value in parsed.sweep_string_iterator()])
        elif not parsed.is_sweep_override():
            choices.append([text])
    return choices


def to_yaml(cfg: Config, resolve: bool = False) -> str:
    """It holds secrets only with `resolve`."""
    values = cfg.as_dict() if resolve else as_stored(cfg)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _settle_run_dir(composed: DictConfig, typed: list[str]) -> str | None:
    """Make `resume`, `run_dir` and `hydra.run.dir` agree. None asks for a new folder."""
    hydra = composed.hydra
    is_unset = as_dict(hydra.run, resolve=False)["dir"] == _HYDRAS_RUN_DIR
    if is_unset:
        hydra.run.dir = _NEW_RUN_DIR
    hydra.runtime.output_dir = "${hydra.run.dir}"  # which run_dir itself may refer to
    with resolving(composed):
        named = {k: OmegaConf.select(composed, k) for k in ("resume", "run_dir", "hydra.run.dir")}
    named = {key: str(path) for key, path in named.items() if path is not None}
    first, chosen = next(iter(named.items()))
    for key in named.keys() & typed:
        if os.path.realpath(absolute(named[key])) != os.path.realpath(absolute(chosen)):
            raise UserError(
                f"A run resumes in its own directory. Leave out {key}, or copy the run."
                if first == "resume"
                else f"{first} and {key} name different folders. Leave one of them out."
            )
    hydra.run.dir = hydra.runtime.output_dir = literal(absolute(chosen))
    return None if is_unset and first == "hydra.run.dir" else chosen


def _on_top_of_run(folder: str, composed: DictConfig, arguments: Arguments) -> DictConfig:
    """The run's own settings, except those that the overrides name or change."""
    run = Path(folder).expanduser()
    try:
        saved = upgrade_config_file(dict(yaml.safe_load((run / "config.yaml").read_text("utf-8"))))
    except (OSError, TypeError, ValueError):
        raise UserError(f"resume={run} has no config.yaml. Name a run's directory.") from None
    # Choosing from one of leanloop's groups names the key that tells its choices apart.
    groups = {group: f"{group}.name" for group in ("model", "task", "optimizer", "schedule")}
    named = {(groups | {"data": "data.source"}).get(key, key) for key in arguments.keys}

    raw = as_dict(composed, resolve=False)
    for group in groups.keys() & arguments.keys:
        if saved.get(group, {}).get("_target_") != raw[group].get("_target_"):
            named.add(group)

    def merged(saved: Any, raw: Any, default: Any, key: str) -> Any:
        if key in named:
            return raw
        if not (isinstance(saved, dict) and isinstance(raw, dict)):
            return saved if raw == default else raw
        default, prefix = default if isinstance(default, dict) else {}, key and f"{key}."
        both = saved.keys() & raw.keys()
        return (
            saved
            | raw
            | {k: merged(saved[k], raw[k], default.get(k), f"{prefix}{k}") for k in both}
        )

    defaults = as_dict(replace(arguments, overrides=[]).composed, resolve=False)
    values = merged(saved, raw, defaults, "")
    return DictConfig(values | dict.fromkeys(("run_dir", "resume"), literal(str(run))))


def _without_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_without_paths, value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _checked_path(key: str, cfg: Config, typed: str) -> str:
    if not typed:
        raise UserError(f"{key} is empty. Give a path, or null.")
    if "::" in typed and "://" in typed and not re.search(r"//\[[\da-f:]*::", typed):
        raise UserError(
            f"{key} takes no chain of addresses. Name the archive or the folder itself."
        )
    path = absolute(typed)
    if key not in ("data.root", "data.labels") and is_address(path):
        raise UserError(f"{key} must be on a disk. Only data.root and data.labels take an address.")
    if key == "data.labels" and not (is_address(path) or os.path.exists(path)) and cfg.data.root:
        path = str(as_path(cfg.data.root) / typed)
    if (
        key == "data.labels"
        and cfg.data.root
        and as_path(path).is_relative_to(as_path(cfg.data.root))
    ):
        return path  # it may be inside an archive, which only the reader sees
    is_input = key in ("data.root", "data.labels", "checkpoint")
    if is_input and not (is_address(path) or os.path.exists(path)):
        is_part = key == "data.root" and re.search(r"[*{]|\.(zip|tar)/", path)
        fix = (
            "Name a whole archive, or the folder that holds them." if is_part else "Check the path."
        )
        raise UserError(f"{key}: {path} does not exist. {fix}")
    return path
