"""A fork that the program does not notice, and whose child still has every thread's frames.

`os.fork` would not do. It runs the hooks of the program and of its libraries, one of which stops
OpenBLAS in the middle of its work. It also forgets the other threads, and ends in a SIGCHLD. The
bare system call does none of that, but leaves the child a GIL that other threads seem to wait for.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Callable
from functools import cache, partial
from operator import call
from typing import Any

from . import CLONE_CALLS
from .system import libc

SEARCHED_BYTES = 2**14
_MACHINE = os.uname().machine


class _Gil(ctypes.Structure):
    """CPython's `_gil_runtime_state`, as far as it is needed. It has had this form since 3.2."""

    _fields_ = [
        ("interval", ctypes.c_ulong),  # in microseconds, after which a waiting thread asks for it
        ("last_holder", ctypes.c_void_p),
        ("locked", ctypes.c_int),
        ("switch_number", ctypes.c_ulong),
        ("condition", ctypes.c_char * 48),
        ("mutex", ctypes.c_char * 40),
    ]


def fork() -> int:
    """Like the system call: 0 in the child, the child's pid in the parent, or -1."""
    if not (gil := _find_gil()):
        return -1
    arguments = CLONE_CALLS[_MACHINE], 0, 0, 0, 0, 0  # no signal is sent when it ends
    # A thread that asked for the GIL meanwhile would be waited for in the child, for ever.
    pid = unasked(partial(libc.syscall, *map(ctypes.c_long, arguments)))
    if not pid:  # the threads that were waiting do not exist here
        libc.pthread_cond_init(ctypes.byref(gil, _Gil.condition.offset), None)
        libc.pthread_mutex_init(ctypes.byref(gil, _Gil.mutex.offset), None)
    return pid


def unasked(c_call: Callable[[], int]) -> int:
    """Make a long call, during which no waiting thread asks for the GIL.

    Their waits are made long, and those under way start anew. All this runs within one instruction
    of Python, so the program never sees it.
    """
    gil = _find_gil()
    assert gil
    steps: tuple[Callable[[], Any], ...] = (
        partial(setattr, gil, "interval", 10**7),
        partial(setattr, gil, "switch_number", gil.switch_number + 2**32),
        c_call,
        partial(setattr, gil, "interval", gil.interval),
    )
    _, _, result, _ = map(call, steps)
    return int(result)


@cache
def _find_gil() -> _Gil | None:
    """By what it must hold now. A Python that has none, or another kind, gets no snapshots."""
    runtime = ctypes.addressof(ctypes.c_char.in_dll(libc, "_PyRuntime"))  # where 3.11 keeps it
    interval = round(sys.getswitchinterval() * 1e6)
    expected = struct.pack("LPi", interval, libc.PyThreadState_Get(), 1)
    for start in (libc.PyInterpreterState_Get(), runtime):
        if (offset := ctypes.string_at(start, SEARCHED_BYTES).find(expected)) >= 0:
            return _Gil.from_address(start + offset)
    return None
