"""Deciding when to stop, for a signal or for memory, and saying what took the memory."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import torch

from leanloop.memory import bounds, gpu
from leanloop.memory.allocator import stop_keeping_large_blocks
from leanloop.memory.budget import INTERRUPT, STOP, MemoryBudget
from leanloop.memory.buffers import InputTooLarge, OverBudget
from leanloop.memory.findings import PARTS
from leanloop.memory.highest import listed
from leanloop.memory.launchers import launchers_bytes
from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.rows import added_parts, breakdown
from leanloop.memory.sampler import TICK_SECONDS
from leanloop.memory.sizes import format_size
from leanloop.memory.terms import term
from leanloop.memory.tree import Reading
from leanloop.run.evidence import keep_gpu_snapshot
from leanloop.run.worker_watch import LEAST_GROWTH, WorkerWatch
from leanloop.run.world import World
from leanloop.system.console import log
from leanloop.system.errors import Aborted, OutOfMemory, device_shortage, users_line
from leanloop.system.signals import StopRequests

THREAD_POOLS = 3  # OpenMP's, OpenBLAS's and torch's own, each with a thread for each core


class Guard:
    def __init__(
        self,
        limit: str | int,
        monitor: MemoryMonitor,
        stop: StopRequests,
        world: World,
        may_replace_workers: bool = True,
    ) -> None:
        self._limit, self.monitor, self._stop, self._world = limit, monitor, stop, world
        self._may_abort, self._lock = False, threading.Lock()
        self.folder: Path | None = None  # for the allocator's snapshot, if the GPU runs out
        self.workers = WorkerWatch(monitor, may_replace_workers)
        self.stage = "start"  # named if memory runs out
        self._peaks: deque[int] = deque(maxlen=3)  # at the last checks, without the workers
        self._other_ranks: int | None = None  # what they hold on this machine
        self._warm: dict[str, int] = {}  # the parts at the first check
        self._between: dict[str, int] = {}  # and at the latest
        self._bound: bounds.Bound | None = None
        self._stages, self._next_move = set[str](), 0.0
        self._undo, self._has_bounded = ExitStack(), False
        monitor.room = self.room

    def announce(self) -> None:
        limit, measure = self.monitor.limit_bytes, self.monitor.sampler.latest.measure
        log.info(f"Memory limit: {format_size(limit)} ({term('memory_limit')}={self._limit}).")
        if self._limit != "auto" and launchers_bytes():
            log.info(f"The launcher holds {format_size(launchers_bytes())} of that.")
        if measure != "pss":
            log.warning(f"This system only tells memory as {measure.upper()}, which is rougher.")
        if self._limit != "auto" and limit > self.room().total:
            log.warning("That is more than this machine has, so the machine is the limit.")

    def start_watching(self, bounds_allocations: bool = False) -> None:
        """With the bound, an allocation that would pass the limit fails before it is written to."""
        self._may_abort, self.monitor.on_tick = True, self._watch
        self.monitor.diagnosis.set_setting_up(True)
        if bounds_allocations and not self._bound:
            self._has_bounded = True
            self._undo.enter_context(bounds.keeping_the_limit())
            self._bound = bounds.Bound(os.getpid(), THREAD_POOLS * torch.get_num_threads())
            self._bound.allow(self._share(self.room(self.monitor.held_now())))

    def stop_watching(self) -> None:
        with self._lock:
            self._may_abort, self.monitor.on_tick = False, lambda: None
            self._stop.withdraw_abort()
        self.stop_bounding()
        if self._has_bounded:
            bounds.free_descendants()

    def stop_bounding(self) -> None:
        """For a GPU's driver or a compiler, which reserve far more than they use."""
        with self._lock:
            self._bound = None
            self._undo.close()

    def enter_stage(self, name: str) -> None:
        """What the last stage has reserved and not filled by now, it will not fill soon."""
        self.stage = name
        if self._bound and (name not in self._stages or time.monotonic() > self._next_move):
            self._stages.add(name)
            self._next_move = time.monotonic() + TICK_SECONDS  # a tiny step must not wait for it
            share = self._share(self.room(self.monitor.held_now()))
            with self._lock:
                self._bound.move(share, is_at_rest=True)

    def room(self, held: int | None = None) -> MemoryBudget:
        """For all ranks on this machine. Until the first check, they are taken to be alike."""
        held = self.monitor.held_bytes if held is None else held
        alike = held * (self._world.machine.ranks - 1)
        return MemoryBudget.now(self._limit, held + (self._other_ranks or alike))

    def check(self, is_rare: bool = False) -> None:
        """Every rank calls this between steps, and either all of them raise or none does.

        If checks are rare, a single rise is taken for a trend, since a second might not fit.
        """
        now = self.workers.settled()
        self._between = added_parts(breakdown(now))
        self._warm = self._warm or self._between
        self.monitor.diagnosis.set_setting_up(False)
        expected = self._next_peak(now, 1 if is_rare else 2)
        if self.workers.kill_if_near_limit(now, self.room(now.held)):
            expected -= now.workers.private
        world, is_full = (
            self._world,
            MemoryBudget.now("auto", 0).headroom(STOP) < expected - now.held,
        )
        gathered = world.gather_numbers((self.signalled, expected, is_full))
        signalled, helds, full = zip(*gathered, strict=True)
        if any(signalled):
            raise self._stop.interruption
        if any(full):
            raise self._between_steps("The machine or container is almost out of memory")
        by_machine = dict.fromkeys(world.leaders, 0)
        for leader, held in zip(world.leaders, helds, strict=True):
            by_machine[leader] += int(held)
        self._other_ranks = by_machine[world.leaders[world.rank]] - expected
        if (room := MemoryBudget.now(self._limit, max(by_machine.values()))).under_limit(STOP) < 0:
            raise self._between_steps(self._describe(room, STOP))

    @property
    def signalled(self) -> bool:
        return self._stop.received is not None

    def explain(self, error: BaseException) -> OutOfMemory | None:
        """Any shortage of memory as an `OutOfMemory`. None if `error` is something else."""
        if isinstance(error, Aborted):
            shortage: OutOfMemory = error.args[0]
            return _naming_the_line(shortage, error)
        if isinstance(error, OutOfMemory):
            return error
        if gpu.is_shortage(error):
            return self._device_shortage(error)
        if not (failure := bounds.failed_allocation(error)):
            return None
        if isinstance(failure, InputTooLarge):
            return OutOfMemory(str(failure))
        if isinstance(failure, OverBudget):
            return OutOfMemory(str(failure), "cache" if self.stage == "index" else "step")
        return _naming_the_line(self._shortage("A host allocation failed"), failure)

    def _device_shortage(self, error: BaseException) -> OutOfMemory:
        shortage = device_shortage(f" at step {self.monitor.step}, stage {self.stage}")
        sentences = [str(shortage)]
        if holders := self.monitor.device_holders(error):
            sentences.append(f"The largest variables there: {listed(holders)}.")
        if finding := self.monitor.explain("device"):
            sentences.append(finding["message"])
        if self.folder:
            sentences.append(
                keep_gpu_snapshot(self.folder, gpu.allocator_snapshot(), self._world.rank)
            )
        shortage.args = (" ".join(filter(None, sentences)),)
        return shortage

    def _watch(self) -> None:
        """Runs on the monitor's thread, since a single step can use up all the memory."""
        now = self.monitor.sampler.latest
        room = self.room(now.held)
        self.workers.allow(max(0, self._share(room)))
        if self.workers.kill_if_near_limit(now, room):
            return
        with self._lock:
            self._stop.repeat_abort()
            will_fit = not self._bound or self._bound.move(self._share(room))
            if self._may_abort and (room.headroom(INTERRUPT) < 0 or not will_fit):
                self._may_abort = False
                self._stop.abort(Aborted(self._shortage(self._describe(room, INTERRUPT))))
                self.workers.kill()  # an operation cannot be interrupted, and needs their room

    def _share(self, room: MemoryBudget) -> int:
        """Until the other ranks have told their peaks, they may all take as much at once."""
        return room.headroom(INTERRUPT) // (1 if self._other_ranks else self._world.machine.ranks)

    def _next_peak(self, now: Reading, least_rises: int) -> int:
        """A leak raises each step's peak, and only a run that stops before that step can save."""
        peak = now.held - now.main.anonymous + self.monitor.sampler.main_peak
        self._peaks.append(peak - now.workers.private)
        rises = [after - before for before, after in pairwise(self._peaks)]
        return peak + (max(0, min(rises)) if len(rises) >= least_rises else 0)

    def _describe(self, room: MemoryBudget, margins: float) -> str:
        if room.under_limit(margins) <= room.headroom(margins) + 1:
            peak = format_size(room.held + launchers_bytes())
            return f"A peak of {peak} is too near {term('memory_limit')}={self._limit}"
        return f"Only {format_size(room.available)} were left"

    def _between_steps(self, what: str) -> OutOfMemory:
        self.stop_watching()  # or the way out could be interrupted
        self.monitor.look_now()  # nothing grows meanwhile, so there is time for it
        return self._shortage(what)

    def _shortage(self, what: str) -> OutOfMemory:
        what += f" at step {self.monitor.step}, stage {self.stage}."
        now = added_parts(breakdown(self.monitor.sampler.latest))
        # Inside a step, the main process holds activations, which are no growth.
        lasting = now | {"main": self._between.get("main", 0)}
        gains = {name: lasting[name] - size for name, size in self._warm.items()}
        part = max(gains, key=gains.__getitem__, default="")
        if gains.get(part, 0) < min(LEAST_GROWTH, self.monitor.limit_bytes // 64):
            sizes = ", ".join(f"{name} {format_size(size)}" for name, size in now.items())
            lead = "Nothing grew since the first step" if self._warm else "The run holds"
            part = "index" if self.stage == "index" else "step"
            return OutOfMemory(f"{what} {lead}: {sizes}.", part)
        name, fix = PARTS[part]
        grew = f"{name} grew by {format_size(gains[part])} since the first step."
        if part == "shared" and gains[part] <= self.monitor.cache_bytes:
            part, fix = "cache", "The cache is filling."
        elif finding := self.monitor.explain(part):
            fix = finding["message"]
            self.monitor.report(finding)
        return OutOfMemory(f"{what} {grew} {fix}", part)


def _naming_the_line(shortage: OutOfMemory, error: BaseException) -> OutOfMemory:
    if not (line := users_line(error)):
        return shortage
    what, _, rest = str(shortage).partition(". ")
    return OutOfMemory(f"{what},{line}. {rest}", shortage.part)


@contextmanager
def guarded(
    limit: str | int, stage: str, may_replace_workers: bool, probe: bool
) -> Iterator[Guard]:
    """Keeps work that is no run within the limit."""
    with StopRequests().listening() as stop, MemoryMonitor(limit=limit, probe=probe) as monitor:
        if monitor.held_bytes > monitor.limit_bytes:  # so it is evidently no limit that kills
            held, limit = format_size(monitor.held_bytes), "auto"
            log.warning(f"{held} are held already, so memory.limit only bounds the buffers.")
        guard = Guard(limit, monitor, stop, World(), may_replace_workers)
        guard.stage = stage
        try:
            guard.start_watching(bounds_allocations=True)
            yield guard
        except (Aborted, Exception) as error:
            guard.stop_watching()
            raise guard.explain(error) or error from None
        finally:
            guard.stop_watching()
            stop_keeping_large_blocks()
