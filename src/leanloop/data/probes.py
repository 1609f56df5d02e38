"""Telling from a few samples what a Dataset holds, and whether two Datasets share samples."""

import copy
import hashlib
import random
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from leanloop.data.broken import blaming_sample
from leanloop.data.columns import cache_names, column_digest, columns, identifiers
from leanloop.data.seeding import like_a_worker, reseed, seed_position, stored_generators
from leanloop.data.source import Unreadable
from leanloop.system.errors import Failure
from leanloop.system.patching import patched

CONTENT_PROBES = 12
LEAST_PROBES, SEARCHED_SAMPLES, SEARCH_SECONDS = 32, 1000, 1  # of each split, in a search for twins


def contents(dataset: Any) -> str:
    """A digest of its columns and a few samples, which are seeded so that augmentation repeats."""
    indices = spread(len(dataset), CONTENT_PROBES)
    first, second = (
        [[_digest(part, roughly=True) for part in _parts(sample)] for sample in samples]
        for samples in (_samples(dataset, indices), _samples(dataset, indices))
    )
    # A part that varies even so, with the clock or a counter, says nothing of the data.
    pairs = (zip(a, b, strict=False) for a, b in zip(first, second, strict=True))
    varying = {n for parts in pairs for n, (a, b) in enumerate(parts) if a != b}
    steady = [part for parts in first for n, part in enumerate(parts) if n not in varying]
    chosen = _base(dataset)[1] if isinstance(dataset, Subset) else None
    return _digest([len(dataset), chosen, steady, [*_column_digests(dataset)]])


def overlap(train: Any, held_out: Any, input_of: Callable[[Any], Any]) -> str | None:
    """In words, how many of the held-out samples are training samples too, if that is plain."""
    (base, chosen), (other, held) = _base(train), _base(held_out)
    shared = _common(chosen, held)
    if len(shared) and len(base) == len(other):
        some = [shared[n] for n in spread(len(shared), CONTENT_PROBES)]
        ours, theirs = (list(_inputs(each, some, input_of)) for each in (base, other))
        if base is other or (any(ours) and ours == theirs):
            return f"{len(shared):,} of its {len(held):,} samples"
    if count := _shared_identifiers(train, held_out, input_of):
        return f"{count:,} of its {len(held):,} samples"

    # With another seed than train's, samples that are made anew at each load are no twins.
    probes = spread(len(held), SEARCHED_SAMPLES)
    looked_at = _in_time(_inputs(other, [held[n] for n in probes], input_of, seed=1))
    digests = [*filter(None, looked_at)]
    repeats = 1 - len(set(digests)) / len(digests) if digests else 1
    if repeats > 0.1:
        return None  # the data has so few different inputs that any two splits share them
    # Two Datasets that are made from one seed begin alike, so the same places come first.
    places = [n for n in probes[:LEAST_PROBES] if n < len(chosen)]
    places = [*dict.fromkeys(places + spread(len(chosen), SEARCHED_SAMPLES))]
    searched = _in_time(_inputs(base, [chosen[n] for n in places], input_of))
    twins = len(set(digests).intersection(searched))
    # Stray copies are no wrong division, and inputs that repeat within a split also do across two.
    excused = max(0.01, 0.1 * len(searched) / len(chosen)) * len(digests)
    excused += 6 * repeats * len(searched)
    is_plain = twins >= min(3, len(digests)) and twins >= min(excused, len(digests) / 2)
    return f"{twins:,} of the {len(digests):,} samples that were looked at" if is_plain else None


def spread(length: int, count: int) -> list[int]:
    """Distinct indices. Even strides might meet only one class of data that takes turns."""
    chosen = np.random.default_rng(0).choice(length, min(length, count), replace=False)
    return [int(index) for index in chosen]


@contextmanager
def probing() -> Iterator[None]:
    """Loading that leaves no trace. Training shows a sample's warnings when it gets there."""
    with like_a_worker(), warnings.catch_warnings(action="ignore"):
        yield


def _column_digests(dataset: Any, depth: int = 4) -> Iterator[str]:
    """Those of the Datasets that it wraps as well. What a cache holds depends on the past."""
    if isinstance(dataset, ConcatDataset):
        wrapped = dataset.datasets
    else:
        wrapped = [x for x in getattr(dataset, "__dict__", {}).values() if isinstance(x, Dataset)]
        if (found := columns(dataset)) and len(dataset):
            # The real sample comes first, so that no other cache keeps one made from blanks.
            with suppress(Exception):
                next(_samples(dataset, [0]))
            caches = cache_names(dataset, lambda: next(_samples(dataset, [0])))
            yield from (column_digest(found[name]) for name in sorted(found.keys() - caches))
    for each in wrapped if depth else ():
        if hasattr(each, "__len__"):
            yield from _column_digests(each, depth - 1)


def _shared_identifiers(train: Any, held_out: Any, input_of: Callable[[Any], Any]) -> int:
    """How many ids or paths two Datasets of one class share, if these name the same samples."""
    if type(train) is not type(held_out):
        return 0
    theirs = identifiers(held_out)
    ours = identifiers(train) if theirs else {}
    for name in sorted(ours.keys() & theirs.keys()):
        (ids, are_files), (held_ids, _) = ours[name], theirs[name]
        _, here, there = np.intersect1d(ids, held_ids, assume_unique=True, return_indices=True)
        # Two lists that each count from 0 or 1 say no more than the indices do.
        if len(here) < 3 or all(x.min() >= 0 and x.max() <= len(x) for x in (ids, held_ids)):
            continue
        some = spread(len(here), LEAST_PROBES)
        if are_files or _look_alike(train, here[some], held_out, there[some], input_of):
            return len(here)
    return 0


