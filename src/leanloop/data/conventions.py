"""What torch Datasets usually say about themselves: which field is which, classes, labels, files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from leanloop.data.packed import PackedList
from leanloop.system.console import first_few
from leanloop.system.errors import UserError

INPUT_KEYS = ("pixel_values", "image", "img", "input", "inputs", "x", "features", "data")
LABEL_KEYS = ("label", "labels", "target", "y", "class")
Fields = Sequence[str | int]


def input_and_label(sample: Mapping[Any, Any]) -> Fields:
    """The keys of a dict's two parts, for a task that takes pairs."""
    label = next((key for key in LABEL_KEYS if key in sample), None)
    others = [key for key in sample if key != label]
    inputs = others if len(others) == 1 else [key for key in INPUT_KEYS if key in sample]
    if label is None or not inputs:
        raise UserError(
            f"The Dataset's samples have the keys {first_few([str(key) for key in sample], 12)}. "
            "Name the input and the label with data.fields=[INPUT,LABEL]."
        )
    return [inputs[0], label]


def class_names(dataset: Any, label_key: object) -> list[str] | None:
    """Its `classes`, or the names of a Hugging Face table's `ClassLabel` column."""
    names = getattr(dataset, "classes", None)
    if names is None and isinstance(features := getattr(dataset, "features", None), Mapping):
        names = getattr(features.get(label_key), "names", None)
    if names is None and isinstance(dataset, Subset | ConcatDataset):
        parts = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
        lists = (class_names(part, label_key) for part in parts)
        return agreed_classes(lists, "The parts of the ConcatDataset")
    if isinstance(names, int):
        names = range(names)
    if isinstance(names, Mapping):  # from names to numbers, or the other way round
        by_name = all(isinstance(number, int) for number in names.values())
        names = (
            sorted(names, key=names.__getitem__) if by_name else [*map(names.get, sorted(names))]
        )
    listed = names.tolist() if isinstance(names, np.ndarray | torch.Tensor) else names
    if listed is None:
        return None
    texts = [str(name) for name in listed]
    # Numbers in the order of their first appearance, as from pandas' unique(), name themselves.
    is_numbers = all(isinstance(n, Integral) for n in listed)
    numbers = [str(number) for number in range(len(texts))]
    return numbers if is_numbers and set(texts) == set(numbers) else texts


def agreed_classes(lists: Iterable[list[str] | None], whose: str) -> list[str] | None:
    """The longest list. Each of the others must be its start."""
    known = [each for each in lists if each]
    longest = max(known, key=len, default=None)
    if longest and any(each != longest[: len(each)] for each in known):
        raise UserError(
            f"{whose} have different classes, so their numbers mean different things. Give them "
            "the same list."
        )
    return longest


def listed_labels(dataset: Any, label_key: object) -> np.ndarray | None:
    """Each sample's label, if the Dataset tells without loading the sample."""
    if isinstance(dataset, Subset):
        inner = listed_labels(dataset.dataset, label_key)
        return None if inner is None else inner[np.asarray(dataset.indices)]
    if label_key in getattr(dataset, "column_names", ()):  # Hugging Face
        labels = dataset.with_format("arrow", [label_key])[:][label_key]
    else:
        labels = getattr(dataset, "targets", None)
    try:
        array = np.asarray(labels)
    except (TypeError, ValueError):  # they are of different lengths
        return None
    return array if array.shape == (len(dataset),) else None


def listed_files(dataset: Any) -> list[str]:
    """Each sample's own file, if the Dataset keeps a list of paths or of (path, label)."""
    if isinstance(dataset, Subset):
        paths = listed_files(dataset.dataset)
        return paths and [paths[n] for n in dataset.indices]
    for items in getattr(dataset, "__dict__", {}).values():
        is_array = getattr(items, "ndim", 0) == 1 and not isinstance(items, torch.Tensor)
        is_list = is_array or isinstance(items, list | tuple | PackedList)
        if is_list and len(items) == len(dataset) and os.path.isfile(_path(next(iter(items), ""))):
            paths = [os.path.abspath(_path(item)) for item in items]
            if len(set(paths)) == len(paths):  # else a file holds several samples
                return paths
    return []


def _path(item: Any) -> str:
    item = item[0] if isinstance(item, tuple | list) and item else item
    return os.fspath(item) if isinstance(item, str | os.PathLike) else ""


def as_tensors(value: Any) -> Any:
    """Tensors stay as they are. Other floats become float32, which is what models hold."""
    if isinstance(value, Mapping):
        return {key: as_tensors(item) for key, item in value.items()}
    is_numbers = isinstance(value, list) and value and _is_number_list(value)
    if is_numbers or isinstance(value, float | np.ndarray | np.floating):
        array = np.array(value)  # a copy, since torch refuses negative strides
        if array.dtype.kind in "biuf":
            return torch.from_numpy(array.astype(np.float32) if array.dtype == float else array)
    return [as_tensors(item) for item in value] if type(value) in (list, tuple) else value


def _is_number_list(value: Any) -> bool:
    if isinstance(value, list) and value:
        return _is_number_list(value[0])
    return isinstance(value, int | float)
