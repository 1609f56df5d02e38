"""The state of random generators, in a form that a checkpoint can hold."""

import json
import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanloop.memory import gpu

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class State(list[Any]):
    """An entry for each generator."""


def global_generators(*own: Any) -> list[Any]:
    """Python's, numpy's and torch's. The accelerator's comes last, since it may start later."""
    generators = [random, np.random, torch.default_generator, *own]
    if gpu.current() is not None:
        return [*generators, gpu.api()]
    return [*generators, torch.mps] if torch.backends.mps.is_available() else generators


def states_of(generators: Sequence[Any]) -> State:
    return State(map(_state_of, generators))


def set_states(generators: Sequence[Any], states: State) -> None:
    for generator, stored in zip(generators, states, strict=False):
        state = json.loads(stored) if isinstance(stored, str) else stored
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        elif hasattr(generator, "set_state"):
            generator.set_state(state)
        else:
            generator.set_rng_state(state)


def differing(before: State, after: State) -> set[int]:
    """The numbers of the generators that have been drawn from in between."""
    return {
        number
        for number, (a, b) in enumerate(zip(before, after, strict=False))
        if not (a.equal(b) if isinstance(a, Tensor) else pickle.dumps(a) == pickle.dumps(b))
    }


def storable(value: Any) -> Any:
    """Each `State` in it as tensors and texts, which `torch.load` accepts and reads quickly."""
    if isinstance(value, State):
        return [each if isinstance(each, Tensor) else _as_text(each) for each in value]
    if type(value) is dict:
        return {key: storable(item) for key, item in value.items()}
    return [storable(item) for item in value] if type(value) is list else value


def _as_text(state: Any) -> str:
    return json.dumps(state, default=lambda array: array.tolist())


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    name = next(n for n in ("get_state", "getstate", "get_rng_state") if hasattr(generator, n))
    return getattr(generator, name)()
