"""Running a function in a forked copy of this process, where it cannot disturb the program."""

import _signal  # type: ignore[import-not-found]
import ctypes
import gc
import marshal
import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from .fork import fork
from .libc import append, libc, page_faults

# What another thread was doing at the fork stays half done, so a copy can hang or crash.
TO_WORK, TO_FINISH = 0.8, 1.5  # seconds
MOST_RESULT_BYTES = 2**23
_CRASHES = (_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGABRT)
_ANY_CHILD, _SET_DEATH_SIGNAL = 0x40000000, 1


class _Poll(ctypes.Structure):
    _fields_ = [("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short)]


class Allowance:
    """The time and the memory that a snapshot may use. A page that either side writes is copied."""

    def __init__(self, size: int) -> None:
        self._size, self._faults = size, self._all_faults()
        self._began = self._checked = time.monotonic()
        self._is_spent = False

    def bytes_left(self) -> int:
        return self._size - (self._all_faults() - self._faults) * mmap.PAGESIZE

    def is_spent(self) -> bool:
        if (now := time.monotonic()) > self._checked + 0.002 and not self._is_spent:
            self._checked = now
            self._is_spent = now > self._began + TO_WORK or self.bytes_left() < 0
        return self._is_spent

    def _all_faults(self) -> int:
        return page_faults("self") + page_faults(str(os.getppid()))


def in_snapshot(job: Callable[[], Any]) -> tuple[Any, float]:
    """The job's result, which must be plain data, and the CPU time. None if it hung or crashed.

    Call it on a thread that blocks all signals. It keeps the GIL until the copy has gone, because
    a program that ran on would have to copy each page that it wrote to.
    """
    with mmap.mmap(-1, MOST_RESULT_BYTES) as result:
        pipe = (ctypes.c_int * 2)()
        time.sleep(0.001)  # after which this thread's turn with the GIL has only just begun
        if libc.pipe2(pipe, os.O_CLOEXEC):
            return None, 0
        if not (pid := fork()):
            _work(job, result, pipe[1])
        libc.close(pipe[1])
        try:
            if pid > 0:  # the pipe closes when the copy has ended
                libc.poll(
                    ctypes.byref(_Poll(pipe[0], 0, 0)), ctypes.c_ulong(1), int(TO_FINISH * 1000)
                )
        finally:
            libc.close(pipe[0])
        if pid < 0:
            return None, 0
        libc.kill(pid, _signal.SIGKILL)
        _, status = os.waitpid(pid, _ANY_CHILD)
        return (None, 0) if status else marshal.loads(result)


def _work(job: Callable[[], Any], result: mmap.mmap, pipe: int) -> NoReturn:
    status = 1
    try:
        gc.disable()  # a finalizer could delete the program's files
        libc.prctl(_SET_DEATH_SIGNAL, ctypes.c_ulong(_signal.SIGKILL))
        append("/proc/self/oom_score_adj", b"1000")  # the kernel then kills the copy first
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {pipe}:
            with suppress(OSError):
                os.close(descriptor)
        for number in _CRASHES:  # quietly, with no core dump
            libc.signal(number, libc._exit)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, _CRASHES)
        result.write(marshal.dumps((job(), time.process_time())))
        status = 0
    finally:
        os._exit(status)
