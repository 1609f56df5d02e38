"""Making any code a pure function of (seed, position), whichever process runs it."""

import hashlib
import pickle
import random
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from inspect import isfunction
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from leanloop.data.random_state import GENERATORS, set_states, states_of

_LIBRARIES = re.compile(r"(builtins|random|numpy|torch)\b")  # `seed_position` covers theirs
# torch would share a temporary tensor with a spawned worker, and close it too early.
ForkingPickler.register(torch.Generator, lambda each: (pickle.loads, (pickle.dumps(each),)))


def seed_position(seed: int, position: int) -> np.random.Generator:
    """Seed the three global generators for this position, and return one of its own."""
    words = np.array([seed, position], "<i8").view("<u4")
    random.seed(seed << 64 | position % 2**64)
    np.random.seed(words)
    # torch keeps 32 bits of a seed. A hash would repeat within 100,000 positions; a sum cannot.
    torch.default_generator.manual_seed((seed * 0x9E3779B1 + position) % 2**32)
    return np.random.default_rng(words)


def mixed(*parts: Any) -> int:
    """One seed from numbers and strings, in any lists or arrays. Other objects do not count."""
    plain = int | str | np.generic | np.ndarray | torch.Tensor
    values = [np.asarray(each).tolist() for each in tree_leaves(parts) if isinstance(each, plain)]
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=7).digest())


@contextmanager
def like_a_worker(stored: Iterable[Any] = ()) -> Iterator[None]:
    """Use one thread, since the count changes rounding, and restore the generators."""
    with keeping_threads_and_generators(stored):
        if torch.get_num_threads() > 1:
            torch.set_num_threads(1)
        yield


@contextmanager
def keeping_threads_and_generators(stored: Iterable[Any] = ()) -> Iterator[None]:
    """The three global generators, and the `stored` ones."""
    generators: list[Any] = [random, np.random, torch.default_generator, *stored]
    threads = torch.get_num_threads()
    states = states_of(generators)
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        set_states(generators, states)


def cpu_generators(owner: object) -> list[Any]:
    """The stored generators that have a state, and that a forked worker may touch."""
    found = (each for each in stored_generators(owner) if not isinstance(each, random.SystemRandom))
    return [each for each in found if str(getattr(each, "device", "cpu")) == "cpu"]


def next_seed(generator: Any) -> int:
    """A seed that follows from a generator's state, which stays as it is."""
    with keeping_threads_and_generators([generator]):
        if isinstance(generator, torch.Generator):
            return int(torch.randint(2**53, (), generator=generator, device="cpu"))
        return int(generator.random() * 2**53)


def stored_generators(owner: object) -> list[Any]:
    """Those that an object holds, and those in the classes and modules of its parts."""
    parts = held_by(owner)
    classes = dict.fromkeys(kind for part in parts for kind in type(part).__mro__)
    names = dict.fromkeys(each.__module__ for each in (*classes, *filter(isfunction, parts)))
    modules = [sys.modules.get(n) for n in names if not _LIBRARIES.match(n or "builtins")]
    parts += [v for each in (*classes, *modules) for v in getattr(each, "__dict__", {}).values()]
    return list({id(each): each for each in parts if issubclass(type(each), GENERATORS)}.values())


def held_by(owner: object, depth: int = 7) -> list[Any]:
    """An object and what its attributes hold, through `depth` layers of wrappers and transforms."""
    seen: dict[int, object] = {}
    level = [owner]
    for _ in range(depth):
        new = {id(each): each for each in level if id(each) not in seen}
        seen |= new
        level = [part for each in new.values() for part in _parts(each)]
    return list(seen.values())


def reseed(generators: list[Any], rng: np.random.Generator) -> None:
    """Left alone, a stored generator would repeat itself in every worker and after a resume."""
    for seed, generator in enumerate(generators, int(rng.integers(2**31))):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)


def _parts(owner: Any) -> Iterable[Any]:
    if isinstance(owner, list | tuple | dict):
        # A long one holds samples, and reading them all would make workers copy their pages.
        return () if len(owner) > 64 else owner.values() if isinstance(owner, dict) else owner
    if isinstance(owner, type | ModuleType):
        return ()
    return getattr(owner, "__dict__", {}).values()
