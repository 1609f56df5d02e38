"""One pass over a stream, which can be repeated and resumed."""

import copy
import hashlib
import pickle
import random
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from leanloop.data.probes import digest
from leanloop.data.random_state import set_states, states_of
from leanloop.data.seeding import (
    cpu_generators,
    held_by,
    like_a_worker,
    mixed,
    next_seed,
    reseed,
    seed_position,
)
from leanloop.system.errors import ignoring_errors
from leanloop.system.patching import patched

COMPARED = 4  # samples at the start, which tell whether two readers get the same stream
_PLAIN = (str, bytes, int, float, bool, type(None), torch.Tensor)


class Seeds(NamedTuple):
    seed: int
    epoch: int
    reader: int = 0  # one of several that divide the stream among themselves
    starts_alike: bool = True  # so that a shuffle before that division is the same in all of them


class StreamPass:
    """Each `take` is seeded by how many samples came before it, so skipping repeats it."""

    def __init__(self, dataset: Any, seeds: Seeds, taken: int = 0, state: Any = None) -> None:
        """With a `state`, it goes on from `taken`. The caller's data set stays as it is."""
        self.dataset, self._seeds, self.taken = _own_copy(dataset), seeds, 0
        self._generators = cpu_generators(self.dataset)
        self._samples: Any = None
        # Hugging Face's state leaves out what is in a shuffle buffer, so that is skipped instead.
        self._has_state = hasattr(dataset, "load_state_dict") and not any(
            "BufferShuffled" in type(part).__name__ for part in held_by(dataset, depth=30)
        )
        with like_a_worker(self._generators):
            for generator in self._generators:
                reseed([generator], np.random.default_rng([next_seed(generator), seeds.epoch]))
            if state is not None:
                self.dataset.load_state_dict(copy.deepcopy(state))
                self.taken = taken
            self._states = states_of(self._generators)

    def take(self, count: int) -> list[Any]:
        seed, epoch, reader, starts_alike = self._seeds
        reader *= bool(self.taken or not starts_alike)
        # An unseeded `default_rng()` takes its seed from `randbits`.
        entropy = patched(np.random.bit_generator, "randbits", random.getrandbits)
        with like_a_worker(self._generators), entropy:
            seed_position(mixed(seed, epoch, reader), self.taken)
            set_states(self._generators, self._states)
            self._samples = iter(self.dataset) if self._samples is None else self._samples
            samples = list(islice(self._samples, count))
            self._states = states_of(self._generators)
        self.taken += len(samples)
        return samples

    def skip_to(self, taken: int, count: int) -> None:
        while self.taken < taken and self.take(count):
            pass

    def seed_for_collating(self) -> int:
        return mixed("collate", *self._seeds)

    def state(self) -> Any:
        """The data set's own, if it has one that a checkpoint can hold."""
        if not self._has_state:
            return None
        state = copy.deepcopy(self.dataset.state_dict())
        return state if all(type(leaf) in _PLAIN for leaf in tree_leaves(state)) else None


def _own_copy(value: Any, depth: int = 3) -> Any:
    """With its own lists, dicts and stateful parts, which a pass may change. The data is shared."""
    if type(value) is dict and depth:
        return {key: _own_copy(each, depth - 1) for key, each in value.items()}
    if type(value) in (list, set, dict):
        return value.copy()
    has_place = isinstance(value, IterableDataset) or hasattr(type(value), "load_state_dict")
    if not (depth and has_place) or isinstance(value, torch.nn.Module):
        return value
    twin = copy.copy(value)
    twin.__dict__ = _own_copy(vars(twin), depth)
    return twin


def first_samples(dataset: Any, seed: int, count: int = COMPARED) -> list[Any]:
    return StreamPass(dataset, Seeds(seed, 0)).take(count)


def start_of(dataset: Any) -> str:
    """A digest that is the same for two readers of one stream."""
    leaves = tree_leaves(samples := first_samples(dataset, 0))
    others = hashlib.sha256()  # of what `digest` passes over
    for leaf in leaves:
        if not (isinstance(leaf, (*_PLAIN, np.ndarray, np.generic)) or hasattr(leaf, "getpixel")):
            with ignoring_errors():
                others.update(pickle.dumps(leaf))
    with suppress(OSError):  # a broken image
        return digest(samples) + others.hexdigest()[:16]
    return others.hexdigest()[:16]
