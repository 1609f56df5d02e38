"""How many workers a loader gets, and how they start."""

import multiprocessing
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from torch import distributed

from leanloop.memory.machine import free_shared_memory, usable_cores
from leanloop.memory.sizes import MIB, format_size
from leanloop.memory.terms import term
from leanloop.system.console import log
from leanloop.system.errors import UserError

# Assumed for each rank: a segment of 9.6 MB to send and one to receive, on each of two channels.
NCCL_SHARED_MEMORY = 40 * MIB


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
    if (free := free_shared_memory()) is None:
        return workers
    room = max(0, free - _left_for_nccl(ranks))
    while workers.batches_in_flight * batch_bytes * ranks > 0.9 * room:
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
        nccl = _left_for_nccl(ranks)
        beside = f" beside NCCL's {format_size(nccl)}" if nccl else ""
        log.warning(
            f"The batches in flight need {format_size(needed)}{beside}, more than /dev/shm has, "
            f"so this run uses {term('num_workers')}={workers.count} {term('prefetch_factor')}="
            f"{workers.prefetch}. To keep yours, give Docker "
            f"--shm-size={int((needed * 1.25 + nccl) / MIB) + 16}m."
        )
    return workers


def _left_for_nccl(ranks: int) -> int:
    """NCCL takes its share at the first exchange, which comes after the workers are chosen."""
    has_group = ranks > 1 and distributed.is_available() and distributed.is_initialized()
    return ranks * NCCL_SHARED_MEMORY if has_group and "nccl" in distributed.get_backend() else 0
