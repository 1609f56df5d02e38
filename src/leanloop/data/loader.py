"""From settings to batches."""

import multiprocessing
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from leanloop.config import Config
from leanloop.console import log
from leanloop.data.batch import Batch, BatchMaker, Request
from leanloop.data.generated import open_stream
from leanloop.data.order import Balanced, Shuffled, StepPlan
from leanloop.data.skipped import SkipLog
from leanloop.data.source import Data, Machine
from leanloop.data.workers import WorkerPool, WorkerSettings, fit_shared_memory, wanted_crew
from leanloop.errors import UserError
from leanloop.images.folder import open_folder
from leanloop.memory.sizes import MIB, format_size
from leanloop.plugins import locate

CPU = torch.device("cpu")
ALONE = Machine()


def open_data(cfg: Config, machine: Machine = ALONE) -> Data:
    built_in = {"folder": open_folder, "stream": open_stream}
    data: Data = locate("data.source", cfg.data.source, built_in)(cfg, machine)
    return data


def plan_steps(cfg: Config, data: Data, rank: int = 0, world_size: int = 1) -> StepPlan:
    return StepPlan(
        len(data.splits["train"]),
        cfg.loader.batch_size,
        cfg.trainer.accumulate_steps,
        by_epoch=cfg.loader.sampling == "epoch",
        rank=rank,
        world_size=world_size,
    )


def first_sample(cfg: Config, data: Data) -> Batch:
    """A batch of one, loaded here, to learn a sample's shape before any worker starts."""
    split = next(iter(data.splits))
    maker = BatchMaker(data, cfg.seed, int)
    size = len(data.splits[split])
    for position in range(0, size, max(1, size // 50)):
        batch = maker[Request(split, range(position, position + 1))]
        if batch.error:
            raise batch.error
        if batch.size:
            break
    return batch


def bytes_in(batch: Batch) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(batch.data) if isinstance(leaf, Tensor))


class Loader:
    """Serves any positions of any split. Close it to end its workers."""

    def __init__(
        self,
        cfg: Config,
        data: Data,
        device: torch.device = CPU,
        machine: Machine = ALONE,
        skipped_list: Path | None = None,
    ) -> None:
        self._data = data
        self._skips = SkipLog(cfg.data, skipped_list)
        self.example = first_sample(cfg, data)
        self.crew = _choose_crew(cfg, bytes_in(self.example) * cfg.loader.batch_size, machine.ranks)
        _warn_of_copies(cfg, data, self.crew)
        self.pinned = _choose_pinning(cfg.loader.pin_memory, device)
        self._maker = BatchMaker(data, cfg.seed, _choose_order(cfg, data))
        self.pool = WorkerPool(self._maker, self.crew, self.pinned, cfg.loader.timeout)

    def batches(self, split: str, positions: Iterable[range]) -> Iterator[Batch]:
        """A batch for each range. Unreadable samples make it shorter; none takes their place."""
        source, requests = self._data.splits[split], (Request(split, span) for span in positions)
        # Sending a finished sample from a worker costs several times what copying it here does.
        is_ready = getattr(source, "is_ready", False)
        for batch in map(self._make_here, requests) if is_ready else self.pool.map(requests):
            if batch.error:
                raise batch.error
            self._skips.review(batch, split, len(source))
            yield batch

    def close(self) -> None:
        self.pool.close()

    def _make_here(self, request: Request) -> Batch:
        batch = self._maker[request]
        return batch.pin_memory() if self.pinned else batch


def _choose_order(cfg: Config, data: Data) -> Shuffled | Balanced:
    source = data.splits.get("train")
    if source is None or not cfg.loader.balanced:
        return Shuffled(len(source or ()), cfg.seed)
    if not hasattr(source, "labels"):
        raise UserError("loader.balanced needs a source with a labels() method. Set it to false.")
    return Balanced(source.labels(), cfg.seed)


def _choose_crew(cfg: Config, batch_bytes: int, ranks: int) -> WorkerSettings:
    wanted = wanted_crew(cfg.loader, ranks)
    if wanted.start_method not in multiprocessing.get_all_start_methods():
        raise UserError(f"This system cannot {wanted.start_method}. Use loader.start_method=spawn.")
    crew = fit_shared_memory(wanted, batch_bytes, ranks)
    if crew != wanted:
        needed = wanted.batches_in_flight * batch_bytes * ranks
        log.warning(
            f"The batches in flight need {format_size(needed)}, more than /dev/shm has, so this "
            f"run uses loader.num_workers={crew.workers} loader.prefetch_factor={crew.prefetch}. "
            f"To keep yours, give Docker --shm-size={int(needed * 1.25 / MIB) + 16}m."
        )
    return crew


def _warn_of_copies(cfg: Config, data: Data, crew: WorkerSettings) -> None:
    each = sum(index.copy_per_worker(crew.start_method == "fork") for index in data.indexes)
    if each * crew.workers > 50 * MIB:
        log.warning(
            f"With data.storage={cfg.data.storage} and {crew.start_method}, each worker copies the "
            f"index: about {format_size(each)} each, {format_size(each * crew.workers)} in all. "
            "Use data.storage=mmap."
        )


def _choose_pinning(wanted: str | bool, device: torch.device) -> bool:
    """`device` is already current, so that pinning opens no context on a full GPU 0."""
    if device.type != "cuda" or not wanted:
        if wanted is True:
            log.warning(f"loader.pin_memory=true does nothing on {device.type}, so it is off.")
        return False
    Batch.pinning_failed.clear()
    Batch(torch.zeros(1)).pin_memory()
    return not Batch.pinning_failed.is_set()
