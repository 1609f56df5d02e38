"""Looking at other threads safely, while they are in the middle of their work."""

import ctypes
import gc
import linecache
import os
import re
import sys
import threading
import time
import types
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

LONGEST_PAUSE, LONGEST_TURN = 0.9, 0.7  # seconds, for the main thread and with the GIL
PATIENCE = 0.2  # for the main thread to return from native code, after which it is taken to wait
MONITOR = os.path.dirname(os.path.dirname(__file__))
_IN_PLACE = re.compile(r"[a-z]_\(|[-+*/]=|(\]|\.data) ?=[^=]|\bout=")


class InBackward(Exception):
    """Autograd frees a graph's saved tensors without the GIL, so they must not be read now."""


class _Halt:
    """Stops the main thread between two instructions, where torch is not half way through a call.

    The GIL alone would not do, since calls such as `set_` change a tensor without it.
    """

    def __init__(self) -> None:
        self._gate, self._is_asked = threading.Lock(), False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        gate = threading.Lock()  # a new one, since a Ctrl-C may have left the last one locked
        with gate:
            self._gate = gate
            if not self._is_asked:
                self._is_asked, api = True, ctypes.pythonapi
                # A ctypes callback would swallow a Ctrl-C, so Python is made to call `bool(self)`.
                if api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(self)):
                    self._is_asked = False
            end = time.monotonic() + PATIENCE
            while self._is_asked and time.monotonic() < end:
                time.sleep(0.001)
            yield

    def __bool__(self) -> bool:
        gate, self._is_asked = self._gate, False
        if gate.acquire(timeout=LONGEST_PAUSE):
            gate.release()
        return False


_halt = _Halt()


@contextmanager
def paused(before_a_fork: bool = False) -> Iterator[None]:
    """So that a walk sees one moment, and holds nothing that others have let go."""
    # A child would inherit a halt that is under way, and could never make another.
    halts = threading.get_ident() != threading.main_thread().ident and not before_a_fork
    with _halt() if halts else nullcontext(), _keeping_the_gil(), _without_collections():
        yield


@contextmanager
def _keeping_the_gil() -> Iterator[None]:
    interval = sys.getswitchinterval()
    sys.setswitchinterval(LONGEST_TURN)
    try:
        # A thread that was waiting already still takes its turn, so let that pass first.
        end = time.perf_counter() + min(1.2 * interval, 0.02)
        while time.perf_counter() < end:
            pass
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
    """The program's, in every thread. The outermost come first, since they last longest."""
    found: list[types.FrameType] = []
    frame: types.FrameType | None
    # On Python 3.11, a collection that starts inside `f_back` can let the other thread return from
    # that frame, which crashes the process.
    with _without_collections():
        for frame in sys._current_frames().values():
            start = len(found)
            while frame:
                # A list that held its own frame would keep all the frames' variables alive.
                if not frame.f_code.co_filename.startswith(MONITOR):
                    found.insert(start, frame)
                frame = frame.f_back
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


def can_read_graphs() -> bool:
    """Not while a thread that is not halted is on a line that may change a tensor in place."""
    refuse_during_backward()
    with _without_collections():
        lines = [(top.f_code.co_filename, top.f_lineno) for top in sys._current_frames().values()]
    others = ((file, line) for file, line in lines if line and not file.startswith(MONITOR))
    return not any(_IN_PLACE.search(linecache.getline(*place)) for place in others)
