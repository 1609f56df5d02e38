"""Settings that came from the environment, which are stored as `${oc.env:NAME}` again."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers.oc import env

from leanloop.config.composing import absolute, as_dict, as_override_value
from leanloop.config.schema import PATH_KEYS, Config, settings
from leanloop.system.console import for_shell
from leanloop.system.errors import UserError
from leanloop.system.masking import (
    MASK,
    REFERENCE,
    comparable,
    is_credential,
    is_masked,
    is_secret,
    masked,
    may_be_secret,
    remember,
    scrubbed,
    without_credentials,
)
from leanloop.system.nested import leaves, literal, with_texts

# Resolved with `_traced`, a text has each variable's name between these private characters.
_OPEN, _CLOSE = "\ue000", "\ue001"
_TRACE = re.compile(f"{_OPEN}(.*?){_CLOSE}")
# What these settings hold is handed to other people's code, so it may be a credential.
_PASSED_ON = ("options", "datasets", "transforms", "transform", "logger")


class Reference(NamedTuple):
    value: Any  # what the setting came to
    expression: str  # from which OmegaConf works that out again
    concealed: Any  # the value, with a reference only for what may be a secret


# Those that this process has met and that conceal something, by the `ascii` of their values.
_met: dict[str, Reference] = {}


def find_references(
    job: DictConfig, cfg: Config, defaults: Mapping[str, Any]
) -> dict[str, Reference]:
    """Resolve `job` again with a trace in place of each variable, and see where that arrives.

    `cfg` is what `job` came to. Those of the `defaults` that only look at another setting to
    choose a value hold nothing of it.
    """
    raw, values, checked = as_dict(job, resolve=False), as_dict(job), dict(_items(cfg.as_dict()))
    traced = DictConfig(with_texts(raw, lambda t: re.sub(r"\$\{\s*oc\.env", "${traced_env", t)))
    OmegaConf.copy_cache(job, traced)
    found = {}
    for key, text, value, trace in _traces(raw, values, traced):
        if text == defaults.get(key):
            continue
        for inner, reference in _references(key, text, value, trace):
            if inner in checked:  # where paths have become absolute
                found[inner] = reference._replace(value=checked[inner])
    if root := found.get("data.root"):  # a table's path is completed with it
        for key, path in checked.items():
            if key.startswith("data.labels") and str(path).startswith(root.value + os.sep):
                rest = path.removeprefix(root.value)
                below = Reference(path, root.expression + literal(rest), root.concealed + rest)
                found.setdefault(key, below)
    masked(cfg.as_dict())  # so that the logs know the typed secrets too
    _met.update(
        {ascii(each.value): each for each in found.values() if each.concealed != each.value}
    )
    return found


def recognized_references(cfg: Config) -> dict[str, Reference]:
    """A script may have copied a variable's value out of other settings, as `as_dict` does."""
    values = ((key, ascii(value)) for key, value in _items(cfg.as_dict()))
    choices = _choices(cfg)
    known = {key: _met[text] for key, text in values if text in _met and key not in choices}
    return known | cfg.origin.references


def variables_in(expression: Any) -> dict[str, str]:
    """The variables that it reads, with their values."""
    names = re.findall(r"oc\.env:\s*(\w+)", str(expression))
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def as_stored(cfg: Config) -> dict[str, Any]:
    """For a config file, which OmegaConf reads."""

    def stored(key: str, value: Any) -> Any:
        if (reference := cfg.origin.references.get(key)) is None:
            return with_texts(value, literal)
        if reference.value == value:
            return reference.expression
        return with_texts(value, lambda text: _with_live_references(literal(scrubbed(text))))

    return dict(masked(_mapped(cfg, "", cfg.as_dict(), stored)))


def concealed(cfg: Config, key: str, value: Any) -> Any:
    """A setting or a section for a checkpoint or a tracker, which read no environment.

    So numbers stay, as do the names by which leanloop's own settings choose a model and the like.
    """
    choices = _choices(cfg)

    def conceal(key: str, value: Any) -> Any:
        reference = cfg.origin.references.get(key)
        if not reference or ".".join(key.split(".")[:2]) in choices or key.endswith("_target_"):
            return value
        return reference.concealed if reference.value == value else with_texts(value, scrubbed)

    return masked(_mapped(cfg, key, value, conceal), key)


