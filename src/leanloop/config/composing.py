"""Hydra itself: its flags, its search path, and the config that it composes."""

import argparse
import copy
import io
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

import yaml
from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from leanloop.config.defaults import register_resolvers
from leanloop.config.project import config_loader
from leanloop.config.schema import PATH_KEYS
from leanloop.system.addresses import absolute
from leanloop.system.errors import UserError
from leanloop.system.nested import leaves, literal
from leanloop.system.patching import patched

# A wheel carries configs/ inside the package; a clone keeps it at the top.
_PACKAGE = Path(__file__).resolve().parents[1]
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"
)
_ONE_FOLDER = ("run_dir", "hydra.run.dir", "hydra.sweep.dir")  # a comma in these starts no sweep
TEXT_KEYS = ("data.label_separator", "data.label_pattern")  # these are taken as they are typed
_LOCK = threading.RLock()  # for what Hydra and OmegaConf have once in the whole process
_NO_LOGGER = re.compile(r"^(logger=)(null|false)$", re.IGNORECASE)
_parsed: dict[str, Any] = {}  # config files, by their text

register_resolvers()


@dataclass(frozen=True)
class Arguments:
    """What a command line says about its config."""

    overrides: list[str]
    config_name: str | None = None
    config_path: str | None = None
    config_dir: str | None = None

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        options, unknown = hydra_parser().parse_known_intermixed_args(words)
        if unknown:
            raise UserError(f"Hydra has no flag {unknown[0]}. Write settings as KEY=VALUE.")
        return cls.of(options)

    @classmethod
    def of(cls, options: argparse.Namespace) -> Self:
        path, folder = options.config_path, options.config_dir
        overrides = [_NO_LOGGER.sub(r"\1none", override) for override in options.overrides]
        if path and "://" not in path:  # a shell completes from here; Hydra looks beside the script
            beside = os.path.join(os.path.dirname(sys.argv[0]), path)
            path = _folder("--config-path", next(filter(os.path.isdir, (path, beside)), path))
        return cls(overrides, options.config_name, path, folder and _folder("--config-dir", folder))

    @property
    def name(self) -> str:
        return self.config_name or "config"

    @property
    def flags(self) -> list[str]:
        """One word each, so that they can stand in a list of overrides."""
        values = {"name": self.config_name, "path": self.config_path, "dir": self.config_dir}
        return [f"--config-{flag}={value}" for flag, value in values.items() if value]

    @property
    def words(self) -> list[str]:
        return [*self.flags, *self.overrides]

    @property
    def keys(self) -> list[str]:
        return [override.partition("=")[0].lstrip("+~") for override in self.overrides]

    @property
    def is_job_of_sweep(self) -> bool:
        return "hydra.job.num" in self.keys

    def asks_for_sweep(self) -> bool:
        """Whether `hydra.mode` does, on the command line or in a config file."""
        try:
            mode = self.composed.hydra.mode
        except Exception:  # such as for a list of values, which only a sweep can take
            mode = self.hydra().get_mode(self.name, self.quoted(sweeping=True))
        return bool(mode == RunMode.MULTIRUN) and not self.is_job_of_sweep

    def quoted(self, *, sweeping: bool = False) -> list[str]:
        return [quote_path(override, sweeping=sweeping) for override in self.overrides]

    def hydra(self) -> Hydra:
        """An instance of our own, since the caller may be a Hydra application too."""
        version.setbase("1.3")
        if self.config_name or self.config_path:
            # For `defaults: [leanloop]` in a primary config, which may be named config.yaml too.
            ConfigStore.instance().store("leanloop", shipped_config())
        search_path = create_config_search_path(self.config_path or str(CONFIG_DIR))
        further = {"command-line": self.config_dir, "leanloop": self.config_path and CONFIG_DIR}
        for provider, folder in further.items():
            if folder:
                search_path.prepend(provider, f"file://{folder}", SearchPathQuery("schema"))
        return Hydra("train", config_loader(search_path, self.config_path))

    @cached_property
    def composed(self) -> DictConfig:
        with _LOCK, patched(OmegaConf, "load", partial(_load_once, OmegaConf.load)):
            return self.hydra().compose_config(self.name, self.quoted(), RunMode.RUN)


def _load_once(load: Callable[[Any], Any], file: Any) -> Any:
    """Parsing the files is half the cost of composing, which a resume and a script do repeatedly."""
    if not isinstance(file, io.TextIOWrapper):
        return load(file)
    text = file.read()
    if text not in _parsed:
        file.seek(0)
        _parsed[text] = load(file)
    return copy.deepcopy(_parsed[text])


@cache
def shipped_config() -> dict[str, Any]:
    """leanloop's own config.yaml, unresolved."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return dict(yaml.load((CONFIG_DIR / "config.yaml").read_text("utf-8"), loader))


@cache
def shipped_settings() -> dict[str, Any]:
    """The same by dotted keys, without what is for Hydra."""
    return {k: v for k, v in leaves(shipped_config()) if not k.startswith(("defaults", "hydra."))}


def hydra_parser() -> argparse.ArgumentParser:
    with lenient_argparse():
        return get_args_parser()


@contextmanager
def lenient_argparse() -> Iterator[None]:
    """On Python 3.14, argparse's check of help texts fails on Hydra's."""
    with patched(argparse.ArgumentParser, "_check_help", lambda *_: None):
        yield


@contextmanager
def resolving(composed: DictConfig | None) -> Iterator[None]:
    """In this block, `${hydra:...}` refers to this config's `hydra` node as it is now, or to none."""
    with _LOCK, patched(HydraConfig.instance(), "cfg", None):
        if composed is not None:
            HydraConfig.instance().set_config(composed)
            OmegaConf.set_readonly(composed.hydra, False)
        yield


def as_dict(config: DictConfig, resolve: bool = True) -> Any:
    """Without Hydra's own node."""
    values: Any = OmegaConf.to_container(config)
    values.pop("hydra", None)
    for key in values if resolve else ():
        values[key] = value = config[key]
        if OmegaConf.is_config(value):
            values[key] = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    return values


def quote_path(override: str, *, sweeping: bool = False) -> str:
    """Hydra's grammar trips on `~ , = (` and accents, and reads 2024_01 as a number."""
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    if name in TEXT_KEYS and not re.fullmatch(r"null|'.+'|\".+\"|\$\{.*\}|", value):
        return f"{key}={quoted(literal(value))}"
    if not equals or name not in (*PATH_KEYS, *_ONE_FOLDER) or value == "null":
        return override
    exists = os.path.exists(os.path.expanduser(value))
    is_no_path = name == "data.labels" and re.fullmatch(r"(?i)false|\[.*\]|\{.*\}", value)
    if not exists and (is_no_path or re.fullmatch(r"'.*'|\".*\"", value)):
        return override
    if exists:
        value = literal(value)
    is_list = sweeping and not exists and name not in _ONE_FOLDER and "${" not in value
    return f"{key}=" + ",".join(map(quoted, value.split(",") if is_list else [value]))


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def as_override_value(value: Any) -> str:
    """As one would type it after the equals sign."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{as_override_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_override_value, value)) + "]"
    if isinstance(value, str):
        is_word = re.fullmatch(r"(?!(?i:null|true|false|inf|nan)$)[a-zA-Z_/][\w./-]*", value, re.A)
        return value if is_word else quoted(literal(value))
    return "null" if value is None else str(value).lower()


def _folder(flag: str, path: str) -> str:
    if not os.path.isdir(path := absolute(path)):
        raise UserError(f"{flag}: {path} is not a folder. Check the path.")
    return path
