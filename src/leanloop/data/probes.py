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
from torch.utils.data import Subset

from leanloop.data.broken import blaming_sample
from leanloop.data.seeding import like_a_worker, reseed, seed_position, stored_generators
from leanloop.data.source import Unreadable
from leanloop.errors import Failure
from leanloop.patching import patched

CONTENT_PROBES, HELD_OUT_PROBES = 12, 32
SEARCHED_SAMPLES, SEARCH_SECONDS = 1000, 2  # of the training split, for held-out samples' twins


def contents(dataset: Any) -> str:
    """A digest of a few samples. They are seeded, so that random augmentation repeats itself."""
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
    return _digest([len(dataset), chosen, steady])


def overlap(train: Any, held_out: Any, input_of: Callable[[Any], Any]) -> str | None:
    """In words, how many of the held-out samples are training samples too, if that is plain."""
    (base, chosen), (other, held) = _base(train), _base(held_out)
    shared = _common(chosen, held)
    if len(shared) and len(base) == len(other):
        some = [shared[n] for n in spread(len(shared), CONTENT_PROBES)]
        ours, theirs = (list(_inputs(each, some, input_of)) for each in (base, other))
        if base is other or (any(ours) and ours == theirs):
            return f"{len(shared):,} of its {len(held):,} samples"

    # With another seed than train's, samples that are made anew at each load are no twins.
    probes = spread(len(held), HELD_OUT_PROBES)
    digests = [*filter(None, _inputs(other, [held[n] for n in probes], input_of, seed=1))]
    if len(set(digests)) < 0.9 * len(digests):
        return None  # the data has so few different inputs that any two splits share them
    # Two Datasets that are made from one seed begin alike, so the same places come first.
    places = [n for n in probes if n < len(chosen)] + spread(len(chosen), SEARCHED_SAMPLES)
    twins, deadline = set(), time.monotonic() + SEARCH_SECONDS
    for count, digest in enumerate(_inputs(base, [chosen[n] for n in places], input_of)):
        twins |= {digest}.intersection(digests)
        if count >= len(probes) and time.monotonic() > deadline:
            break
    is_plain = twins and len(twins) >= min(3, len(digests))
    return f"{len(twins)} of the {len(digests)} samples that were looked at" if is_plain else None


def spread(length: int, count: int) -> list[int]:
    """Distinct indices. Even strides might meet only one class of data that takes turns."""
    chosen = np.random.default_rng(0).choice(length, min(length, count), replace=False)
    return [int(index) for index in chosen]


@contextmanager
def probing() -> Iterator[None]:
    """Loading that leaves no trace. Training shows a sample's warnings when it gets there."""
    with like_a_worker(), warnings.catch_warnings(action="ignore"):
        yield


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
