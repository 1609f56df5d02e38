"""Batches of any split of any data, from workers or from this process."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch.utils._pytree import tree_map_only

from leanloop.config import LoaderConfig
from leanloop.console import log
from leanloop.data.batch import Batch, BatchMaker, Request
from leanloop.data.order import Balanced
from leanloop.data.renewal import RenewablePool, Supervisor
from leanloop.data.sampler import Shuffled
from leanloop.data.skipped import SkipLog
from leanloop.data.source import Data, SupportsIsReady, SupportsLabels
from leanloop.data.workers import choose_workers
from leanloop.errors import UserError, first_line
from leanloop.memory import gpu
from leanloop.memory.sizes import MIB, format_size

CPU = torch.device("cpu")


class Loader:
    """Serves any positions of any split. Close it to end its workers."""

    def __init__(
        self,
        cfg: LoaderConfig,
        data: Data,
        seed: int,
        skips: SkipLog,
        device: torch.device = CPU,
        ranks_on_machine: int = 1,
        supervisor: Supervisor | None = None,
    ) -> None:
        self._data, self._skips, self._device = data, skips, device
        self.example = first_sample(data, seed)
        self.workers = choose_workers(cfg, self.example.nbytes * cfg.batch_size, ranks_on_machine)
        self._warn_of_copies()
        self.pinned = bool(cfg.pin_memory) and gpu.is_gpu(device)
        if cfg.pin_memory is True and not self.pinned:
            log.warning(f"loader.pin_memory=true does nothing on {device.type}, so it is off.")
        self._pin(Batch(torch.zeros(1)))  # finds out now whether pinning works
        self._maker = BatchMaker(data, seed, _choose_order(data, seed, cfg.balanced))
        pin = self._pin if self.pinned else None
        self.pool = RenewablePool(self._maker, self.workers, cfg.timeout, pin, supervisor)

    def batches(
        self, split: str, positions: Iterable[range], on_wait: Callable[[], None] = lambda: None
    ) -> Iterator[Batch]:
        """A batch for each range. Unreadable samples make it shorter; none takes their place."""
        source, requests = self._data.splits[split], (Request(split, span) for span in positions)
        # Sending a finished sample from a worker costs several times what copying it here does.
        is_ready = isinstance(source, SupportsIsReady) and source.is_ready
        pool = self.pool
        for batch in pool.current.map_here(requests) if is_ready else pool.map(requests, on_wait):
            if batch.error:
                raise batch.error
            self._skips.review(batch, split, len(source))
            yield batch

    def resolved(self) -> dict[str, Any]:
        """What the `auto` settings came to."""
        return {
            "loader.num_workers": self.workers.count,
            "loader.prefetch_factor": self.workers.prefetch,
            "loader.start_method": self.workers.start_method,
            "loader.pin_memory": self.pinned,
        }

    def close(self) -> None:
        self.pool.close()

    def _pin(self, batch: Batch) -> Batch:
        try:
            if self.pinned:
                # Each thread has its own current GPU, and pinning opens a context on that one.
                with torch.accelerator.device_index(self._device.index):
                    batch.data = tree_map_only(torch.Tensor, torch.Tensor.pin_memory, batch.data)
        except Exception as error:
            self.pinned = False
            log.warning(
                f"Pinning memory failed ({first_line(error)}), so the run goes on without "
                "it. loader.pin_memory=false skips the attempt."
            )
        return batch

    def _warn_of_copies(self) -> None:
        indexes, count, method = self._data.indexes, self.workers.count, self.workers.start_method
        each = sum(index.copy_per_worker(method == "fork") for index in indexes)
        if each * count > 50 * MIB:
            log.warning(
                f"With data.storage={indexes[0].storage} and {method}, each worker copies the "
                f"index: about {format_size(each)} each, {format_size(each * count)} in all. "
                "Use data.storage=mmap."
            )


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


def _choose_order(data: Data, seed: int, balanced: bool) -> Shuffled | Balanced:
    source = data.splits.get("train")
    if source is None or not balanced:
        return Shuffled(len(source or ()), seed)
    if not hasattr(source, "labels"):  # isinstance() would miss a wrapper's __getattr__
        raise UserError("loader.balanced needs a source with a labels() method. Set it to false.")
    return Balanced(cast(SupportsLabels, source).labels(), seed)
