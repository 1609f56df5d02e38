"""Making any code a pure function of (seed, position), whichever process runs it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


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
    threads = torch.get_num_threads()
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
