"""`pack`: finding a Dataset's long lists, and packing those whose samples stay the same."""

import io
import pickle
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from leanloop.data.fetching import Fetcher
from leanloop.data.packed import PackedList
from leanloop.memory.allocator import release_freed_memory
from leanloop.system.console import log
from leanloop.system.errors import first_line, raise_if_out_of_memory

T = TypeVar("T")
# A list between these lengths is packed only if it has an item for each sample.
SHORT, LONG = 64, 10_000
LARGE_ITEM = 2**16  # a worker copies only the page that holds such an item's reference count
MOST_FILES = 100


def pack(dataset: T) -> T:
    """The Dataset, with its long lists turned into `PackedList`s, which workers do not copy.

    It is changed in place, and a few samples are loaded to check that they stay the same.
    """
    root = {"dataset": dataset}
    found: dict[int, _Found] = {}
    _find_lists(root, "dataset", "dataset", (), found, set())
    storage = "mmap" if len(found) <= MOST_FILES else "numpy"  # each mapped list keeps a file open
    # All the checksums come first, since a sample that is loaded for one list may write to another.
    for each in found.values():
        with _leaving_on_error(each):
            _refuse_unsuitable(each.items)
            each.checksum = _checksum(each.items)
    while found:
        _pack_one(found.popitem()[1], storage)
    release_freed_memory()
    return root["dataset"]


@dataclass
class _Found:
    items: Any
    name: str
    readers: tuple[Any, ...]  # the Dataset that holds it, and the wrappers around that
    places: list[tuple[Any, Any]] = field(default_factory=list)  # it is freed once all let go
    checksum: int | None = None  # stays None if the items cannot be packed

    def put(self, items: Any) -> None:
        for holder, key in self.places:
            holder[key] = items


def _find_lists(
    holder: Any,
    key: Any,
    name: str,
    readers: tuple[Any, ...],
    found: dict[int, _Found],
    seen: set[int],
) -> None:
    value = holder[key]
    if _is_long_list(value, readers) and not isinstance(holder, tuple):
        found.setdefault(id(value), _Found(value, name, readers)).places.append((holder, key))
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, dict | list | tuple):
        if len(value) <= SHORT or _holds_datasets(value):
            for inner in list(value) if isinstance(value, dict) else range(len(value)):
                _find_lists(value, inner, f"{name}[{inner!r}]", readers, found, seen)
    elif _is_dataset(value):
        for inner in list(vars(value)):
            _find_lists(vars(value), inner, f"{name}.{inner}", (*readers, value), found, seen)


def _is_long_list(value: Any, readers: tuple[Any, ...]) -> bool:
    is_array = type(value) is np.ndarray and value.dtype == object and value.ndim == 1
    if not (is_array or type(value) in (list, tuple)) or _holds_datasets(value):
        return False
    samples = len(readers[-1]) if readers and hasattr(readers[-1], "__len__") else 0
    return len(value) > SHORT and len(value) >= min(samples, LONG)


def _holds_datasets(values: Any) -> bool:
    first = next(iter(values.values() if isinstance(values, dict) else values), None)
    return isinstance(first, Dataset)


def _is_dataset(value: Any) -> bool:
    """Tables and arrays can be indexed too, but their insides are not ours to change."""
    kind = type(value)
    is_like = hasattr(kind, "__getitem__") and not hasattr(kind, "shape")
    return is_like and hasattr(value, "__dict__") and not isinstance(value, PackedList)


def _pack_one(found: _Found, storage: str) -> None:
    if found.checksum is None:
        return
    with _leaving_on_error(found):
        expected = _some_samples(found.readers)
        if _checksum(found.items) != found.checksum:
            raise ValueError("loading a sample writes to it")
        is_repeatable = _some_samples(found.readers) == expected
        found.put(PackedList(found.items, storage))
        if _some_samples(found.readers) != expected and is_repeatable:
            raise ValueError("the samples would change")


@contextmanager
def _leaving_on_error(found: _Found) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        found.put(found.items)
        raise_if_out_of_memory(error)
        log.warning(f"leanloop.pack leaves {found.name} as it is: {first_line(error)}.")


def _refuse_unsuitable(items: Sequence[Any]) -> None:
    some = list(items[:: len(items) // SHORT])
    if all(item is None for item in some):
        raise ValueError("it looks like a cache that is still to be filled")
    apart = sum(len(_ItemPickler.dumps(item)) for item in some)
    if apart > LARGE_ITEM * len(some):
        raise ValueError("its items are large, so workers copy little of them")
    if apart > 2 * len(pickle.dumps(some)) + 1024 * len(some):
        raise ValueError("its items share something, of which each would get a copy")


def _checksum(items: Sequence[Any]) -> int:
    checksum = 0
    for start in range(0, len(items), SHORT):
        checksum = zlib.crc32(_ItemPickler.dumps(items[start : start + SHORT]), checksum)
    return checksum


def _some_samples(readers: tuple[Any, ...]) -> list[bytes]:
    samples = []
    with _keeping_attributes(readers):
        for reader in readers:
            if hasattr(reader, "__len__") and not isinstance(reader, IterableDataset):
                indices = [0, len(reader) // 2, len(reader) - 1]
                samples.append(Fetcher(reader, _SamplePickler.dumps).load((0, 0, indices)))
    return samples


@contextmanager
def _keeping_attributes(owners: tuple[Any, ...]) -> Iterator[None]:
    """A file that a Dataset opens on first use must not be open when the workers fork."""
    saved = [(vars(owner), dict(vars(owner))) for owner in owners]
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


class _Pickler(pickle.Pickler):
    @classmethod
    def dumps(cls, value: Any) -> bytes:
        pickler = cls(file := io.BytesIO())
        pickler.fast = True  # equal values then give equal bytes, whichever objects they share
        pickler.dump(value)
        return file.getvalue()


class _ItemPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.memmap | Dataset):  # a view would bring its whole base
            raise ValueError(f"it holds a {type(value).__name__}, which is better left in place")
        return NotImplemented


class _SamplePickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # its own pickle holds an address
            content = value.detach().to_dense().flatten().contiguous().view(torch.uint8)
            return tuple, ([value.dtype, value.shape, content.cpu().numpy()],)
        return NotImplemented