def _look_alike(
    train: Any, here: np.ndarray, held_out: Any, there: np.ndarray, input_of: Callable[[Any], Any]
) -> bool:
    """Whether most samples `there` resemble their partners `here` more than any other in train."""

    def sketches(dataset: Any, indices: Sequence[Any], seed: int) -> np.ndarray:
        samples = _samples(_without_transform(dataset, indices[0]), indices, seed)
        return np.array(_in_time(_sketch(x if x is None else input_of(x)) for x in samples))

    candidates = [*dict.fromkeys([*here, *spread(len(train), SEARCHED_SAMPLES)])]
    likeness = sketches(held_out, [*there], 1) @ sketches(train, candidates, 0).T
    return bool(np.mean(likeness.argmax(1) == np.arange(len(there))) > 0.5)


def _sketch(value: Any) -> np.ndarray:
    """A unit vector that changes little if an image is brightened, flipped or resized."""
    try:
        array = max(map(np.asarray, _parts(value)), key=np.size)
        grid = [np.linspace(0, n - 1, 12).round().astype(int) for n in array.shape[:3]]
        small = np.nan_to_num(array[np.ix_(*grid)].astype(np.float32))
        for axis in range(len(grid)):
            small = small + np.flip(small, axis)
        small = np.resize(small - small.mean(), 12**3)
    except (TypeError, ValueError, IndexError, RuntimeError):  # it is no array of numbers
        return np.zeros(12**3, np.float32)
    return small / (np.linalg.norm(small) or 1)


def _in_time(items: Iterable[Any]) -> list[Any]:
    taken, deadline = [], time.monotonic() + SEARCH_SECONDS
    for item in items:
        taken.append(item)
        if len(taken) >= LEAST_PROBES and time.monotonic() > deadline:
            break
    return taken


def _samples(dataset: Any, indices: Iterable[int], seed: int = 0) -> Iterator[Any]:
    """None stands for one that is unreadable."""
    generators = stored_generators(dataset)
    for index in map(int, indices):
        sample = None
        # An unseeded `default_rng()` in `__getitem__` takes its seed from `randbits`.
        entropy = patched(np.random.bit_generator, "randbits", random.getrandbits)
        with probing(), entropy, suppress(Unreadable), blaming_sample(f"sample {index}"):
            reseed(generators, seed_position(seed, index))
            sample = _with_pixels(dataset[index])
        yield sample


def _with_pixels(sample: Any) -> Any:
    """Pillow reads an image only when it is used, and a broken one may raise anything then."""
    for part in _parts(sample):
        if hasattr(part, "getpixel"):
            try:
                part.load()
            except (OSError, MemoryError):
                raise
            except Exception:
                return None
    return sample


def _inputs(
    dataset: Any, indices: Sequence[Any], input_of: Callable[[Any], Any], seed: int = 0
) -> Iterator[str | None]:
    """Each sample's digest, from before any `transform`, which differs between the splits."""
    for sample in _samples(_without_transform(dataset, indices[0]), indices, seed):
        yield None if sample is None else _digest(input_of(sample))


def _without_transform(dataset: Any, index: int) -> Any:
    own = getattr(dataset, "__dict__", {})
    names = [name for name in ("transform", "transforms") if own.get(name) is not None]
    if not names:
        return dataset
    try:
        bare = copy.copy(dataset)
        vars(bare).update(dict.fromkeys(names))
        next(_samples(bare, [index]))
    except Failure:
        raise
    except Exception:  # it cannot do without one
        return dataset
    return bare


def _base(dataset: Any) -> tuple[Any, range | np.ndarray]:
    """The Dataset inside any Subsets, and the indices that they take from it."""
    if not isinstance(dataset, Subset):
        return dataset, range(len(dataset))  # an array might not fit, if it makes its samples
    (base, inner), indices = _base(dataset.dataset), np.asarray(dataset.indices, np.int64)
    return base, indices if isinstance(inner, range) else inner[indices]


def _common(ours: range | np.ndarray, theirs: range | np.ndarray) -> np.ndarray:
    """Of two whole Datasets, equal indices say nothing."""
    subsets = [each for each in (ours, theirs) if isinstance(each, np.ndarray)]
    return reduce(np.intersect1d, subsets) if subsets else np.empty(0)


def _parts(sample: Any) -> list[Any]:
    if isinstance(sample, Mapping):
        return [sample[key] for key in sorted(sample, key=str)]
    return list(sample) if isinstance(sample, tuple | list) else [sample]


def _digest(value: Any, roughly: bool = False) -> str:
    """`roughly` overlooks the last bits of floats, in which two kinds of processor may differ."""
    content: Any
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, Mapping | tuple | list):
        content = [_digest(part, roughly) for part in _parts(value)]
    elif isinstance(value, float | np.ndarray | np.generic) or hasattr(value, "getpixel"):
        array = np.asarray(value)
        if roughly and array.dtype.kind == "f":
            pieces = np.array_split(np.nan_to_num(array.ravel(), posinf=0, neginf=0), 3)
            content = [f"{np.abs(piece).sum(dtype=np.float64):.4g}" for piece in pieces]
        else:
            content = None if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
    else:  # another object's text may hold its address
        content = value if isinstance(value, str | bytes | int) else None
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]
