"""Batches of any split of any data, from workers or from this process."""

from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch

from leanloop.data.batch import Batch, BatchMaker, Request
from leanloop.data.order import Balanced
from leanloop.data.pinning import Pinner
from leanloop.data.renewal import RenewablePool, Supervisor
from leanloop.data.sampler import Shuffled
from leanloop.data.skipped import SkipLog
from leanloop.data.source import Data, SupportsIsReady, SupportsLabels
from leanloop.data.workers import WorkerSettings
from leanloop.system.errors import UserError

CPU = torch.device("cpu")


class Loader:
    """Serves any positions of any split. Close it to end its workers."""

    def __init__(
        self,
        data: Data,
        seed: int,
        skips: SkipLog,
        workers: WorkerSettings,
        *,
        balanced: bool,
        timeout: float,
        pinner: Pinner | None,
        supervisor: Supervisor | None,
    ) -> None:
        self.data, self._skips, self.workers, self._pinner = data, skips, workers, pinner
        self.example = first_sample(data, seed)
        maker = BatchMaker(data, seed, _choose_order(data, seed, balanced))
        self.pool = RenewablePool(maker, workers, timeout, pinner, supervisor)

    @property
    def pinned(self) -> bool:
        return bool(self._pinner and self._pinner.works)

    def batches(
        self, split: str, positions: Iterable[range], on_wait: Callable[[], None] = lambda: None
    ) -> Iterator[Batch]:
        """A batch for each range. Unreadable samples make it shorter; none takes their place."""
        source, requests = self.data.splits[split], (Request(split, span) for span in positions)
        # Sending a finished sample from a worker costs several times what copying it here does.
        is_ready = isinstance(source, SupportsIsReady) and source.is_ready
        pool = self.pool
        for batch in pool.current.map_here(requests) if is_ready else pool.map(requests, on_wait):
            if batch.error:
                raise batch.error
            if batch.bookmark:  # for the checkpoint, and for workers that replace these
                self.data.streams[split].bookmark = batch.bookmark
            self._skips.review(batch, split, len(source))
            yield batch

    def close(self) -> None:
        self.pool.close()


def first_sample(data: Data, seed: int) -> Batch:
    """A batch of one, loaded here, to learn a sample's shape before any worker starts."""
    if data.example:
        return cast(Batch, data.example)
    split = next(iter(data.splits))
    maker = BatchMaker(data, seed, int)
    size = len(data.splits[split])
    for position in range(0, size, max(1, size // 50)):
        batch = maker[Request(split, range(position, position + 1))]
        if batch.error:
            raise batch.error
        if batch.size:
            break
    data.example = batch
    return batch


def _choose_order(data: Data, seed: int, balanced: bool) -> Callable[[int], int]:
    if "train" in data.streams:
        if balanced:
            raise UserError("A stream comes in its own order, so set loader.balanced to false.")
        return int
    source = data.splits.get("train")
    if source is None or not balanced:
        return Shuffled(len(source or ()), seed)
    if not hasattr(source, "labels"):  # isinstance() would miss a wrapper's __getattr__
        raise UserError("loader.balanced needs a source with a labels() method. Set it to false.")
    return Balanced(cast(SupportsLabels, source).labels(), seed)
