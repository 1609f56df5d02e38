"""The lists, arrays and tables in which a Dataset keeps an item for each of its samples."""

import hashlib
import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from leanloop.data.packed import PackedList

_LISTS = (list, tuple, range, PackedList)
# A digest reads about this many numbers of a column, in blocks, so that few pages are touched.
_NUMBERS, _BLOCK = 2**22, 2**16
_ITEM_COST = 64  # of a Python object, in numbers
_RECORD = 16  # a list of at most this length holds a sample's fields, which all count
_MOST_IDS = 2**21


def columns(dataset: Any) -> dict[str, Any]:
    """By their attributes' names. One may be a group, such as a TensorDataset's `tensors`."""
    length, found = len(dataset), {}
    for name, value in getattr(dataset, "__dict__", {}).items():
        is_named = isinstance(value, dict) and all(isinstance(key, str) for key in value)
        group = value.values() if is_named else value if isinstance(value, tuple) else ()
        if _length(value) == length or (group and all(_length(x) == length for x in group)):
            found[name] = value
    return found


def identifiers(dataset: Any) -> dict[str, tuple[np.ndarray, bool]]:
    """The columns of distinct whole numbers or hashed texts, and whether each names files."""
    candidates, found = columns(dataset) if len(dataset) <= _MOST_IDS else {}, {}
    for name, table in [*candidates.items()]:
        if hasattr(type(table), "iterrows"):  # pandas
            candidates |= {f"{name}.{heading}": column for heading, column in table.items()}
    for name, column in candidates.items():
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # it holds no ids
            items = column.numpy() if isinstance(column, torch.Tensor) else column
            ids = np.fromiter(map(_as_number, map(_identifier, items)), np.int64, len(dataset))
            if len(np.unique(ids)) == len(ids):
                first = _identifier(next(iter(items)))
                found[name] = ids, isinstance(first, str) and os.path.isfile(first)
    return found


def cache_names(dataset: Any, load: Callable[[], object]) -> set[str]:
    """The columns that `load` writes to. Each is blanked in turn, since a cache may be full."""
    found, names, before = columns(dataset), set[str](), dict(vars(dataset))
    for blank in found:
        stand_ins = {name: _StandIn(column, name == blank) for name, column in found.items()}
        vars(dataset).update(stand_ins)  # not in a copy, whose `__del__` might close a shared file
        try:
            with suppress(Exception):  # as is to be expected without a column that is no cache
                load()
        finally:
            vars(dataset).clear()
            vars(dataset).update(before)
        names.update(name for name, each in stand_ins.items() if each.written)
    return names


def column_digest(column: Any) -> str:
    """Floats go into one randomly weighted sum, whose rounding hides a processor's last bits."""
    exact, rough, rng = hashlib.sha256(), 0.0, np.random.default_rng(0)
    for piece in _pieces(column, _NUMBERS):
        if isinstance(piece, float):
            rough += piece * (rng.random() - 0.5) if math.isfinite(piece) else 0
        elif isinstance(piece, np.ndarray) and piece.dtype.kind == "f":
            rough += (piece * (rng.random(len(piece)) - 0.5)).sum(where=np.isfinite(piece))
        else:
            exact.update(piece.data if isinstance(piece, np.ndarray) else ascii(piece).encode())
    return f"{exact.hexdigest()} {rough:.5g}"


class _StandIn:
    """Takes a column's place, and keeps what is written away from it."""

    def __init__(self, column: Any, is_blank: bool) -> None:
        self._column, self._is_blank, self.written = column, is_blank, dict[Any, Any]()

    def __len__(self) -> int:
        return len(self._column)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._column, name)

    def __contains__(self, key: Any) -> bool:
        return not self._is_blank and key in self._column

    def __getitem__(self, key: Any) -> Any:
        item = self._column[key]
        return self.written.get(repr(key), None if self._is_blank else item)

    def __setitem__(self, key: Any, item: Any) -> None:
        self.written[repr(key)] = item


def _length(value: Any) -> int | None:
    is_array = isinstance(value, np.ndarray | torch.Tensor) or hasattr(type(value), "iloc")
    return len(value) if isinstance(value, _LISTS) or (is_array and value.ndim) else None


def _identifier(item: Any) -> Any:
    if isinstance(item, tuple | list) and item:  # such as (path, label)
        item = item[0]
    return os.fspath(item) if isinstance(item, os.PathLike) else item


def _as_number(identifier: Any) -> int:
    return hash(identifier) if isinstance(identifier, str) else operator.index(identifier)


def _pieces(value: Any, budget: int) -> Iterator[Any]:
    """Plain values and flat arrays: all that `value` holds, or an even spread if it is large."""
    if isinstance(value, str | os.PathLike):
        yield os.path.basename(value)  # so that the data may move to another folder
    elif isinstance(value, int | float | np.number | np.bool_):
        yield value.item() if isinstance(value, np.generic) else value
    elif isinstance(value, Mapping):
        yield from _pieces([value[key] for key in sorted(value, key=str)], budget)
    elif hasattr(type(value), "iloc"):  # pandas
        yield from _pieces(value.iloc[:: 1 + len(value) * _ITEM_COST // budget].to_numpy(), budget)
    elif isinstance(value, torch.Tensor):
        with suppress(TypeError, RuntimeError):  # numpy cannot view one on a GPU, for example
            yield from _pieces(value.detach().numpy(), budget)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        block = min(_BLOCK, budget)
        for start in range(0, value.size, max(block, value.size * block // budget)):
            yield np.asarray(value).flat[start : start + block]
    elif length := _length(value):
        places = range(0, length, 1 if length <= _RECORD else 1 + length * _ITEM_COST // budget)
        for place in places:
            yield from _pieces(value[place], max(1, budget // len(places)))
