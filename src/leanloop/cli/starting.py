"""Holding the limit while torch is imported, before a run and its guard exist."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from leanloop.config.schema import Config
from leanloop.memory.budget import STOP, MemoryBudget
from leanloop.memory.launchers import launchers_bytes
from leanloop.memory.measure import read_rss
from leanloop.memory.sizes import format_size
from leanloop.store.files import make_folder, write_json
from leanloop.store.upgrade import FORMAT_VERSION
from leanloop.system.console import log
from leanloop.system.errors import OutOfMemory, UserError

TICK_SECONDS = 0.02


@contextmanager
def exiting_at_the_limit(cfg: Config) -> Iterator[None]:
    """There is nothing to save yet, and raising inside an import can crash it."""
    ranks, has_ended = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), threading.Event()

    def room() -> MemoryBudget:
        return MemoryBudget.now(cfg.memory.limit, ranks * read_rss(os.getpid()).anonymous)

    def watch() -> None:
        while not has_ended.wait(TICK_SECONDS):
            if (now := room()).headroom(STOP) < 0:
                _exit(cfg, now, ranks)

    thread = threading.Thread(target=watch, name="memory monitor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def _exit(cfg: Config, room: MemoryBudget, ranks: int) -> None:
    limit = f"memory.limit={cfg.memory.limit}" if room.under_limit(STOP) < 0 else "the machine"
    message = f"Importing torch takes more than {format_size(room.held // ranks)}"
    message += f" in each of {ranks} ranks" * (ranks > 1)
    if launchers_bytes():
        message += f", and the launcher holds {format_size(launchers_bytes())}"
    message += f". That leaves no room in {limit}. It needs more memory"
    message += ", or fewer ranks." if ranks > 1 else "."
    log.error(message)
    if cfg.run_dir and not any(Path(cfg.run_dir).glob("*")):
        summary = {"format_version": FORMAT_VERSION, "status": OutOfMemory.status, "steps": 0}
        with suppress(OSError, UserError):
            make_folder(Path(cfg.run_dir), "run_dir")
            write_json(Path(cfg.run_dir, "summary.json"), summary | {"message": message})
    os._exit(OutOfMemory.exit_code)
