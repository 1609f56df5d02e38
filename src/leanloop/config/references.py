"""Settings that came from the environment, which are written as `${oc.env:NAME}` again.

The settings have three forms besides their true one, and none has a typed password in it:

    as_stored   for a config file: every variable is a reference, which a resumed run reads again
    concealed   for a checkpoint or a tracker: only a variable that may be a secret is a reference
    essential   for comparing two starts of a run: only credentials are left out. Never written
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers.oc import env

from leanloop.config.composing import as_dict, as_override_value, shipped_settings
from leanloop.config.schema import PATH_KEYS, Config, settings
from leanloop.system.addresses import absolute, is_address
from leanloop.system.console import for_shell
from leanloop.system.errors import UserError
from leanloop.system.masking import (
    MASK,
    REFERENCE,
    comparable,
    is_credential,
    is_masked,
    is_secret,
    mask,
    masked,
    may_be_secret,
    remember,
    scrubbed,
)
from leanloop.system.nested import children, leaves, literal, walk, with_texts

# What these settings hold is handed to other people's code, so it may be a credential.
_PASSED_ON = ("options", "datasets", "transforms", "transform", "logger")


class Reference(NamedTuple):
    value: Any  # what the setting came to
    expression: str  # from which OmegaConf works that out again
    concealed: Any


# Those that this process has met and that conceal something, by the `ascii` of their values.
_met: dict[str, Reference] = {}


def find_references(job: DictConfig, cfg: Config) -> dict[str, Reference]:
    """`cfg` is what `job` came to. From now on, the logs hide its secrets."""
    masked(cfg.as_dict())
    checked = dict(walk(cfg.as_dict()))  # where paths have become absolute
    found = {key: each._replace(value=checked[key]) for key, each in _traced(job) if key in checked}
    if root := found.get("data.root"):  # a table's path is completed with it
        for key, path in checked.items():
            if key.startswith("data.labels") and str(path).startswith(root.value + os.sep):
                rest = path.removeprefix(root.value)
                below = Reference(path, root.expression + literal(rest), root.concealed + rest)
                found.setdefault(key, below)
    _met.update((ascii(one.value), one) for one in found.values() if one.concealed != one.value)
    return found


def recognized_references(cfg: Config) -> dict[str, Reference]:
    """A script may have copied a variable's value out of other settings, as `as_dict` does."""
    values = ((key, ascii(value)) for key, value in walk(cfg.as_dict()))
    known = {key: _met[text] for key, text in values if text in _met and not _is_choice(cfg, key)}
    return known | cfg.origin.references


def as_stored(cfg: Config) -> dict[str, Any]:
    def stored(key: str, value: Any) -> Any:
        if (reference := cfg.origin.references.get(key)) is None:
            return with_texts(value, literal)
        if reference.value == value:
            return reference.expression
        return with_texts(value, lambda text: _with_live_references(literal(scrubbed(text))))

    return dict(masked(_mapped(cfg, "", cfg.as_dict(), stored)))


def concealed(cfg: Config, key: str, value: Any) -> Any:
    def conceal(key: str, value: Any) -> Any:
        if (reference := cfg.origin.references.get(key)) is None or _is_choice(cfg, key):
            return value
        return reference.concealed if reference.value == value else with_texts(value, scrubbed)

    return masked(_mapped(cfg, key, value, conceal), key)


def essential(cfg: Config, key: str, value: Any) -> Any:
    def rotatable(key: str, value: Any) -> Any:
        reference = cfg.origin.references.get(key)
        variables = variables_in(reference and reference.expression)
        secrets = [re.escape(text) for name, text in variables.items() if is_credential(name, text)]
        return with_texts(value, partial(re.sub, "|".join(secrets), MASK)) if secrets else value

    return masked(_mapped(cfg, key, value, rotatable), key, is_credential)


def variables_in(expression: Any) -> dict[str, str]:
    """The variables that it reads, with their values."""
    names = re.findall(r"oc\.env:\s*(\w+)", str(expression))
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def refuse_masked(values: Mapping[str, Any]) -> None:
    for key, value in leaves(values):
        if is_masked(value, key):
            raise UserError(
                f"{key} holds a secret, which the run did not store. Give it again with "
                f"++{key}=VALUE. A run reads a value such as '${{oc.env:NAME}}' again by itself."
            )


