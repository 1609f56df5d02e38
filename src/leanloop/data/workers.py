"""How many workers a loader gets, and how they start."""

import multiprocessing
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from leanloop.memory.machine import free_shared_memory, usable_cores
from leanloop.memory.sizes import MIB, format_size
from leanloop.memory.terms import term
from leanloop.system.console import log
from leanloop.system.errors import UserError


@dataclass(frozen=True)
class WorkerSettings:
    count: int
    prefetch: int
    start_method: str
    on_start: Callable[[int], None] | None = None  # called in each worker, with its number
    freezes_gc: bool = True  # in this process too, for as long as forked workers live

    @property
    def batches_in_flight(self) -> int:
        """Those prefetched, the one being trained on, and the one received after it."""
        return self.count * self.prefetch + 2 if self.count else 0


def wanted_workers(
    count: int | Literal["auto"], prefetch: int, start_method: str, ranks: int = 1
) -> WorkerSettings:
    if count == "auto":
        count = min(8, max(1, usable_cores() // ranks))
    if start_method == "auto":
        start_method = "fork" if sys.platform == "linux" else "spawn"
    return WorkerSettings(count, prefetch, start_method)


def fit_shared_memory(workers: WorkerSettings, batch_bytes: int, ranks: int = 1) -> WorkerSettings:
    """Lower the prefetch, and then the worker count, until the batches in flight fit /dev/shm."""
    room = free_shared_memory()
    while room is not None and workers.batches_in_flight * batch_bytes * ranks > 0.9 * room:
        if workers.prefetch > 1:
            workers = replace(workers, prefetch=workers.prefetch - 1)
        else:
            workers = replace(workers, count=workers.count - 1)
    return workers


def choose_workers(wanted: WorkerSettings, batch_bytes: int, ranks: int = 1) -> WorkerSettings:
    if wanted.start_method not in multiprocessing.get_all_start_methods():
        raise UserError(
            f"This system cannot {wanted.start_method}. Use {term('multiprocessing_context')}=spawn."
        )
    workers = fit_shared_memory(wanted, batch_bytes, ranks)
    if workers != wanted:
        needed = wanted.batches_in_flight * batch_bytes * ranks
        log.warning(
            f"The batches in flight need {format_size(needed)}, more than /dev/shm has, so this "
            f"run uses {term('num_workers')}={workers.count} {term('prefetch_factor')}="
            f"{workers.prefetch}. To keep yours, give Docker "
            f"--shm-size={int(needed * 1.25 / MIB) + 16}m."
        )
    return workers
