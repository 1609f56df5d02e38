"""Processes side by side: starting one, sharing the cores, and ending one among other ranks."""

import atexit
import gc
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from leanloop.memory import launchers
from leanloop.system.errors import Interrupted
from leanloop.system.signals import handle_stop_signals


def python_path() -> str:
    """With which another process imports this same source tree."""
    paths = [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")]
    return os.pathsep.join(filter(None, paths))


def share_cores() -> None:
    """Have idle compute threads sleep sooner. OpenMP reads this once, when torch is imported.

    By default they spin a hundred times as long, on a core that a worker or another run needs.
    Not spinning at all would slow down a run that is alone.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


@contextmanager
def importing() -> Iterator[None]:
    """The garbage collector would go through torch's objects again and again, for over a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def exit_quickly() -> None:
    """Python's last collections would take a second. One is enough to close what is left open."""
    gc.collect()
    gc.freeze()


def run_module(module: str, arguments: Sequence[str], output: IO[Any] | None = None) -> int:
    """`python -m module arguments...`, whose memory figures no earlier job can affect.

    A stop signal acts here only once the job has ended.
    """
    environment = os.environ | {"PYTHONPATH": python_path(), launchers.MARK: "1"}
    command = [sys.executable, "-m", module, *arguments]
    received = []
    with subprocess.Popen(command, env=environment, stdout=output, stderr=output) as job:

        def pass_on(number: int, frame: object) -> None:
            received.append(signal.Signals(number))
            ask_to_stop(job)

        with handle_stop_signals(pass_on):
            job.wait()
    for number in received:
        if callable(handler := signal.getsignal(number)):  # submitit's puts the job back in line
            handler(number, None)
    if received:
        raise Interrupted(f"Stopped by {received[0].name}.")
    return job.returncode


def ask_to_stop(job: Any) -> None:
    """With SIGTERM, since a SIGINT after the terminal's would be a second Ctrl-C."""
    if sys.platform != "win32":  # where this would kill it, and the console's Ctrl-C reaches it
        job.terminate()


def is_among_ranks() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def exit_without_other_ranks(status: int) -> NoReturn:
    """A normal exit runs NCCL's destructors, which may wait. torchrun then stops the others."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
