"""Loading one batch of someone's Dataset, in the same way in a worker and without one."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import Dataset, get_worker_info

from leanloop.data.batch import Batch
from leanloop.data.seeding import cpu_generators, like_a_worker, reseed, seed_position


@dataclass
class Fetcher(Dataset[Any]):
    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool = True
    worker_init_fn: Callable[[int], None] | None = None

    def __getitem__(self, request: Any) -> Any:
        """A `Batch` for `unwrapped`. An exception travels in it, so that later batches still come."""
        worker = get_worker_info()
        try:
            batch = Batch(self.load(request))
            return _Pickled(bytes(ForkingPickler.dumps(batch))) if worker else batch
        except Exception as error:
            if not worker:
                return Batch(error)
            return Batch(ExceptionWrapper(where=f"in DataLoader worker process {worker.id}"))

    def load(self, request: Any) -> Any:
        seed, number, indices = request
        with self.seeded(seed, number):
            try:
                return self.collate(self._samples(indices))
            except StopIteration as error:  # the loop would take it for the end of the epoch
                raise RuntimeError("Loading a sample raised StopIteration.") from error

    @contextmanager
    def seeded(self, seed: int, number: int) -> Iterator[None]:
        with like_a_worker(self._generators):
            reseed(self._generators, seed_position(seed, number))
            yield

    def start_worker(self, number: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # the user's, and not this
        if self.worker_init_fn:
            self.worker_init_fn(number)

    def _samples(self, indices: Any) -> Any:
        if not self.is_batched:
            return self.dataset[indices]
        if get_many := getattr(self.dataset, "__getitems__", None):
            return get_many(indices)
        return [self.dataset[index] for index in indices]

    @cached_property
    def _generators(self) -> list[Any]:
        """Found in the process that loads, since a spawned one has modules of its own."""
        return cpu_generators([self.dataset, self.collate])


def unwrapped(batch: Batch) -> Any:
    if isinstance(batch.data, ExceptionWrapper):
        batch.data.reraise()
    if isinstance(batch.data, Exception):
        raise batch.data
    return batch.data


@dataclass
class _Pickled:
    """If the queue's thread pickled a batch, a full /dev/shm or a lambda would hang the loop."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content,)
