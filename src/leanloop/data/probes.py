"""Telling from a few samples what a Dataset holds, and whether two Datasets share samples."""

import copy
import hashlib
import random
import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from leanloop.data.broken import blaming_sample
from leanloop.data.conventions import listed_files
from leanloop.data.seeding import like_a_worker, reseed, seed_position, stored_generators
from leanloop.data.source import Unreadable
from leanloop.system.errors import ignoring_errors, raise_if_out_of_memory
from leanloop.system.patching import patched

CONTENT_PROBES = 12
LEAST_PROBES, SEARCHED_SAMPLES, SEARCH_SECONDS = 32, 1000, 1  # of each split, in a search for twins
_TRANSFORM_NAMES = re.compile("transform|aug|tf")


def contents(dataset: Any) -> str:
    """A digest of a few samples, which are seeded so that augmentation repeats."""
    indices = spread(len(dataset), CONTENT_PROBES)
    first, second = (
        [[digest(part, roughly=True) for part in _parts(sample)] for sample in samples]
        for samples in (_samples(dataset, indices), _samples(dataset, indices))
    )
    # A part that varies even so, with the clock or a counter, says nothing of the data.
    pairs = (zip(a, b, strict=False) for a, b in zip(first, second, strict=True))
    varying = {n for parts in pairs for n, (a, b) in enumerate(parts) if a != b}
    steady = [part for parts in first for n, part in enumerate(parts) if n not in varying]
    chosen = _base(dataset)[1] if isinstance(dataset, Subset) else None
    return digest([len(dataset), chosen, steady])


def overlap(train: Any, held_out: Any, input_of: Callable[[Any], Any]) -> str | None:
    """In words, how many of the held-out samples are training samples too, if that is plain."""
    (base, chosen), (other, held) = _base(train), _base(held_out)

    def inputs(dataset: Any, indices: Sequence[Any], seed: int = 0) -> list[str | None]:
        samples = _samples(_unaugmented(dataset, other), indices, seed)
        return _in_time(None if each is None else digest(input_of(each)) for each in samples)

    shared = _common(chosen, held)
    if len(shared) and len(base) == len(other):
        some = shared[spread(len(shared), CONTENT_PROBES)].tolist()
        if base is other or (any(ours := inputs(base, some)) and ours == inputs(other, some)):
            return f"{len(shared):,} of its {len(held):,} samples"
    if (files := len({*listed_files(held_out)}.intersection(listed_files(train)))) >= 3:
        return f"{files:,} of its {len(held):,} samples"

    # With another seed than train's, samples that are made anew at each load are no twins.
    probes = spread(len(held), SEARCHED_SAMPLES)
    digests = [*filter(None, inputs(other, [held[n] for n in probes], seed=1))]
    # Two Datasets that are made from one seed begin alike, so the same places come first.
    places = [n for n in probes[:LEAST_PROBES] if n < len(chosen)]
    places = [*dict.fromkeys(places + spread(len(chosen), SEARCHED_SAMPLES))]
    twins = _count_twins(digests, inputs(base, [chosen[n] for n in places]), len(chosen))
    return f"{twins:,} of the {len(digests):,} samples that were looked at" if twins else None


def _count_twins(digests: list[str], searched: list[str | None], train_size: int) -> int:
    """It is 0 if they are too few to show a wrong division."""
    repeats = 1 - len(set(digests)) / len(digests) if digests else 1
    if repeats > 0.1:
        return 0  # the data has so few different inputs that any two splits share them
    twins = len(set(digests).intersection(searched))
    # Stray copies are no wrong division, and inputs that repeat within a split also do across two.
    excused = max(0.01, 0.1 * len(searched) / train_size) * len(digests)
    excused += 6 * repeats * len(searched)
    return twins if twins >= max(min(3, len(digests)), min(excused, len(digests) / 2)) else 0


def spread(length: int, count: int) -> list[int]:
    """Distinct indices. Even strides might meet only one class of data that takes turns."""
    chosen = np.random.default_rng(0).choice(length, min(length, count), replace=False)
    return [int(index) for index in chosen]


@contextmanager
def probing() -> Iterator[None]:
    """Loading that leaves no trace. Training shows a sample's warnings when it gets there."""
    with like_a_worker(), warnings.catch_warnings(action="ignore"):
        yield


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
            except OSError:
                raise
            except Exception as error:
                raise_if_out_of_memory(error)
                return None
    return sample


def _unaugmented(dataset: Any, held_out: Any) -> Any:
    """A copy without its transforms, or with those of `held_out` if it cannot do without."""
    names = [
        name
        for name, value in getattr(dataset, "__dict__", {}).items()
        if _TRANSFORM_NAMES.search(name) and (callable(value) or value is True)
    ]
    for giver in (None, held_out) if names else ():
        with ignoring_errors():
            bare = copy.copy(dataset)
            vars(bare).update({name: getattr(giver, name, None) for name in names})
            next(_samples(bare, [0]))
            return bare
    return dataset


def _base(dataset: Any) -> tuple[Any, range | np.ndarray]:
    """The Dataset inside any Subsets, and the indices that they take from it."""
    if not isinstance(dataset, Subset):
        return dataset, range(len(dataset))  # an array might not fit, if it makes its samples
    (base, inner), indices = _base(dataset.dataset), np.asarray(dataset.indices, np.int64)
    return base, indices if isinstance(inner, range) else inner[indices]


def _common(ours: range | np.ndarray, theirs: range | np.ndarray) -> np.ndarray:
    """Of two whole Datasets, equal indices say nothing."""
    if isinstance(ours, range):
        return np.empty(0) if isinstance(theirs, range) else theirs
    return ours if isinstance(theirs, range) else np.intersect1d(ours, theirs)


def _parts(sample: Any) -> list[Any]:
    if isinstance(sample, Mapping):
        return [sample[key] for key in sorted(sample, key=str)]
    return list(sample) if isinstance(sample, tuple | list) else [sample]


def digest(value: Any, roughly: bool = False) -> str:
    """`roughly` overlooks the last bits of floats, in which two kinds of processor may differ."""
    content: Any
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, Mapping | tuple | list):
        content = [digest(part, roughly) for part in _parts(value)]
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
