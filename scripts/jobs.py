"""Real leanloop processes that start at once: each is forked from a server that has torch loaded.

For the smoke test, the fault script and the tests. A forked job shares pages with the server, so
use a fresh interpreter for any figure about memory.
"""

import hashlib
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from typing import Any

import psutil

SCRIPTS = Path(__file__).resolve().parent
SOURCE = str(SCRIPTS.parent / "src")
sys.path.insert(0, SOURCE)
_FOLDERS = [SOURCE, os.environ.get("PYTHONPATH"), str(SCRIPTS)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _FOLDERS))

from leanloop.memory.tree import is_snapshot  # noqa: E402

_CAN_FORK = "forkserver" in multiprocessing.get_all_start_methods()
_CONTEXT = multiprocessing.get_context("forkserver" if _CAN_FORK else "spawn")


class Job:
    """`leanloop ARGUMENTS...`, or a script with them, in a process group of its own."""

    def __init__(
        self, *arguments: object, script: str | None = None, env: dict[str, str] | None = None
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        words = [str(argument) for argument in arguments]
        if _CAN_FORK:
            _CONTEXT.set_forkserver_preload(["job_server"])
        self._process = _CONTEXT.Process(
            target=_run,
            args=(script, words, str(self._log), {**os.environ, **(env or {})}, os.getcwd()),
        )
        self._process.start()
        self.pid: int = self._process.pid or 0

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self._process.is_alive()

    def wait(self, timeout: float = 300) -> int:
        self._process.join(timeout)
        if self._process.exitcode is None:
            self._process.kill()
            raise TimeoutError(f"The job is still running:\n{self.output}")
        return self._process.exitcode

    def wait_for(self, condition: Callable[[], Any], timeout: float = 120) -> bool:
        """False if the job ended first."""
        deadline = time.monotonic() + timeout
        while not condition():
            if not self.running:
                return False
            if time.monotonic() > deadline:
                self._process.kill()
                raise TimeoutError(f"It never happened:\n{self.output}")
            time.sleep(0.001)
        return True

    def signal(self, number: int, group: bool = False) -> None:
        with suppress(ProcessLookupError):
            (os.killpg if group else os.kill)(self.pid, number)

    def children(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            found = psutil.Process(self.pid).children(recursive=True)
            return [child for child in found if not _is_passing(child)]
        return []


def _is_passing(child: psutil.Process) -> bool:
    """A probe's snapshot, or what draws the report, is no worker."""
    with suppress(psutil.Error):
        return is_snapshot(child.pid) or "leanloop.run.live_report" in child.cmdline()
    return not child.is_running()


def weights_digest(run_dir: Path, name: str = "last.pt") -> str:
    import torch

    digest = hashlib.sha256()
    for tensor in torch.load(run_dir / "checkpoints" / name, "cpu", weights_only=True)[
        "model"
    ].values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _run(
    script: str | None, words: list[str], log: str, environment: dict[str, str], cwd: str
) -> None:
    from leanloop import main

    if hasattr(os, "setsid"):
        os.setsid()
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for folder in environment["PYTHONPATH"].split(os.pathsep):  # as a fresh interpreter would
        if (startup := Path(folder, "sitecustomize.py")).exists():
            sys.path.append(folder)
            runpy.run_path(str(startup))
            break
    # This process came from a fork server, and must be able to start one of its own.
    if _CAN_FORK:
        forkserver._forkserver.__init__()
    sys.argv = [script or "leanloop", *words]
    if script:
        multiprocessing.set_start_method(None, force=True)  # a script expects the system's own
        runpy.run_path(script, run_name="__main__")
    else:
        sys.exit(main(words))
