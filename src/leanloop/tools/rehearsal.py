"""The recipe's own set-up in a scratch folder, for the tools that measure a few of its steps."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from leanloop.config import Config
from leanloop.console import log
from leanloop.data.loader import Loader
from leanloop.memory.measure import read_process
from leanloop.recipe.loop import Trainer
from leanloop.run.lifetime import open_session


@contextmanager
def rehearsal(cfg: Config, steps: int) -> Iterator[Trainer]:
    """A trainer whose `run.steps()` gives this many steps, with no save or log row in between."""
    with ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.WARNING)
        changes: dict[str, object] = {
            "run_dir": stack.enter_context(tempfile.TemporaryDirectory()),
            **{f"trainer.{key}": steps for key in ("max_steps", "eval_every", "log_every")},
            **{f"trainer.{key}": None for key in ("stop_after", "checkpoint_every")},
            "trainer.checkpoint_minutes": float("inf"),
            "logger": {},
            "memory.fit": "off",
        }
        yield Trainer(stack.enter_context(open_session(cfg.replace(changes))))


def bytes_per_worker(loader: Loader) -> int:
    """The mean private memory."""
    sizes = [read_process(pid)[0].private for pid in loader.pool.current.pids]
    return sum(sizes) // max(1, len(sizes))
