"""Choosing a run's directory, and keeping a second live run out of it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from filelock import FileLock, Timeout

from leanloop.store.files import make_folder
from leanloop.system.errors import UserError

if TYPE_CHECKING:  # `leanloop watch` chooses its folder here, and must not import torch
    from leanloop.run.world import World


def choose_run_dir(chosen: str | None, verb: str = "train") -> Path:
    if chosen:
        return make_folder(Path(chosen), "run_dir")
    outputs = make_folder(Path("outputs").absolute(), "run_dir")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # Named for torchrun itself, so that the ranks it restarts find their checkpoint.
        launcher = psutil.Process(os.getppid())
        started = datetime.fromtimestamp(launcher.create_time())
        return make_folder(outputs / f"{verb}_{started:%Y-%m-%d_%H-%M}_{launcher.pid}", "run_dir")
    name = f"{verb}_{datetime.now():%Y-%m-%d_%H-%M-%S}"
    for number in count(1):
        folder = outputs / (name if number == 1 else f"{name}_{number}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


@contextmanager
def claimed(chosen: str | None, world: "World") -> Iterator[Path]:
    """The kernel drops the lock when its holder dies, so a killed run leaves no stale one."""
    with ExitStack() as stack:

        def claim() -> Path:
            folder = choose_run_dir(chosen)
            try:
                stack.enter_context(FileLock(folder / ".lock", timeout=2))
            except Timeout:
                raise UserError(
                    f"Another run is using {folder}. Stop it, or choose another run_dir."
                ) from None
            return folder

        yield make_folder(world.from_main(claim), "run_dir")
