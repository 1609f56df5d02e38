"""Streams as people write them. A sample of `Numbers` is its own number."""

import itertools
import os
import random

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset, get_worker_info


class Numbers(IterableDataset):
    """It knows nothing of workers or ranks."""

    def __init__(self, count=23):
        self.count = count

    def __iter__(self):
        return iter(random.sample(range(self.count), self.count))


class ByWorker(Numbers):
    """With torch's DataLoader, each worker would shuffle differently before it takes its part."""

    def __iter__(self):
        info = get_worker_info()
        part = (info.id, None, info.num_workers) if info else (0, None, 1)
        return itertools.islice(super().__iter__(), *part)


class InPlace(IterableDataset):
    def __init__(self):
        self.numbers = list(range(23))

    def __iter__(self):
        random.shuffle(self.numbers)
        return iter(self.numbers)


class ByShard(IterableDataset):
    """All workers shuffle each shard alike, with a generator that they have each got a copy of."""

    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        info = get_worker_info()
        for shard in (range(9), range(9, 18), range(18, 23)):
            order = self.rng.sample(shard, len(shard))
            yield from order[info.id :: info.num_workers] if info else order


class ByRank(Numbers):
    def __iter__(self):
        return iter(range(100, 107) if int(os.environ["RANK"]) else range(self.count))


class Stateful(Numbers):
    position = 0

    def __iter__(self):
        with open("starts", "a") as file:
            print(self.position, file=file)
        while self.position < self.count:
            self.position += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Colours(IterableDataset):
    """Labelled pictures."""

    classes = ("red", "green")

    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        for number in self.numbers:
            pixels = np.random.default_rng(number).integers(0, 99, (32, 32, 3), np.uint8)
            pixels[..., number % 2] += 150
            yield Image.fromarray(pixels), number % 2


def colours(count=37, first=0):
    return Colours(Numbers(count) if not first else range(first, first + count))


def uneven_colours(first=0):
    rank = int(os.environ["RANK"])
    return Colours(range(first + 100 * rank, first + 100 * rank + 19 - 8 * rank))
