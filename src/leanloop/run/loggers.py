"""Handing a run's numbers to its trackers, in a way that none of them can stop or slow it."""

import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import Full, Queue
from typing import Any, Protocol

from leanloop.config import Config, Target, leaves
from leanloop.console import log
from leanloop.errors import UserError, first_line
from leanloop.plugins import build, locate_target
from leanloop.references import concealed

PATIENCE_SECONDS = 20  # for the trackers to start, and again to send what is left at the end
LONGEST_QUEUE = 10_000


class Logger(Protocol):
    """Built from its entry under `logger`, on rank 0. It may ask for `run_dir` and `step`, which
    is 0 unless the run resumes. Only `log_metrics` is required.
    """

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        """Names are such as train/loss, val/accuracy and memory/workers_bytes."""

    def log_hyperparams(self, params: dict[str, Any]) -> None:
        """Every setting by its dotted key and without secrets, at each start."""

    def log_image(self, name: str, image: Any, step: int) -> None:
        """A float tensor from 0 to 1, channels first."""

    def finalize(self, status: str) -> None:
        """With the status that summary.json has."""


def chosen_loggers(cfg: Config) -> dict[str, Target]:
    """Their code is imported now, so that a missing extra is an error before the run starts."""
    specs = {name: spec for name, spec in cfg.logger.items() if spec}
    if "_target_" in specs:  # a file in configs/logger/ that gives its logger no name
        specs = {"own": specs}
    for name, spec in specs.items():
        if not isinstance(spec, dict):
            raise UserError(f"logger.{name} needs a _target_. Choose one with logger=NAME.")
        locate_target(f"logger.{name}", spec)
    return specs


class Loggers:
    def __init__(self, specs: dict[str, Target], cfg: Config, run_dir: Path, step: int) -> None:
        offered = {"run_dir": run_dir, "step": step}
        self._lines = [_Line(name, spec, offered) for name, spec in specs.items()]
        self.send("log_hyperparams", dict(leaves(concealed(cfg, "", cfg.as_dict()))))
        self._wait("is slow to start")

    def send(self, method: str, *arguments: Any) -> None:
        for line in self._lines:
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
                log.warning(f"logger.{line.name} {complaint}. The run directory has every number.")


class _Line:
    """One logger on a thread of its own."""

    def __init__(self, name: str, spec: Target, offered: dict[str, Any]) -> None:
        self.name, self._has_failed = name, False
        self.calls: Queue[tuple[str, tuple[Any, ...]]] = Queue(LONGEST_QUEUE)
        threading.Thread(target=self._serve, args=(spec, offered), name=name, daemon=True).start()

    def _serve(self, spec: Target, offered: dict[str, Any]) -> None:
        logger = self._attempt(build, f"logger.{self.name}", spec, offered=offered)
        if logger and not hasattr(logger, "log_metrics"):
            log.warning(f"logger.{self.name} has no log_metrics(metrics, step), so it gets none.")
        method = ""
        while method != "finalize":
            method, arguments = self.calls.get()
            if call := getattr(logger, method, None):
                self._attempt(call, *arguments)
            self.calls.task_done()

    def _attempt(self, call: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return call(*arguments, **keywords)
        except (Exception, SystemExit) as error:
            if not self._has_failed:
                reason = error if isinstance(error, UserError) else first_line(error)
                log.warning(f"logger.{self.name} failed, and training goes on: {reason}")
            self._has_failed = True
            return None
