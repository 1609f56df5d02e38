"""The life of the DataLoader's worker processes: how many, how they start, and how they end."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from leanloop.config import LoaderConfig
from leanloop.errors import Failure, OutOfMemory
from leanloop.memory.machine import free_shared_memory, usable_cores
from leanloop.signals import STOP_SIGNALS


@dataclass(frozen=True)
class WorkerSettings:
    workers: int
    prefetch: int
    start_method: str

    @property
    def batches_in_flight(self) -> int:
        """Those prefetched, the one being trained on, and the one before it."""
        return self.workers * self.prefetch + 2 if self.workers else 0


def wanted_crew(loader: LoaderConfig, ranks: int) -> WorkerSettings:
    workers, method = loader.num_workers, loader.start_method
    if workers == "auto":
        workers = min(8, max(1, usable_cores() // ranks))
    if method == "auto":
        method = "fork" if sys.platform == "linux" else "spawn"
    return WorkerSettings(workers, loader.prefetch_factor, method)


def fit_shared_memory(crew: WorkerSettings, batch_bytes: int, ranks: int) -> WorkerSettings:
    """Lower the prefetch, and then the worker count, until the batches in flight fit /dev/shm."""
    room = free_shared_memory()
    while room is not None and crew.batches_in_flight * batch_bytes * ranks > 0.9 * room:
        if crew.prefetch > 1:
            crew = replace(crew, prefetch=crew.prefetch - 1)
        else:
            crew = replace(crew, workers=crew.workers - 1)
    return crew


class WorkerPool:
    """One set of workers that serves every split for the whole run.

    A second set for validation would double the processes, and forking it from a trainer in full
    flight would leave it holding old copies of the trainer's pages.
    """

    def __init__(
        self, dataset: Dataset[Any], crew: WorkerSettings, pin: bool, timeout: float
    ) -> None:
        self.on_wait: Callable[[], None] = lambda: None  # called each second without a batch
        self._requests = _Requests()
        self._timeout = timeout
        self._iterator: Any = None  # torch offers no public way to poll, name or end its workers
        options: dict[str, Any] = {}
        if crew.workers:
            context = multiprocessing.get_context(crew.start_method)
            if crew.start_method == "forkserver":  # workers then share one import of torch
                context.set_forkserver_preload(["leanloop.data.loader", "torchvision"])
            options = {
                "multiprocessing_context": context,
                "prefetch_factor": crew.prefetch,
                "persistent_workers": True,
                "worker_init_fn": _start_worker,
            }
        self._loader = _QuietLoader(
            dataset,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            num_workers=crew.workers,
            pin_memory=pin,
            generator=torch.Generator(),  # or each iter() would draw from the global one
            **options,
        )
        if crew.workers:
            with _starting_workers(crew.start_method):
                self._iterator = iter(self._loader)
            # torch looks for dead workers only when its timeout runs out, so poll with a short one.
            self._iterator._timeout = 1
            self._iterator._get_data = partial(self._receive, self._iterator._get_data)

    def map(self, requests: Iterable[Any]) -> Iterator[Any]:
        """`dataset[request]` for each, in order. A new call abandons the one before."""
        self._requests.pending = requests
        yield from self._loader

    @property
    def pids(self) -> list[int]:
        return [] if self._iterator is None else [w.pid for w in self._iterator._workers]

    def close(self) -> None:
        """Workers hold nothing worth keeping, and a hung one would not leave when asked."""
        iterator, self._iterator = self._iterator, None
        if iterator is not None:
            if pinner := getattr(iterator, "_pin_memory_thread", None):
                iterator._pin_memory_thread_done_event.set()  # it would trip over a dead worker
                iterator._worker_result_queue.put((None, None))
                pinner.join(timeout=10)
            # Our own event: a killed worker may have died holding the shared one's lock.
            iterator._workers_done_event = threading.Event()
            # Unregistered first, or torch would report these deaths as failures.
            torch._C._remove_worker_pids(id(iterator))
            iterator._worker_pids_set = False
            for worker in iterator._workers:
                worker.kill()
            iterator._shutdown_workers()

    def _receive(self, get: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return get()
            except (RuntimeError, OSError, EOFError) as error:
                timed_out = str(error).startswith("DataLoader timed out")
                time.sleep(0 if timed_out else 0.5)  # a connection breaks before the exit shows
                self._raise_if_one_died()
                if not timed_out:
                    raise
            self.on_wait()
            if time.monotonic() >= deadline:
                number = self._iterator._rcvd_idx % len(self._iterator._workers)
                raise Failure(
                    f"Worker {number} (pid {self._iterator._workers[number].pid}) hung: no batch "
                    f"for {self._timeout:g} s. Check the storage, or raise loader.timeout."
                )

    def _raise_if_one_died(self) -> None:
        for number, worker in enumerate(self._iterator._workers):
            name = f"Worker {number} (pid {worker.pid})"
            if worker.exitcode == -9:
                raise OutOfMemory(
                    f"{name} was killed, most likely for memory. Lower loader.num_workers, and use "
                    "data.storage=mmap."
                ) from None
            if worker.exitcode is not None:
                raise Failure(
                    f"{name} died with status {worker.exitcode}. loader.num_workers=0 shows why."
                ) from None


class _QuietLoader(DataLoader[Any]):
    def check_worker_number_rationality(self) -> None:
        """More workers than cores is a choice, which the memory log shows the cost of."""


class _Requests:
    """A sampler whose content changes between passes."""

    pending: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pending)


def _unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def _starting_workers(start_method: str) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    # Schedulers signal the whole process group, and the workers must last until the save.
    # They inherit this mask, which covers the time before they can ignore anything themselves.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if start_method != "fork":
        resource_tracker.ensure_running()  # which unblocks some of them
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    on_child_exit = signal.getsignal(signal.SIGCHLD)
    gc.freeze()  # or a worker's first full collection would copy every page of Python objects
    try:
        yield
    finally:
        gc.unfreeze()
        if threading.current_thread() is threading.main_thread():
            # torch's handler would raise a worker's death at any line, even inside a save.
            signal.signal(signal.SIGCHLD, on_child_exit)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_worker(number: int) -> None:
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
