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

from leanloop.data.probes import digest
from leanloop.data.seeding import (
    cpu_generators,
    like_a_worker,
    mixed,
    next_seed,
    reseed,
    seed_position,
)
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
        """With a `state`, it goes on from `taken`. The caller's data set keeps its own state."""
        self._generators = cpu_generators(dataset)
        self._own_seeds = [next_seed(each) for each in self._generators]
        self._dataset, self._seeds, self.taken = dataset, seeds, 0
        self._samples: Any = None
        if state is not None:
            self._dataset, self.taken = shallow_copy(dataset), taken
            self._dataset.load_state_dict(copy.deepcopy(state))

    def take(self, count: int) -> list[Any]:
        seed, epoch, reader, starts_alike = self._seeds
        reader *= bool(self.taken or not starts_alike)
        # An unseeded `default_rng()` takes its seed from `randbits`.
        entropy = patched(np.random.bit_generator, "randbits", random.getrandbits)
        with like_a_worker(self._generators), entropy:
            seed_position(mixed(seed, epoch, reader), self.taken)
            for generator, own in zip(self._generators, self._own_seeds, strict=True):
                reseed([generator], np.random.default_rng([own, epoch, self.taken]))
            self._samples = iter(self._dataset) if self._samples is None else self._samples
            samples = list(islice(self._samples, count))
        self.taken += len(samples)
        return samples

    def skip_to(self, taken: int, count: int) -> None:
        while self.taken < taken and self.take(count):
            pass

    def seed_for_collating(self) -> int:
        return mixed("collate", *self._seeds)

    def state(self) -> Any:
        """The data set's own, if it has one that a checkpoint can hold."""
        if not hasattr(self._dataset, "load_state_dict"):
            return None
        state = copy.deepcopy(self._dataset.state_dict())
        return state if all(type(leaf) in _PLAIN for leaf in tree_leaves(state)) else None


def shallow_copy(dataset: Any) -> Any:
    twin = copy.copy(dataset)
    twin.__dict__ = dict(vars(twin))  # Hugging Face's would share even their attributes
    return twin


def first_samples(dataset: Any, seed: int, count: int = COMPARED) -> list[Any]:
    return StreamPass(shallow_copy(dataset), Seeds(seed, 0)).take(count)


def start_of(dataset: Any) -> str:
    """A digest that is the same for two readers of one stream."""
    leaves = tree_leaves(samples := first_samples(dataset, 0))
    others = hashlib.sha256()  # of what `digest` passes over
    for leaf in leaves:
        if not (isinstance(leaf, (*_PLAIN, np.ndarray, np.generic)) or hasattr(leaf, "getpixel")):
            with suppress(Exception):
                others.update(pickle.dumps(leaf))
    with suppress(OSError):  # a broken image
        return digest(samples) + others.hexdigest()[:16]
    return others.hexdigest()[:16]
