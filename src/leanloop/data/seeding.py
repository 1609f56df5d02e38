"""Making any code a pure function of (seed, position), whichever process runs it."""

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

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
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


@contextmanager
def like_a_worker() -> Iterator[None]:
    """Use one thread, since the count changes rounding, and restore the global generators."""
    with keeping_threads_and_generators():
        if torch.get_num_threads() > 1:
            torch.set_num_threads(1)
        yield


@contextmanager
def keeping_threads_and_generators() -> Iterator[None]:
    threads = torch.get_num_threads()
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def stored_generators(owner: object) -> list[Any]:
    """Those that an object holds, and those in the classes and modules of its parts."""
    parts = held_by(owner)
    classes = dict.fromkeys(kind for part in parts for kind in type(part).__mro__)
    names = dict.fromkeys(each.__module__ for each in (*classes, *filter(isfunction, parts)))
    modules = [sys.modules.get(n) for n in names if not _LIBRARIES.match(n or "builtins")]
    parts += [v for each in (*classes, *modules) for v in getattr(each, "__dict__", {}).values()]
    return list({id(each): each for each in parts if issubclass(type(each), _GENERATORS)}.values())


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
