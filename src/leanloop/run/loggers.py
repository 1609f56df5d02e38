"""Handing a run's numbers to its trackers, in a way that none of them can stop or slow it."""

import inspect
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from queue import Full, Queue
from typing import Any, Protocol

from leanloop.memory import gpu
from leanloop.system.console import log
from leanloop.system.errors import UserError, first_line

PATIENCE_SECONDS = 20  # for the trackers to start, and again to send what is left at the end
LONGEST_QUEUE = 10_000


class Logger(Protocol):
    """Built on rank 0. It may ask for `run_dir` and `step`, which is 0 unless the run resumes.

    Only `log_metrics` is required.
    """

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        """Names are such as train/loss, val/accuracy and memory/workers_bytes."""

    def log_hyperparams(self, params: dict[str, Any]) -> None:
        """Every setting by its dotted key and without secrets, at each start."""

    def log_image(self, name: str, image: Any, step: int) -> None:
        """A float tensor from 0 to 1, channels first."""

    def finalize(self, status: str) -> None:
        """With the status that summary.json has."""


def makers_for(loggers: Iterable[Any], **known: Any) -> dict[str, Callable[[], Logger]]:
    """Each is a logger, or a class or a function that makes one from some of what is `known`."""

    def make(logger: Any) -> Any:
        if hasattr(logger, "log_metrics") and not isinstance(logger, type):
            return logger
        takes = inspect.signature(logger).parameters
        return logger(**{name: value for name, value in known.items() if name in takes})

    return {f"loggers[{n}]": partial(make, logger) for n, logger in enumerate(loggers)}


class Loggers:
    def __init__(self, makers: Mapping[str, Callable[[], Logger]], params: dict[str, Any]) -> None:
        self._lines = [_Line(name, make) for name, make in makers.items()]
        self.send("log_hyperparams", params)
        self._wait("is slow to start")

    def send(self, method: str, *arguments: Any) -> None:
        for line in self._lines:
            line.card = gpu.current()
            with suppress(Full):  # a tracker that hangs must not fill the memory
                line.calls.put_nowait((method, arguments))

    def close(self, status: str) -> None:
        self.send("finalize", status)
        self._wait("has not sent everything")
        self._lines = []

    def _wait(self, complaint: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        for line in self._lines:
            while line.calls.unfinished_tasks and time.monotonic() < deadline:
                time.sleep(0.01)
            if line.calls.unfinished_tasks:
                log.warning(f"{line.name} {complaint}. The run directory has every number.")


class _Line:
    """One logger on a thread of its own."""

    def __init__(self, name: str, make: Callable[[], Logger]) -> None:
        self.name, self._has_failed = name, False
        self.card = gpu.current()  # the run's, for a logger that asks CUDA something
        self.calls: Queue[tuple[str, tuple[Any, ...]]] = Queue(LONGEST_QUEUE)
        threading.Thread(target=self._serve, args=(make,), name=name, daemon=True).start()

    def _serve(self, make: Callable[[], Logger]) -> None:
        logger = self._attempt(make)
        if logger and not hasattr(logger, "log_metrics"):
            log.warning(f"{self.name} has no log_metrics(metrics, step), so it gets none.")
        method = ""
        while method != "finalize":
            method, arguments = self.calls.get()
            if call := getattr(logger, method, None):
                self._attempt(call, *arguments)
            self.calls.task_done()

    def _attempt(self, call: Any, *arguments: Any) -> Any:
        try:
            with gpu.using(self.card):
                return call(*arguments)
        except (Exception, SystemExit) as error:
            if not self._has_failed:
                reason = error if isinstance(error, UserError) else first_line(error)
                log.warning(f"{self.name} failed, and training goes on: {reason}")
            self._has_failed = True
            return None
