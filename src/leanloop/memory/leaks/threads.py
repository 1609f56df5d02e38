"""Looking at other threads safely, while they are in the middle of their work."""

import gc
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager

LONGEST_PAUSE = 0.9  # seconds


class InBackward(Exception):
    """Autograd frees a graph's saved tensors without the GIL, so they must not be read now."""


@contextmanager
def paused() -> Iterator[None]:
    """Keeps the GIL, so that a walk sees one moment, and starts no garbage collection."""
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(LONGEST_PAUSE)
    # A collection would run finalizers here, and make a worker copy its pages. Unlike gc.disable(),
    # a threshold cannot undo the program's own gc.disable() afterwards.
    gc.set_threshold(0)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        if not gc.get_threshold()[0]:
            gc.set_threshold(*thresholds)


def frames() -> list[types.FrameType]:
    """Those of every thread. The outermost come first, since they last longest."""
    found: list[types.FrameType] = []
    # On Python 3.11, a collection that starts inside `f_back` can let the other thread return from
    # that frame, which crashes the process.
    with paused():
        for frame in sys._current_frames().values():
            stack = [frame]
            while caller := stack[-1].f_back:
                stack.append(caller)
            found += reversed(stack)
    return found


def refuse_during_backward() -> None:
    if any(frame.f_code.co_name == "_engine_run_backward" for frame in frames()):
        raise InBackward
