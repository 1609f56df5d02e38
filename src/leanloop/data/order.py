"""Which positions of the sample stream each step and rank takes, and class-balanced order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from leanloop.data.packed import PackedList
from leanloop.data.sampler import Shuffled


class Balanced:
    """Position to index: the classes take turns, and each class is shuffled on its own."""

    def __init__(self, labels: Iterable[int], seed: int) -> None:
        array = np.fromiter(labels, np.int32)
        self._by_class = PackedList(map(int, np.argsort(array, kind="stable")))
        edges = [0, *np.unique(array, return_counts=True)[1].cumsum().tolist()]
        self._spans = list(pairwise(edges))
        self._seed = seed

    def __call__(self, position: int) -> int:
        label = Shuffled(len(self._spans), self._seed)(position)
        start, stop = self._spans[label]
        turn = position // len(self._spans)
        return self._by_class[start + Shuffled(stop - start, self._seed, 1 + label)(turn)]


@dataclass(frozen=True)
class StepPlan:
    """The positions that this rank trains on at each optimizer step."""

    size: int
    batch_size: int
    accumulate_steps: int
    by_epoch: bool
    rank: int = 0
    world_size: int = 1

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulate_steps * self.world_size

    def steps_in(self, epochs: int) -> int:
        if self.by_epoch:
            return epochs * -(-self.size // self.global_batch)
        return -(-epochs * self.size // self.global_batch)

    def batches(self, steps: Iterable[int]) -> Iterator[range]:
        """`accumulate_steps` ranges a step. At an epoch's end some are short, or empty."""
        for step in steps:
            start, size = step * self.global_batch, self.global_batch
            if self.by_epoch:
                epoch, within = divmod(step, self.steps_in(1))
                start = epoch * self.size + within * self.global_batch
                size = min(size, (epoch + 1) * self.size - start)
            positions = range(start, start + size)
            for n in range(self.rank, self.accumulate_steps * self.world_size, self.world_size):
                yield positions[n * self.batch_size : (n + 1) * self.batch_size]


def one_pass(size: int, batch_size: int, rank: int = 0, world_size: int = 1) -> Iterator[range]:
    """This rank's batches of an evaluation. The last may be empty: padding would bias the score."""
    plan = StepPlan(size, batch_size, 1, True, rank, world_size)
    return plan.batches(range(plan.steps_in(1)))
