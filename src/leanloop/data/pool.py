"""A DataLoader whose workers serve every split, and can neither hang a run nor outlive it."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from multiprocessing import connection, resource_tracker, util
from multiprocessing.context import BaseContext
from queue import SimpleQueue
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import signal_handling

from leanloop.data.workers import WorkerSettings
from leanloop.memory import bounds
from leanloop.memory.buffers import OverBudget
from leanloop.memory.terms import term
from leanloop.system.errors import Failure, OutOfMemory, UserError, first_line, users_line
from leanloop.system.patching import patched
from leanloop.system.signals import STOP_SIGNALS, outlast_stop_signals, postponing_stop_signals

POLL_SECONDS = 0.2
_PRELOADED = ("leanloop.data.", "leanloop.vision.images.")


class WorkerKilled(OutOfMemory):
    pass


class WorkerPool:
    """One set of workers for the whole run.

    A second set for validation would double the processes, and forking it in the middle of
    training would leave it holding old copies of the trainer's pages.

    Batches are received on a thread, because a worker that dies or hangs half way through a
    message blocks its reader for good. That thread stays one batch ahead, and does the pinning.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        workers: WorkerSettings,
        timeout: float,
        pin: Callable[[Any], Any] | None = None,
    ) -> None:
        self._dataset, self._workers, self._timeout, self._pin = dataset, workers, timeout, pin
        self._freezes = workers.freezes_gc and workers.count > 0 and workers.start_method == "fork"
        self._owner = os.getpid()
        self._requests = _Requests()
        self._context = _RecordingContext(workers.start_method)
        self._orders: SimpleQueue[tuple[Iterator[Any], Future[Any]] | None] = SimpleQueue()
        self._receiver = threading.Thread(target=self._receive, name="batches", daemon=True)
        self._loader: Iterable[Any] = ()
        # Workers ignore SIGTERM, so Python would wait at exit for those of an unclosed pool.
        util.Finalize(self, self._context.end, exitpriority=0)

    def start(self) -> Self:
        workers = self._workers
        if not workers.count:
            return self
        util.get_temp_dir()  # workers then use ours, and a killed one leaves no folder behind
        self._loader = _QuietLoader(
            _Bounded(self._dataset),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            num_workers=workers.count,
            multiprocessing_context=self._context,
            prefetch_factor=workers.prefetch,
            persistent_workers=True,
            worker_init_fn=partial(_start_worker, workers.on_start, bounds.room_in_bound()),
            generator=torch.Generator(),  # or each iter() would draw from the global generator
        )
        try:
            if self._freezes:
                # A full collection here would leave the workers with old copies of every page of
                # Python objects. So those alive now are set aside until `close`.
                gc.collect()
                gc.freeze()
            # Python would swallow an exception that a signal raises in the middle of a fork.
            with (
                postponing_stop_signals(),
                _starting_workers(workers.start_method),
                bounds.lifted(),
            ):
                _start_unwatched(self._loader)
                self._receiver.start()
            # `close` needs every writer gone, so another loader's workers must not keep this one.
            util.register_after_fork(self._context.queues[0]._writer, lambda end: end.close())
        except BaseException as error:  # a signal, say
            self.close()
            if isinstance(error, Exception) and "pickle" in str(error):
                raise UserError(
                    f"The data cannot be sent to a worker ({first_line(error)}). Use "
                    f"{term('multiprocessing_context')}=fork or {term('num_workers')}=0."
                ) from None
            raise
        return self

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._context.processes if process.pid]

    def map(
        self, requests: Iterable[Any], on_wait: Callable[[], None] = lambda: None
    ) -> Iterator[Any]:
        """`dataset[request]` for each, in order. A new call abandons the one before."""
        return self._from_workers(requests, on_wait) if self.pids else self.map_here(requests)

    def map_here(self, requests: Iterable[Any]) -> Iterator[Any]:
        """The same, without the workers."""
        return map(self._pin or _unchanged, map(partial(_load, self._dataset), requests))

    def kill(self) -> None:
        """From any thread. The wait for the next batch then raises `WorkerKilled`."""
        self._context.kill()

    def close(self) -> None:
        """Workers hold nothing worth keeping, and a hung one would not leave when asked."""
        # A generator that was left open gets here at exit, or in a forked copy of this process.
        if self._context.has_ended or os.getpid() != self._owner:
            return
        if self._freezes:
            gc.unfreeze()
        self._context.end()
        if not self._context.queues:
            return
        # The first queue carries the results. With no writer left, a blocked read of it ends.
        self._context.queues[0]._writer.close()
        self._orders.put(None)
        if self._receiver.is_alive():
            self._receiver.join(timeout=10)
        self._loader = ()
        self._context.queues.clear()

    def _from_workers(self, requests: Iterable[Any], on_wait: Callable[[], None]) -> Iterator[Any]:
        def results() -> Iterator[Any]:
            self._requests.pending = pending
            for result in self._loader:
                if isinstance(result, WorkerKilled):
                    raise result
                yield self._pin(result) if self._pin else result

        # Requests are drawn on this thread, since a sampler may use the global generators. torch
        # takes as many as it prefetches at the start, and then one for each batch.
        requests = iter(requests)
        pending = deque(islice(requests, self._workers.batches_in_flight))
        stream = results()
        ahead = self._order(stream)
        for number in count():
            if (result := self._wait(ahead, number, on_wait)) is None:
                return
            pending.extend(islice(requests, 1))
            ahead = self._order(stream)
            yield result

    def _order(self, stream: Iterator[Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._orders.put((stream, future))
        return future

    def _receive(self) -> None:
        if self._pin:
            torch.set_num_threads(1)  # as in torch's own pin thread, or copies would use every core
        for stream, future in iter(self._orders.get, None):
            try:
                future.set_result(next(stream, None))
            except Exception as error:
                future.set_exception(error)

    def _wait(self, future: Future[Any], number: int, on_wait: Callable[[], None]) -> Any:
        deadline, processes = time.monotonic() + self._timeout, self._context.processes
        while not wait([future], POLL_SECONDS).done:
            self._raise_if_one_died()
            if not self._receiver.is_alive():
                raise Failure(
                    f"The pin thread has died. {term('pin_memory')}={term('False')} does without it."
                    if self._pin
                    else f"The thread that receives batches has died. Try {term('num_workers')}=0."
                )
            on_wait()
            if time.monotonic() > deadline:
                number %= len(processes)  # the workers take turns
                raise Failure(
                    f"Worker {number} (pid {processes[number].pid}) hung: no batch for "
                    f"{self._timeout:g} s. Check the storage, or raise {term('timeout')}."
                )
        if future.exception():
            # A dying worker's connection breaks before its exit shows.
            if connection.wait([process.sentinel for process in processes], 0.5):
                time.sleep(POLL_SECONDS)
            self._raise_if_one_died()
        return future.result()

    def _raise_if_one_died(self) -> None:
        for number, process in enumerate(self._context.processes):
            name = f"Worker {number} (pid {process.pid})"
            if process.exitcode == -9:
                raise WorkerKilled(f"{name} was killed, most likely for memory.", "workers")
            if process.exitcode is not None:
                raise Failure(
                    f"{name} died with status {process.exitcode}. {term('num_workers')}=0 shows why."
                )


class _RecordingContext(BaseContext):
    """Keeps the processes and queues that a DataLoader makes, since it does not expose them."""

    def __init__(self, start_method: str) -> None:
        self._real: Any = multiprocessing.get_context(start_method)
        self.processes: list[Any] = []
        self.queues: list[Any] = []
        self.has_ended = False
        if start_method == "forkserver":  # workers then share one import of torch
            ours = [name for name in [*sys.modules] if name.startswith(_PRELOADED)]
            self._real.set_forkserver_preload([*ours, "torchvision"])

    def kill(self) -> None:
        for process in self.processes:
            if process.pid:
                process.kill()

    def end(self) -> None:
        self.kill()
        for process in self.processes:
            if process.pid:
                process.join()
        self.processes, self.has_ended = [], True

    def Process(self, **options: Any) -> Any:
        self.processes.append(self._real.Process(**options))
        return self.processes[-1]

    def Queue(self, maxsize: int = 0) -> Any:
        self.queues.append(self._real.Queue(maxsize))
        return self.queues[-1]

    def Event(self) -> Any:
        return _Flag(self._real.RawValue("b"))


class _Flag:
    """An event without a lock, since a killed worker may have died holding one."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    def set(self) -> None:
        self._shared.value = 1

    def is_set(self) -> bool:
        return bool(self._shared.value)


@dataclass
class _Bounded(Dataset[Any]):
    """A worker that runs out of memory is as good as killed: new or fewer ones may succeed."""

    dataset: Dataset[Any]
    loss: WorkerKilled | None = None

    def __getitem__(self, request: Any) -> Any:
        if self.loss:  # its bound is lifted, so it must not begin the requests that are queued
            return self.loss
        try:
            return _load(self.dataset, request)
        except Exception as error:
            if not (failure := bounds.failed_allocation(error)):
                raise
            bounds.lift()  # sending takes memory too
            why = f" {failure}" * isinstance(failure, OverBudget)
            message = f"A worker ran out of memory{users_line(failure)}.{why}"
            self.loss = WorkerKilled(message, "workers")
            return self.loss


def _load(dataset: Dataset[Any], request: Any) -> Any:
    return bounds.despite_the_bound(lambda: dataset[request])


class _QuietLoader(DataLoader[Any]):
    def check_worker_number_rationality(self) -> None:
        """More workers than cores is a choice, whose cost the memory log shows."""


class _Requests:
    """A sampler whose content changes between passes."""

    def __init__(self) -> None:
        self.pending: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        while self.pending:
            yield self.pending.popleft()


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
        resource_tracker.ensure_running()  # which unblocks some of the signals
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_unwatched(loader: Iterable[Any]) -> None:
    """torch's SIGCHLD handler would raise a worker's death at any line, even inside a save."""
    with patched(signal_handling, "_SIGCHLD_handler_set", True):
        batches: Any = iter(loader)
    signal_handling._remove_worker_pids(id(batches))  # another loader may have set the handler
    batches._worker_pids_set = False


def _start_worker(on_start: Callable[[int], None] | None, room: int | None, number: int) -> None:
    gc.freeze()  # or a full collection would copy every inherited page of Python objects
    outlast_stop_signals()
    if room is not None:
        bounds.Bound(os.getpid(), bounds.WORKER_THREADS).allow(room)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if on_start:
        on_start(number)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
