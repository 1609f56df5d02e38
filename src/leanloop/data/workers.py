"""How many workers a loader gets, and how they start."""

import multiprocessing
import sys
from dataclasses import dataclass, replace

from leanloop.config import LoaderConfig
from leanloop.console import log
from leanloop.errors import UserError
from leanloop.memory.machine import free_shared_memory, usable_cores
from leanloop.memory.sizes import MIB, format_size


@dataclass(frozen=True)
class WorkerSettings:
    count: int
    prefetch: int
    start_method: str

    @property
    def batches_in_flight(self) -> int:
        """Those prefetched, the one being trained on, and the one received after it."""
        return self.count * self.prefetch + 2 if self.count else 0


def wanted_workers(cfg: LoaderConfig, ranks: int = 1) -> WorkerSettings:
    count, method = cfg.num_workers, cfg.start_method
    if count == "auto":
        count = min(8, max(1, usable_cores() // ranks))
    if method == "auto":
        method = "fork" if sys.platform == "linux" else "spawn"
    return WorkerSettings(count, cfg.prefetch_factor, method)


def fit_shared_memory(workers: WorkerSettings, batch_bytes: int, ranks: int = 1) -> WorkerSettings:
    """Lower the prefetch, and then the worker count, until the batches in flight fit /dev/shm."""
    room = free_shared_memory()
    while room is not None and workers.batches_in_flight * batch_bytes * ranks > 0.9 * room:
        if workers.prefetch > 1:
            workers = replace(workers, prefetch=workers.prefetch - 1)
        else:
            workers = replace(workers, count=workers.count - 1)
    return workers


def choose_workers(cfg: LoaderConfig, batch_bytes: int, ranks: int) -> WorkerSettings:
    wanted = wanted_workers(cfg, ranks)
    if wanted.start_method not in multiprocessing.get_all_start_methods():
        raise UserError(f"This system cannot {wanted.start_method}. Use loader.start_method=spawn.")
    workers = fit_shared_memory(wanted, batch_bytes, ranks)
    if workers != wanted:
        needed = wanted.batches_in_flight * batch_bytes * ranks
        log.warning(
            f"The batches in flight need {format_size(needed)}, more than /dev/shm has, so this "
            f"run uses loader.num_workers={workers.count} loader.prefetch_factor={workers.prefetch}"
            f". To keep yours, give Docker --shm-size={int(needed * 1.25 / MIB) + 16}m."
        )
    return workers
