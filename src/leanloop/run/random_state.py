"""The state of random generators, in a form that a checkpoint can hold."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from leanloop.memory import gpu

State = list[Any]


def global_state() -> State:
    """Of Python, numpy and torch, and of the accelerator if this process uses one."""
    return states_of(_global_generators())


def set_global_state(state: State) -> None:
    set_states(_global_generators(), state)


def states_of(generators: Sequence[Any]) -> State:
    return [_state_of(generator) for generator in generators]


def set_states(generators: Sequence[Any], states: State) -> None:
    for generator, state in zip(generators, states, strict=False):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            name = next(
                n for n in ("set_state", "setstate", "set_rng_state") if hasattr(generator, n)
            )
            getattr(generator, name)(state)


def storable(state: Any) -> Any:
    """`torch.load` would refuse numpy's arrays, and numpy takes lists as well."""
    if isinstance(state, dict):
        return {key: storable(value) for key, value in state.items()}
    if isinstance(state, list):
        return [storable(value) for value in state]
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _global_generators() -> list[Any]:
    generators = [random, np.random, torch.default_generator]
    if gpu.current() is not None:
        return [*generators, gpu.api()]
    return [*generators, torch.mps] if torch.backends.mps.is_available() else generators


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    name = next(n for n in ("get_state", "getstate", "get_rng_state") if hasattr(generator, n))
    return getattr(generator, name)()