def essential(cfg: Config, key: str, value: Any) -> Any:
    """`without_credentials`, and without those that only a variable's name gives away."""

    def rotatable(key: str, value: Any) -> Any:
        reference = cfg.origin.references.get(key)
        variables = variables_in(reference and reference.expression)
        secrets = [re.escape(text) for name, text in variables.items() if is_credential(name, text)]
        return with_texts(value, partial(re.sub, "|".join(secrets), MASK)) if secrets else value

    return without_credentials(_mapped(cfg, key, value, rotatable), key)


def refuse_masked(cfg: Config) -> None:
    for key, value in leaves(cfg.as_dict()):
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
    lacking = [name for name, v in saved.items() if is_masked(v, name) or REFERENCE.search(str(v))]
    hidden = concealed(cfg, key, given)
    if wanted := overrides_for(key, {name: saved[name] for name in lacking}, hidden):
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

    def found(stored: str, *others: str) -> str:
        if not REFERENCE.search(stored):
            return stored
        text = REFERENCE.sub(lambda match: os.environ.get(match[1]) or match[0], stored)
        for path in (absolute(os.path.join(folder, text)) for folder in ("", *others)):
            if os.path.exists(path):
                remember(path, stored)
                return path
        return stored

    root = with_texts(data["root"], found)
    return data | {"root": root, "labels": with_texts(data["labels"], lambda t: found(t, root))}


def _choices(cfg: Config) -> set[str]:
    return {key for key, _, _ in settings(cfg) if not key.endswith(_PASSED_ON)} - {*PATH_KEYS}


def _traced(name: str, *default: Any) -> Any:
    if not (value := os.environ.get(name)):
        return env(name, *default)
    if may_be_secret(value):
        remember(value, f"${{oc.env:{name}}}")
    return f"{_OPEN}{name}{_CLOSE}"


OmegaConf.register_new_resolver("traced_env", _traced, replace=True)


def _traces(
    raw: Any, values: Any, traced: Any, prefix: str = ""
) -> Iterator[tuple[str, str, Any, Any]]:
    """Each interpolation that depends on a variable: its key, text, value and traced value."""
    for name, text in _children(raw):
        if isinstance(text, dict | list):
            yield from _traces(text, values[name], traced[name], f"{prefix}{name}.")
        elif isinstance(text, str) and "${" in text:
            try:
                trace = traced[name]
                if OmegaConf.is_config(trace):
                    trace = OmegaConf.to_container(trace, resolve=True)
            except OmegaConfBaseException:  # a resolver such as oc.decode needs the real value
                trace = _OPEN
            if trace != values[name]:
                yield f"{prefix}{name}", text, values[name], trace


def _references(key: str, text: str, value: Any, trace: Any) -> Iterator[tuple[str, Reference]]:
    def variable(match: re.Match[str]) -> str:
        return os.environ[match[1]]

    def reference(match: re.Match[str]) -> str:
        return f"${{oc.env:{match[1]}}}"

    def if_secret(match: re.Match[str]) -> str:
        hides = is_secret(match[1], variable(match)) or may_be_secret(variable(match))
        return reference(match) if hides else variable(match)

    def unless_secret(part: str) -> str:
        if not may_be_secret(part):
            return part
        remember(part)
        return MASK

    if with_texts(trace, lambda each: _TRACE.sub(variable, each)) != value:
        # A resolver has worked on the variable, so only the expression as it was written will do.
        yield key, Reference(value, text, with_texts(value, unless_secret))
        return
    for inner, each in _items(trace, key):
        if isinstance(each, str) and _OPEN in each:
            resolved, hidden = _TRACE.sub(variable, each), _TRACE.sub(if_secret, each)
            if inner in PATH_KEYS and inner != "data.labels":  # it is read from any folder later
                each = each if each.startswith(_OPEN) else absolute(each)
                hidden = hidden if hidden.startswith("${") else absolute(hidden)
            yield inner, Reference(resolved, _TRACE.sub(reference, literal(each)), hidden)


def _with_live_references(text: str) -> str:
    """Undo `literal` for references alone."""
    return re.sub(rf"\\(?={REFERENCE.pattern})", "", text)


def _mapped(cfg: Config, key: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    """A copy in which `change` has replaced each plain value, and each that has a reference."""
    if key in cfg.origin.references or not isinstance(value, dict | list):
        return change(key, value)
    prefix = key and f"{key}."
    items = {n: _mapped(cfg, f"{prefix}{n}", item, change) for n, item in _children(value)}
    return items if isinstance(value, dict) else list(items.values())


def _items(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The value and all that is inside it, by dotted keys."""
    yield key, value
    for name, item in _children(value):
        yield from _items(item, f"{key}.{name}" if key else str(name))


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []
