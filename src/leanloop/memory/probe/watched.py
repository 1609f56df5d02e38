"""What the probe adds in a program that runs under `leanloop watch`, and knows nothing of it."""

import _signal  # type: ignore[import-not-found]
import atexit
import faulthandler
import fcntl
import sys
from contextlib import suppress
from types import ModuleType

from .. import gpu
from . import GPU_SNAPSHOT, STACK, thread

HIGH_DESCRIPTOR = 900  # far from those that the program opens
_hidden: list[ModuleType] = []  # kept alive, since they are no longer in `sys.modules`


def start(folder: str, hidden: list[ModuleType]) -> None:
    _hidden.extend(hidden)
    # No thread runs during a long call that keeps the GIL. A signal can still get the stack.
    with suppress(OSError), open(f"{folder}/{STACK}", "ab") as file:
        descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR)
        faulthandler.register(_signal.SIGURG, descriptor, all_threads=False)
    thread.attach(folder)
    atexit.register(_explain_a_full_gpu, folder)


def _explain_a_full_gpu(folder: str) -> None:
    """Python keeps an uncaught exception, and with it the variables of the functions it ended."""
    error, probe = getattr(sys, "last_value", None), thread.current()
    if probe and error and gpu.cards() and gpu.is_shortage(error):
        probe.look_now(error)
        with suppress(OSError), open(f"{folder}/{GPU_SNAPSHOT}", "xb") as file:
            file.write(gpu.allocator_snapshot() or b"")
