"""Running a job in a fresh process, so that earlier jobs do not affect its memory figures."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from leanloop.errors import Interrupted
from leanloop.signals import handle_stop_signals


def run_module(module: str, arguments: Sequence[str], output: IO[Any] | None = None) -> int:
    """`python -m module arguments...` on this same source tree. Stop signals are passed on."""
    paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, "-m", module, *arguments]
    received = []
    with subprocess.Popen(command, env=environment, stdout=output, stderr=output) as job:

        def pass_on(number: int, frame: object) -> None:
            received.append(signal.Signals(number).name)
            job.terminate()  # not SIGINT: after the terminal's, it would be a second Ctrl-C

        with handle_stop_signals(pass_on):
            job.wait()
    if received:
        raise Interrupted(f"Stopped by {received[0]}.")
    return job.returncode
