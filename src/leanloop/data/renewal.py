"""Workers hold no state, so when they are killed, new ones go on from the same position."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

from torch.utils.data import Dataset

from leanloop.data.pool import WorkerKilled, WorkerPool
from leanloop.data.workers import WorkerSettings
from leanloop.memory.allocator import release_freed_memory
from leanloop.memory.terms import term
from leanloop.system.console import log
from leanloop.system.errors import OutOfMemory


class Supervisor(Protocol):
    def watch(self, pool: WorkerPool) -> None:
        """Called before each set of workers starts, and maybe again while they work."""

    def approve(self, loss: WorkerKilled, batches: int, changes: dict[str, int] | None) -> None:
        """Return to have the workers replaced, or raise.

        `batches` is how many the killed workers delivered. `changes` are the settings for the new
        ones, or None if new ones would be of no use.
        """


class Unguarded:
    """The `Supervisor` outside a run: it kills no workers, and has killed ones replaced."""

    def watch(self, pool: WorkerPool) -> None:
        pass

    def approve(self, loss: WorkerKilled, batches: int, changes: dict[str, int] | None) -> None:
        if changes is None:
            raise OutOfMemory(
                f"{loss} One worker alone cannot make the next batch either. Look for a sample "
                f"that is too large, with {term('num_workers')}=0, or lower batch_size."
            ) from None
        settings = "".join(f", with {name}={value}" for name, value in changes.items())
        log.warning(f"{loss} New workers go on from the same position{settings}.")


class RenewablePool:
    """A `WorkerPool` that outlasts its workers. Without a supervisor it is an ordinary one."""

    def __init__(
        self,
        dataset: Dataset[Any],
        workers: WorkerSettings,
        timeout: float,
        pin: Callable[[Any], Any] | None = None,
        supervisor: Supervisor | None = None,
    ) -> None:
        self._make = partial(WorkerPool, dataset, timeout=timeout, pin=pin)
        self._supervisor, self._is_first = supervisor, True
        self._start(workers)

    def map(
        self, requests: Iterable[Any], on_wait: Callable[[], None] = lambda: None
    ) -> Iterator[Any]:
        """`dataset[request]` for each, in order. A new call abandons the one before."""
        unasked = iter(requests)
        unanswered: deque[Any] = deque()

        def noting(request: Any) -> Any:
            unanswered.append(request)
            return request

        while True:
            try:
                again = list(unanswered)
                for result in self.current.map(chain(again, map(noting, unasked)), on_wait):
                    unanswered.popleft()
                    self._batches += 1
                    yield result
                return
            except GeneratorExit:  # maybe as Python exits, when the name below is already gone
                return
            except WorkerKilled as loss:
                self._replace(loss)

    def hand_to(self, supervisor: Supervisor) -> None:
        """For workers that started before a run did."""
        self._supervisor = supervisor
        supervisor.watch(self.current)

    def close(self) -> None:
        self.current.close()

    def _start(self, workers: WorkerSettings) -> None:
        self._workers, self._batches, self.current = workers, 0, self._make(workers)
        if self._supervisor:
            self._supervisor.watch(self.current)
        self.current.start()

    def _replace(self, loss: WorkerKilled) -> None:
        self.current.close()
        if not self._supervisor:
            raise loss
        workers, changes = self._workers, {}
        if self._batches < workers.batches_in_flight:  # the same number would not get far either
            if workers.count > 1:
                workers = replace(workers, count=workers.count // 2)
                changes = {term("num_workers"): workers.count}
            elif workers.prefetch > 1:
                workers = replace(workers, prefetch=1)
                changes = {term("prefetch_factor"): 1}
        is_stuck = not (self._batches or changes or self._is_first)
        self._supervisor.approve(loss, self._batches, None if is_stuck else changes)
        self._is_first = False
        release_freed_memory()  # forked workers keep an old copy of each page that we then write
        self._start(workers)
