"""Samples that are made instead of read: a new one at every position."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from leanloop.data.seeding import like_a_worker, seed_position
from leanloop.system.errors import UserError

T = TypeVar("T")


class GeneratedDataset(IterableDataset[T], Generic[T]):
    """Endless samples from `function()`, or `function(rng)` with a numpy generator.

    Each position has its own seed, also for the global `random`, numpy and torch generators, so
    no worker or rank replays another's draws. Every `iter()` begins at position `start`: keep one
    iterator for the whole run, and pass the samples consumed as `start` to resume.
    """

    def __init__(
        self,
        function: Callable[..., T],
        seed: int = 0,
        start: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._make = taking_rng(function)
        self._seed, self._first, self._stride = int(seed) % 2**63, start + rank, world_size

    def __getitem__(self, position: int) -> T:
        with like_a_worker():
            return self._make(seed_position(self._seed, int(position)))

    def __iter__(self) -> Iterator[T]:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        for position in count(self._first + number * self._stride, workers * self._stride):
            yield self[position]


@dataclass(frozen=True)
class Stream:
    make: Callable[[np.random.Generator], Any]
    length: int
    fingerprint: str
    num_classes: int | None  # if the samples are (input, label)

    def __len__(self) -> int:
        return self.length

    def load(self, index: int, rng: np.random.Generator) -> Any:
        # The index recurs in every epoch and split, so only the generator decides the sample.
        sample = self.make(rng)
        if self.num_classes and not (len(sample) == 2 and 0 <= sample[1] < self.num_classes):
            raise UserError(
                f"data.function must return (input, label), with labels from 0 to "
                f"{self.num_classes - 1}. Fix it, or change data.num_classes."
            )
        return sample


def taking_rng(function: Callable[..., T]) -> Callable[[np.random.Generator], T]:
    """`function` as one that takes a generator, whether or not it wants one."""
    try:
        first = next(iter(inspect.signature(function).parameters.values()), None)
    except ValueError:  # a built-in, such as random.random
        first = None
    if first and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        required = first.default is first.empty
        if required or first.name in ("rng", "generator"):
            return function
    return partial(_without_rng, function)


def _without_rng(function: Callable[[], T], rng: np.random.Generator) -> T:
    return function()
