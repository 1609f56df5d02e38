"""Looking at other threads safely, while they are in the middle of their work."""

import ctypes
import gc
import sys
import time
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

LONGEST_PAUSE = 0.9  # seconds


class InBackward(Exception):
    """Autograd frees a graph's saved tensors without the GIL, so they must not be read now."""


@contextmanager
def paused() -> Iterator[None]:
    """Keeps the GIL, so that a walk sees one moment and holds nothing that others have let go."""
    interval = sys.getswitchinterval()
    time.sleep(0)
    sys.setswitchinterval(LONGEST_PAUSE)
    try:
        # A thread that was waiting already still takes its turn, so let that pass first.
        end = time.perf_counter() + min(2 * interval, 0.02)
        while time.perf_counter() < end:
            pass
        with _without_collections():
            yield
    finally:
        sys.setswitchinterval(interval)


@contextmanager
def _without_collections() -> Iterator[None]:
    """A collection would run finalizers on this thread, and make a worker copy its pages."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # gc.disable() and gc.enable() could undo the program's own gc.disable()
    try:
        yield
    finally:
        if not gc.get_threshold()[0]:
            gc.set_threshold(*thresholds)


def frames() -> list[types.FrameType]:
    """Those of every thread. The outermost come first, since they last longest."""
    found: list[types.FrameType] = []
    # On Python 3.11, a collection that starts inside `f_back` can let the other thread return from
    # that frame, which crashes the process.
    with _without_collections():
        for frame in sys._current_frames().values():
            stack = [frame]
            while caller := stack[-1].f_back:
                stack.append(caller)
            found += reversed(stack)
    return found


def variables_of(frame: types.FrameType) -> dict[str, Any]:
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    # Until then, reading them rewrites the dict that locals() has given to the function.
    code = frame.f_code
    if "locals" in code.co_names or frame.f_trace:
        return {}
    variables = dict(snapshot := frame.f_locals)
    if sys.getrefcount(snapshot) <= 3:  # only the frame has it, and it would keep every value alive
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
        # This writes nothing, and keeps a profiler's hook from writing the emptied dict back.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    return variables


def refuse_during_backward() -> None:
    if any(frame.f_code.co_name == "_engine_run_backward" for frame in frames()):
        raise InBackward
