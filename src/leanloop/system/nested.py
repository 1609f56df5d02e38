"""Walking nested dicts and lists of plain values, as settings are."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested dicts as dotted keys with their values."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def walk(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The value and all that is inside it, by dotted keys."""
    yield key, value
    for name, item in children(value):
        yield from walk(item, f"{key}.{name}" if key else str(name))


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested dicts and lists, with `change` applied to every string in them."""
    if isinstance(value, dict):
        return type(value)({key: with_texts(item, change) for key, item in value.items()})
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def literal(text: str) -> str:
    """Text in which OmegaConf finds nothing to interpolate."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def as_overrides(changes: Mapping[str, Any]) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in changes.items()]
