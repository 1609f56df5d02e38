"""The real training set-up in a scratch folder, for the tools that measure a few of its steps."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from leanloop.config import Config
from leanloop.console import log
from leanloop.data.loader import Loader
from leanloop.memory.measure import read_process
from leanloop.memory.monitor import MemoryMonitor
from leanloop.recipe.loop import train_step
from leanloop.run.guard import Guard
from leanloop.run.records import Records
from leanloop.run.setup import prepare
from leanloop.run.state import Run
from leanloop.run.world import World
from leanloop.signals import StopRequests


@contextmanager
def rehearsal(cfg: Config) -> Iterator[Run]:
    with ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.WARNING)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        monitor = stack.enter_context(MemoryMonitor(limit=cfg.memory.limit))
        records = Records(folder, monitor, World())
        guard = Guard(cfg, records, stack.enter_context(StopRequests().listening()), World())
        try:
            run = prepare(cfg, World(), records, guard, stack)
            assert run, "a new folder holds no finished run"
            run.learner.start_training()
            yield run
        except Exception as error:
            if reason := guard.explain(error):
                raise reason from None
            raise


def take_steps(run: Run, count: int) -> None:
    steps = range(run.step, run.step + count)
    batches = run.loader.batches("train", run.plan.batches(steps))
    for _ in steps:
        train_step(run, batches)
        run.guard.check()


def bytes_per_worker(loader: Loader) -> int:
    """The mean private memory."""
    sizes = [read_process(psutil.Process(pid))[0].private for pid in loader.pool.pids]
    return sum(sizes) // max(1, len(sizes))
