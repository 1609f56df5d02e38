"""Having an allocation that would pass the limit fail, before a page of it is written to.

One operation can fill a gigabyte, and a thread that watches could not interrupt it. So on Linux,
RLIMIT_DATA is kept just above what a process has reserved and what it may still take.
"""

import errno
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import psutil

from . import gpu
from .machine import memory_room
from .measure import RssSample, descendants, read_rss
from .sizes import MIB

T = TypeVar("T")
FILLING_SECONDS = 1  # what is reserved and still untouched after so long is taken to stay so
WORKER_THREADS = 5  # its own, the probe's, and those that send batches and watch the parent
_FAILURE = re.compile(
    "[Cc]an(no|')t allocate memory|out of memory|bad_alloc|not enough memory"
    "|could not create a primitive$|failed to map segment"
)
_RESERVATION = re.compile("unable to mmap.*Cannot allocate memory|can't start new thread")
_lock = threading.RLock()  # or the monitor's thread could put back a bound that is being lifted


class Bound:
    """Of one process, which may come to have so many `threads`. Each reserves a stack."""

    def __init__(self, pid: int, threads: int) -> None:
        self._pid, self._threads = pid, threads
        self._untouched: deque[tuple[float, int]] = deque()
        self._set: int | None = None

    def allow(self, size: int, is_at_rest: bool = False) -> bool:
        """Let it take `size` more. Returns whether that covers what it may be filling now."""
        with suppress(psutil.Error, OSError):  # it may have ended
            now, clock = read_rss(self._pid), time.monotonic()
            if not now.writable:  # the system does not say
                return True
            if is_at_rest or _limit(self._pid) != self._set:
                self._untouched.clear()
            while self._untouched and self._untouched[0][0] < clock - FILLING_SECONDS:
                self._untouched.popleft()
            self._untouched.append((clock, _untouched(now)))
            unused = min(untouched for _, untouched in self._untouched)
            stacks = max(self._threads, now.threads + 1) * _stack_size()
            wanted = unused + stacks + now.anonymous + size
            self._set = _set_limit(self._pid, max(wanted, now.writable + MIB))
            return wanted >= now.writable
        return True

    def move(self, size: int, is_at_rest: bool = False) -> bool:
        """The same, unless the process has lifted its bound."""
        with _lock:
            return self.allow(size, is_at_rest) if is_bounded(self._pid) else True


def is_bounded(pid: int | None = None) -> bool:
    return _limit(pid or os.getpid()) is not None


def room_in_bound() -> int | None:
    if (limit := _limit(os.getpid())) is None:
        return None
    return max(0, limit - read_rss(os.getpid()).writable)


def memory_left() -> int:
    """What this process may still take. A worker knows the run's limit only by its bound."""
    room, available = room_in_bound(), memory_room()[1]
    return available if room is None else min(room, available)


def lift() -> None:
    with _lock:
        _set_limit(os.getpid(), None)


def free_descendants() -> None:
    """A process that the user's code has started would keep the bound that it inherited."""
    for pid in filter(is_bounded, descendants(os.getpid())):
        with suppress(OSError):
            _set_limit(pid, _limit(os.getpid()))


@contextmanager
def keeping_the_limit() -> Iterator[None]:
    before = _limit(os.getpid())
    try:
        yield
    finally:
        _set_limit(os.getpid(), before)


@contextmanager
def lifted() -> Iterator[None]:
    """For what reserves far more than it uses, and for starting a process, which would inherit it."""
    if (limit := _limit(os.getpid())) is None:
        yield
        return
    lift()
    before = read_rss(os.getpid())
    try:
        yield
    finally:
        now = read_rss(os.getpid())
        reserved = (now.writable - now.anonymous) - (before.writable - before.anonymous)
        _set_limit(os.getpid(), limit + max(0, reserved))


def despite_the_bound(work: Callable[[], T]) -> T:
    """If the bound refuses what would have taken no memory, `work` runs again without it."""
    for _ in range(2):  # the guard may bound a worker again, just as it lifts its bound
        try:
            return work()
        except Exception as error:
            if not has_only_reserved(error):
                raise
        lift()
    return work()


def has_only_reserved(error: BaseException) -> bool:
    """Whether the bound has refused a mapped file, as of `torch.load(mmap=True)`, or a thread."""
    return is_bounded() and any(map(_is_reservation, _with_causes(error)))


def failed_allocation(error: BaseException) -> BaseException | None:
    """The error or one of its causes, since a library may report it as something else."""
    return next(filter(is_failed_allocation, _with_causes(error)), None)


def is_failed_allocation(error: BaseException) -> bool:
    """On the host. torch, the XML parser and the loader of libraries each have their own words."""
    if isinstance(error, RuntimeError | ImportError | SyntaxError):
        return bool(_FAILURE.search(str(error))) and not gpu.is_shortage(error)
    is_numbered = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return is_numbered or isinstance(error, MemoryError)


def _is_reservation(error: BaseException) -> bool:
    is_mapping = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return is_mapping or bool(_RESERVATION.search(str(error)))


def _with_causes(error: BaseException | None) -> list[BaseException]:
    found: list[BaseException] = []
    while error and error not in found:
        found.append(error)
        error = error.__cause__ or error.__context__
    return found


def _untouched(now: RssSample) -> int:
    return now.writable - now.anonymous - now.threads * _stack_size()


if sys.platform == "linux":
    import resource

    def _renew_lock() -> None:
        global _lock
        _lock = threading.RLock()

    os.register_at_fork(after_in_child=_renew_lock)

    def _limit(pid: int) -> int | None:
        with suppress(OSError):
            soft, hard = resource.prlimit(pid, resource.RLIMIT_DATA)
            return None if soft == hard else soft
        return None

    def _set_limit(pid: int, size: int | None) -> int | None:
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        if size is None or (hard != resource.RLIM_INFINITY and size >= hard):
            size = hard - (size is not None)
        resource.prlimit(pid, resource.RLIMIT_DATA, (size, hard))
        return size

    def _stack_size() -> int:
        size = resource.getrlimit(resource.RLIMIT_STACK)[0]
        return 2 * MIB if size == resource.RLIM_INFINITY else size

else:

    def _limit(pid: int) -> int | None:
        return None

    def _set_limit(pid: int, size: int | None) -> int | None:
        return None

    def _stack_size() -> int:
        return 0
