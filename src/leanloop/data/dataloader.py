"""torch's DataLoader, with batches that depend on the seed and the position alone."""

import math
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from copy import copy
from itertools import count, islice
from multiprocessing import get_all_start_methods, get_start_method, util
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch.utils import data

from leanloop.data.batch import Batch
from leanloop.data.fetching import Fetcher, unwrapped
from leanloop.data.pinning import Pinner
from leanloop.data.pool import WorkerKilled
from leanloop.data.renewal import RenewablePool, Supervisor, Unguarded
from leanloop.data.seeding import (
    cpu_generators,
    like_a_worker,
    mixed,
    next_seed,
    reseed,
    seed_position,
)
from leanloop.data.streams.lanes import Lanes, StreamFetcher
from leanloop.data.streams.ranks import Ranks
from leanloop.data.workers import WorkerSettings
from leanloop.memory import gpu
from leanloop.system.errors import UserError

T = TypeVar("T")


class DataLoader(data.DataLoader[T]):
    """Takes torch's arguments, and gives the same batches for any number of workers.

    Each `iter()` is the next epoch, or after `load_state_dict` the rest of the saved one.
    """

    # A `Run` looks after them all. They are in order, since a notebook may still hold older twins.
    alive: ClassVar[WeakKeyDictionary["DataLoader[Any]", None]] = WeakKeyDictionary()

    def __init__(
        self,
        dataset: Any,
        *arguments: Any,
        seed: int | None = None,
        across_ranks: bool = True,
        **options: Any,
    ):
        """With `across_ranks`, all ranks loop over a stream together, and divide it if need be."""
        super().__init__(dataset, *arguments, **options)
        if seed is None:  # drawn, or two loaders would shuffle alike, as would one made each epoch
            seed = int(torch.randint(2**62, (), generator=self.generator, device="cpu"))
        self.seed = int(seed)
        self.supervisor: Supervisor = Unguarded()  # `Run.steps` puts its guard here
        # A sampler's generators keep seeds of their own: ranks rely on those being alike, or not.
        self._sampler_generators = cpu_generators(self._index_sampler)
        self._sampler_seeds = [next_seed(each) for each in self._sampler_generators]
        is_stream = isinstance(dataset, data.IterableDataset)
        self.lanes = Lanes(self.num_workers, Ranks(across_ranks)) if is_stream else None
        self._epoch = self._batches = self._sampled_epochs = 0
        self._is_under_way = False
        self._iterators: WeakSet[Generator[Batch, None, None]] = WeakSet()
        self._idle: deque[RenewablePool] = deque()  # persistent workers, between two epochs
        util.Finalize(self, _close_all, [self._idle])
        self.alive[self] = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._is_under_way:
            self.end_epoch()
        self._is_under_way = True
        load = self._load_stream if self.lanes else self._load
        self._iterators.add(batches := load(self._epoch, self._batches))
        return map(unwrapped, batches)  # unlike a generator, it can go on after an exception

    def end_epoch(self) -> None:
        """Give up the rest of the epoch, also of one that `load_state_dict` has brought back."""
        if self._is_under_way or self._batches:
            self._epoch, self._batches, self._is_under_way = self._epoch + 1, 0, False

    def state_dict(self) -> dict[str, Any]:
        seeds = {"seed": self.seed, "sampler_seeds": list(self._sampler_seeds)}
        stream = {"stream": self.lanes.state_dict()} if self.lanes else {}
        return {"epoch": self._epoch, "batches": self._batches, **seeds, **self._sizes(), **stream}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, size in self._sizes().items():
            if state[name] != size:
                raise UserError(
                    f"The loader's state was saved with {name}={state[name]}, and it has {size} "
                    "now. Undo that, or start without the state."
                )
        self.seed, self._sampler_seeds = state["seed"], list(state["sampler_seeds"])
        self._epoch, self._batches, self._is_under_way = state["epoch"], state["batches"], False
        if self.lanes:
            self.lanes.load_state_dict(state["stream"])

    def close(self) -> None:
        """End the workers now, and not only when the loader is dropped."""
        for batches in list(self._iterators):
            batches.close()
        _close_all(self._idle)

    def _sizes(self) -> dict[str, int | None]:
        dataset: Any = self.dataset
        samples = len(dataset) if hasattr(dataset, "__len__") else None
        batch_size = getattr(self.batch_sampler, "batch_size", None)
        return {"samples": samples, "batch_size": batch_size and int(batch_size)}

    def _load(self, epoch: int, start: int) -> Generator[Batch, None, None]:
        pool = self._idle.pop() if self._idle else self._start_workers()
        may_keep = False
        try:
            pool.hand_to(self.supervisor)
            requests = islice(self._requests(epoch), start, None)
            for done, batch in enumerate(pool.map(requests), start + 1):
                self._epoch, self._batches, self._is_under_way = epoch, done, True
                yield batch
            self._epoch, self._batches, self._is_under_way = epoch + 1, 0, False
            may_keep = True
        except GeneratorExit:  # the caller has left the loop, and the workers are sound
            may_keep = True
        finally:
            if may_keep and self.persistent_workers and not self._idle:
                self._idle.append(pool)
            else:
                pool.close()

    def _load_stream(self, epoch: int, done: int) -> Generator[Batch, None, None]:
        """Its workers have a place in the stream, so new ones start from the last batch given."""
        assert self.lanes
        if not done:
            self.lanes.start_over()
        while True:
            start = done
            with closing(self._start_workers()) as pool:
                self.supervisor.watch(pool.current)
                try:
                    for batch in self.lanes.batches(pool, self.seed, epoch):
                        done += 1
                        self._epoch, self._batches, self._is_under_way = epoch, done, True
                        yield batch
                    break
                except GeneratorExit:  # maybe as Python exits, when the name below is already gone
                    return
                except WorkerKilled as loss:
                    if self.lanes.has_ranks:  # the others would not come along
                        raise
                    self.supervisor.approve(loss, done - start, {} if done > start else None)
        self._epoch, self._batches, self._is_under_way = epoch + 1, 0, False
        self.lanes.start_over()

    def _requests(self, epoch: int) -> Iterator[tuple[int, int, Any]]:
        """A seed, a number and the indices for each batch."""
        # A sampler may count its passes, or shuffle a list in place, as each of them begins.
        for missed in range(self._sampled_epochs, epoch):
            next(self._sample(missed), None)
        self._sampled_epochs = max(self._sampled_epochs, epoch + 1)
        for number, indices in enumerate(self._sample(epoch)):
            if number == 0:  # ranks that share a seed differ in their indices
                seed = mixed(self.seed, epoch, self._sizes()["samples"], indices)
            yield seed, number, indices

    def _sample(self, epoch: int) -> Iterator[Any]:
        """Each draw is seeded on its own, since the caller's code runs between two of them."""
        global_seed, *own_seeds = (mixed(each, epoch) for each in (self.seed, *self._sampler_seeds))
        for number in count():
            with like_a_worker(self._sampler_generators):
                seed_position(global_seed, number)
                for generator, seed in zip(self._sampler_generators, own_seeds, strict=False):
                    reseed([generator], np.random.default_rng([seed, number]))
                if number == 0:
                    sampler = iter(self._index_sampler)
                drawn = list(islice(sampler, 1))
            if not drawn:
                return
            yield copy(drawn[0])  # a batch sampler may refill one list

    def _start_workers(self) -> RenewablePool:
        parts = self.dataset, self.collate_fn, self._auto_collation, self.worker_init_fn
        sizes = self.batch_size or 1, self.drop_last
        fetcher = StreamFetcher(*parts, *sizes) if self.lanes else Fetcher(*parts)
        context = self.multiprocessing_context
        method = context.get_start_method() if context else get_start_method(allow_none=True)
        workers = WorkerSettings(
            self.num_workers,
            self.prefetch_factor or 2,
            method or get_all_start_methods()[0],
            fetcher.start_worker,
            freezes_gc=False,  # the caller's garbage would stay, and a dropped loader with it
        )
        device = torch.accelerator.current_accelerator(True) if self.pin_memory else None
        pinner = None
        if device and gpu.is_gpu(device):
            pinner = Pinner(torch.device(device.type, gpu.current() or 0))
        supervisor = None if self.lanes else self.supervisor
        return RenewablePool(fetcher, workers, self.timeout or math.inf, pinner, supervisor)


def _close_all(pools: deque[RenewablePool]) -> None:
    while pools:
        pools.pop().close()
