"""Running a function in a forked copy of this process, where it cannot disturb the program."""

import _signal  # type: ignore[import-not-found]
import ctypes
import gc
import marshal
import mmap
from collections.abc import Callable
from functools import partial
from os import O_CLOEXEC
from time import monotonic, process_time
from typing import Any

from .fork import fork, unasked
from .system import (
    append,
    closing,
    host_levels,
    libc,
    memory_file,
    names_in,
    page_faults,
    read_all,
    write,
)

# What another thread was doing at the fork stays half done, so a copy can hang or crash.
TO_WORK, TO_FINISH = 0.8, 1.5  # seconds
_CRASHES = (_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGABRT)
_ANY_CHILD, _SET_DEATH_SIGNAL = 0x40000000, 1


class _Poll(ctypes.Structure):
    _fields_ = [("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short)]


class Allowance:
    """The time and the memory that a snapshot may use. A page that either side writes is copied."""

    def __init__(self, size: int) -> None:
        self._size, self._faults = size, self._all_faults()
        self._level = host_levels(libc.getppid())["bytes"]
        self._began = self._checked = monotonic()
        self._is_spent = False

    def bytes_left(self) -> int:
        # An operation that was under way goes on, and fills a huge page with a single fault.
        filled = max(0, host_levels(libc.getppid())["bytes"] - self._level)
        return self._size - filled - (self._all_faults() - self._faults) * mmap.PAGESIZE

    def is_spent(self) -> bool:
        if (now := monotonic()) > self._checked + 0.002 and not self._is_spent:
            self._checked = now
            self._is_spent = now > self._began + TO_WORK or self.bytes_left() < 0
        return self._is_spent

    def _all_faults(self) -> int:
        return page_faults("self") + page_faults(libc.getppid())


def in_snapshot(job: Callable[[], Any]) -> tuple[Any, float]:
    """The job's result, which must be plain data, and the CPU time. None if it hung or crashed.

    Call it on a thread that blocks all signals. It keeps the GIL until the copy has gone, because
    a program that ran on would have to copy each page that it wrote to.
    """
    pipe, status = (ctypes.c_int * 2)(-1, -1), ctypes.c_int(1)
    libc.pipe2(pipe, O_CLOEXEC)  # which closes when the copy has ended
    with closing(memory_file()) as result, closing(pipe[0]):
        with closing(pipe[1]):
            if not (pid := fork() if result >= 0 else -1):
                _work(job, result, pipe[1])
        if pid > 0:
            ending = ctypes.byref(_Poll(pipe[0], 0, 0))
            unasked(partial(libc.poll, ending, ctypes.c_ulong(1), int(TO_FINISH * 1000)))
            libc.kill(pid, _signal.SIGKILL)
            libc.waitpid(pid, ctypes.byref(status), _ANY_CHILD)
        return (None, 0) if status.value else marshal.loads(read_all(result))


def _work(job: Callable[[], Any], result: int, pipe: int) -> None:
    status = 1
    try:
        gc.disable()  # a finalizer could delete the program's files
        libc.prctl(_SET_DEATH_SIGNAL, ctypes.c_ulong(_signal.SIGKILL))
        append("/proc/self/oom_score_adj", b"1000")  # the kernel then kills the copy first
        for descriptor in set(map(int, names_in("/proc/self/fd"))) - {result, pipe}:
            libc.close(descriptor)
        for number in _CRASHES:  # quietly, with no core dump
            libc.signal(number, libc._exit)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, _CRASHES)
        write(result, marshal.dumps((job(), process_time())))
        status = 0
    finally:
        libc._exit(status)