def given_again(cfg: Config, key: str, saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's options, with the secrets that it lacks from the caller's settings.

    A checkpoint may not choose a variable, since it could also choose where that is sent.
    """
    given = cfg.value_of(key)
    lacking = {k: v for k, v in saved.items() if is_masked(v, k) or REFERENCE.search(str(v))}
    if wanted := overrides_for(key, lacking, concealed(cfg, key, given)):
        raise UserError(f"A checkpoint holds no secrets. Add {for_shell(*wanted)}")
    return saved | {name: given[name] for name in lacking}


def overrides_for(key: str, saved: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """What to type so that the `given` options agree with the `saved`. Both are concealed."""
    before, now = comparable(saved), comparable(given)
    return [
        f"++{key}.{name}={_with_live_references(as_override_value(value))}"
        for name, value in saved.items()
        if now.get(name) != before[name]
    ]


def with_paths_from_environment(data: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's `data`. A variable is read only to find a path that exists here."""

    def found(stored: str, folder: str = "") -> str:
        if REFERENCE.search(stored):
            paths = (absolute(os.path.join(each, _filled(stored))) for each in ("", folder))
            if path := next(
                (each for each in paths if is_address(each) or os.path.exists(each)), None
            ):
                remember(path, stored)
                return path
        return stored

    root = with_texts(data["root"], found)
    return data | {"root": root, "labels": with_texts(data["labels"], partial(found, folder=root))}


def _traced(job: DictConfig) -> Iterator[tuple[str, Reference]]:
    """Resolve `job` again with each variable left as its reference, and see where that arrives."""
    raw = as_dict(job, resolve=False)
    if "oc.env" not in str(raw):
        return
    traced = DictConfig(with_texts(raw, partial(re.sub, r"\$\{\s*oc\.env", "${env_reference")))
    OmegaConf.copy_cache(job, traced)  # so that each ${now:...} is the same time
    values = dict(walk(as_dict(job)))
    for key, text in walk(raw):
        # A default only looks at other settings to choose a value, and holds nothing of them.
        if not isinstance(text, str) or "${" not in text or text == shipped_settings().get(key):
            continue
        trace, value = _resolved(traced, key), values[key]
        if trace == value:
            continue
        if with_texts(trace, _filled) == value:
            texts = ((inner, each) for inner, each in walk(trace, key) if isinstance(each, str))
            yield from ((k, _reference(k, each)) for k, each in texts if REFERENCE.search(each))
        else:  # a resolver has worked on the variable, so only what was written will do
            hidden = with_texts(value, lambda each: mask(each) if may_be_secret(each) else each)
            yield key, Reference(value, text, hidden)


def _env_reference(name: str, *default: Any) -> Any:
    if not (value := os.environ.get(name)):
        return env(name, *default)
    if may_be_secret(value):
        remember(value, f"${{oc.env:{name}}}")
    return f"${{oc.env:{name}}}"


OmegaConf.register_new_resolver("env_reference", _env_reference, replace=True)


def _resolved(traced: DictConfig, key: str) -> Any:
    try:
        trace = OmegaConf.select(traced, key)
        return OmegaConf.to_container(trace, resolve=True) if OmegaConf.is_config(trace) else trace
    except OmegaConfBaseException:  # a resolver such as oc.decode needs the real value
        return MASK


def _reference(key: str, trace: str) -> Reference:
    def unless_secret(match: re.Match[str]) -> str:
        value = _filled(match[0])
        return match[0] if is_secret(match[1], value) or may_be_secret(value) else value

    texts = [trace, REFERENCE.sub(unless_secret, trace)]
    if key in PATH_KEYS and key != "data.labels":  # it is read from any folder later
        texts = [text if text.startswith("${") else absolute(text) for text in texts]
    return Reference(_filled(trace), _with_live_references(literal(texts[0])), texts[1])


def _filled(text: str) -> str:
    return REFERENCE.sub(lambda match: os.environ.get(match[1]) or match[0], text)


def _is_choice(cfg: Config, key: str) -> bool:
    """A name by which a model or the like is chosen is no secret, and a checkpoint needs it."""
    own = {name for name, _, _ in settings(cfg) if not name.endswith(_PASSED_ON)} - {*PATH_KEYS}
    return ".".join(key.split(".")[:2]) in own or key.endswith("_target_")


def _with_live_references(text: str) -> str:
    """Undo `literal` for references alone."""
    return re.sub(rf"\\(?={REFERENCE.pattern})", "", text)


def _mapped(cfg: Config, key: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    """A copy in which `change` has replaced each plain value, and each that has a reference."""
    if key in cfg.origin.references or not isinstance(value, dict | list):
        return change(key, value)
    prefix = key and f"{key}."
    items = {name: _mapped(cfg, f"{prefix}{name}", item, change) for name, item in children(value)}
    return items if isinstance(value, dict) else list(items.values())
