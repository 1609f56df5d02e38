"""The probe's thread in each process. It tells the monitor at once what it sees.

So nothing is lost with a worker that ends, or with a script that is killed.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import ctypes
import gc
import os
import sys
from _thread import allocate_lock, get_native_id, start_new_thread
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import thread_time, time
from typing import Any

from .. import gpu
from . import channel, copies, own_bytes
from .channel import tell
from .growth import OTHERWISE, Growth
from .highs import Highs
from .look import Request, look
from .roots import MODULES
from .snapshot import in_snapshot
from .sources import is_users
from .stacks import Place, Threads, read_stacks
from .system import host_levels, libc, names_in, room_in_bound
from .trends import Tick

TICK_SECONDS, TICKS_A_READING = 0.05, 4  # only the size is read at each tick
EARLY_SECONDS = 15  # after which readings are half as frequent
LEAST_ALLOWANCE, AMPLE_ALLOWANCE = 8 * 2**20, 64 * 2**20
SECONDS_A_BYTE = 1e-10  # after a fork, the first write to each page is a fault
# A program has started after so many readings without an import. On a slow machine it takes as many
# as the imports did.
QUIET_READINGS = 15
MANY_IMPORTS = 20  # growth is judged anew after so many


class Probe:
    def __init__(self, is_forked: bool = False) -> None:
        self.is_worker = is_forked or "--multiprocessing-fork" in sys.orig_argv
        self.is_stopped = self.is_setting_up = self.has_forked = False
        self._levels, self._settled = host_levels(), time()
        known_rise = channel.terms().workers_rise if self.is_worker else 0
        self._highs = Highs(sum(self._levels.values()), known_rise)
        self.growth, self._threads = Growth(self.is_worker), Threads()
        self.thresholds: tuple[int, ...] = ()  # the collector's, while it is held back
        self.busy, self._bell = allocate_lock(), allocate_lock()
        self._errands: list[Callable[[], None]] = []
        self._modules = self._modules_at_reading = len(sys.modules)
        self._quiet_readings = self._importing_readings = self._failures = 0
        self._is_importing = False
        self._largest_keys: tuple[int, ...] = ()
        self._survey: copies.Survey = []
        self._next_survey = self._next_copy_check = self._next_try = self._most_copied = 0.0
        self._cards: list[dict[str, int]] = []

    def introduce(self) -> None:
        tell(
            born=time(),
            settled=self._settled,
            is_worker=self.is_worker,
            level=self._levels["bytes"],
        )

    def run(self) -> None:
        if get_native_id() == libc.getpid():  # under gevent, this is no thread of its own
            self.is_stopped = True
            return
        # Signals, profilers and debuggers are for the program's own threads.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        libc.PyThreadState_EnterTracing(ctypes.c_void_p(libc.PyThreadState_Get()))
        wait, ticks = self._bell.acquire, 0
        while not self.is_stopped:
            wait(True, TICK_SECONDS)
            ticks += 1
            # A collection would run the program's finalizers on this thread, which Tk and sqlite
            # forbid. A tick hardly ever lets the program run, so that does not see the change.
            self.thresholds = gc.get_threshold()
            gc.set_threshold(0)
            with self.busy, suppress(Exception):  # a diagnosis must never end a run
                between = TICKS_A_READING * (1 if time() < self._settled + EARLY_SECONDS else 2)
                self._tick(is_reading=ticks % between == 0)
            self.release_the_collector()

    def release_the_collector(self) -> None:
        if self.thresholds and not gc.get_threshold()[0]:
            gc.set_threshold(self.thresholds[0])
        self.thresholds = ()

    def _tick(self, is_reading: bool) -> None:
        while self._errands:
            self._errands.pop(0)()
        if not self.is_stopped:
            self._follow_highs()
            if is_reading:
                self._follow_growth()
                self._follow_workers()

    def look_now(self, error: BaseException | None = None) -> None:
        """For the program's own thread, between two steps or after `error`. It waits meanwhile."""

        def errand() -> None:
            try:
                self._look_on_request(error)
            finally:
                done.release()

        (done := allocate_lock()).acquire()
        self._errands.append(errand)
        with suppress(RuntimeError):  # it has rung already
            self._bell.release()
        done.acquire(timeout=0 if self.is_stopped else 10)

    def _look_on_request(self, error: BaseException | None) -> None:
        if error:
            found, _ = self._look(self.growth.known_places()._replace(error=error), must_wait=True)
            tell(device_holders=found["largest_on_device"] if found else [])
        else:
            self.growth.add(self._reading(), is_floor=True)
            found, seconds = self._look(self.growth.request(), must_wait=True)
            if found:
                self.growth.looked(found, seconds, least_rises=1)
                tell(**self.growth.findings)

    def _follow_highs(self) -> None:
        self._levels = host_levels()
        if self._highs.is_new_high(sum(self._levels.values())):
            function, location = self._highs.blamed(self._place()) or (None, None)
            tell(high=(self._levels["bytes"], function, location, self._highs.dips))
        # Imports take memory slowly, and no variable holds it.
        is_importing = self._is_importing and not self._highs.is_surging
        if time() > self._next_try and not is_importing and self._highs.wants_a_look(self._place):
            self._look(self.growth.known_places())

    def _follow_growth(self) -> None:
        if self._is_starting():
            self.growth.start_over()
            return
        self.growth.add(self._reading())
        if time() > self._next_try and self.growth.wants_a_look(time() - self._settled):
            found, seconds = self._look(self.growth.request())
            if found:
                self.growth.looked(found, seconds)
                tell(**self.growth.findings)

    def _is_starting(self) -> bool:
        count = len(sys.modules)
        self._is_importing, self._modules_at_reading = count != self._modules_at_reading, count
        self._importing_readings += self._is_importing
        self._quiet_readings += not self._is_importing
        MODULES.update()
        if not self.is_setting_up and count <= self._modules + MANY_IMPORTS:
            return False
        self._modules = count
        is_early = self._quiet_readings < max(QUIET_READINGS, self._importing_readings)
        if self.is_setting_up or is_early:
            self._quiet_readings, self._settled = 0, time()
            tell(settled=self._settled, level=self._levels["bytes"])
        return True

    def _follow_workers(self) -> None:
        """Soon after a fork, the large containers are surveyed, to see what the workers copy."""
        now = time()
        if self.has_forked and now > max(self._next_survey, self._next_try):
            found, seconds = self._look(Request(in_loops=True, for_workers=True))
            if found:
                self.has_forked, self._survey = False, found["survey"]
                self._next_survey = now + seconds / OTHERWISE
        if self._survey and now > self._next_copy_check:
            began, copied = thread_time(), copies.most_copied(self._survey)
            self._next_copy_check = now + max(0.4, (thread_time() - began) / OTHERWISE)
            if copied and copied["size"] > self._most_copied:
                self._most_copied = copied["size"]
                tell(copied=copied)

    def _look(self, request: Request, must_wait: bool = False) -> tuple[Any, float]:
        """What a snapshot has found, and what it has cost the program. Neither if there was none."""
        size = self._levels["bytes"]
        # Unless the program waits, the figure may be a little old. Page tables take their part.
        room = min(channel.terms().room, room_in_bound())
        most_bytes = int(room * (0.85 if must_wait else 0.67)) - size // 256
        if most_bytes < AMPLE_ALLOWANCE:  # the walk may be cut short, so it starts where it matters
            request = request._replace(favoured=self._largest_keys[:2])
        with channel.turn(must_wait) as has_turn:
            if most_bytes < LEAST_ALLOWANCE or not has_turn:
                tell(has_no_room=has_turn)
                self._next_try = time() + 4 * TICK_SECONDS
                return None, 0
            began, place = thread_time(), self._place()
            found, seconds = in_snapshot(partial(look, request, most_bytes, gc.isenabled()))
        seconds += thread_time() - began
        seconds += min(size, 2**30) * SECONDS_A_BYTE
        if found:
            tell(
                look=(found["level"], found["largest"], place and place.function, self._highs.dips)
            )
            self._largest_keys = found["keys"] or self._largest_keys
            self._highs.looked(place, own_bytes(found["largest"]), seconds)
        else:
            self._next_try = time() + 4**self._failures / 5
            tell(has_failed=True)
        self._failures = 0 if found else self._failures + 1
        return found, seconds

    def _place(self) -> Place | None:
        return self._threads.busiest_place(read_stacks())

    def _reading(self) -> Tick:
        frames = [frame for stack in read_stacks().values() for frame in reversed(stack)]
        running = [(frame.function, frame.line) for frame in frames if is_users(frame.file)]
        if (cards := gpu.cards()) != self._cards:
            self._cards = cards
            tell(cards=cards)
        levels = host_levels() | {
            "device": sum(card["allocated_bytes"] for card in cards),
            "files": len(names_in("/proc/self/fd")),
        }
        return Tick(time(), levels, running, tuple({frame.function for frame in frames}))


_probe: Probe | None = None


def attach(folder: str) -> Probe:
    """Report to `folder` from this process, and from each process that it forks."""
    channel.folders.append(folder)
    probe = _probe or _start(Probe())
    probe.introduce()
    return probe


def detach(folder: str) -> None:
    with suppress(ValueError):
        channel.folders.remove(folder)
    if not channel.folders:
        _stop()


def current() -> Probe | None:
    return _probe


def _start(probe: Probe) -> Probe:
    global _probe
    _probe = probe
    start_new_thread(probe.run, ())  # `threading.enumerate()` stays as the program expects
    return probe


def _stop() -> None:
    global _probe
    if probe := _probe:
        with probe.busy:
            probe.is_stopped, _probe = True, None


def _in_parent() -> None:
    if _probe:
        _probe.has_forked = True


def _in_child() -> None:
    if _probe:
        _probe.release_the_collector()
        _start(Probe(is_forked=True)).introduce()


atexit.register(_stop)  # a thread that is inside torch while Python exits would abort the process
os.register_at_fork(after_in_parent=_in_parent, after_in_child=_in_child)
