"""Deciding when to stop, for a signal or for memory, and saying what took the memory."""

import errno
import re
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path

import torch

from leanloop.memory import gpu
from leanloop.memory.allocator import allocating_at_most
from leanloop.memory.budget import INTERRUPT, STOP, MemoryBudget
from leanloop.memory.buffers import OverBudget
from leanloop.memory.findings import PARTS
from leanloop.memory.highest import listed
from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.rows import added_parts, breakdown
from leanloop.memory.sizes import MIB, format_size
from leanloop.memory.terms import term
from leanloop.memory.tree import Reading
from leanloop.run.evidence import keep_gpu_snapshot
from leanloop.run.worker_watch import LEAST_GROWTH, WorkerWatch
from leanloop.run.world import World
from leanloop.system.console import log
from leanloop.system.errors import Aborted, OutOfMemory, device_shortage
from leanloop.system.signals import StopRequests

THREAD_STACK = 8 * MIB  # reserved when a compute thread starts, and hardly used
_ALLOCATION_FAILURE = re.compile(
    "can't allocate memory|out of memory|bad_alloc|not enough memory|could not create a primitive$"
)


class Guard:
    def __init__(
        self,
        limit: str | int,
        monitor: MemoryMonitor,
        stop: StopRequests,
        world: World,
        may_replace_workers: bool = True,
    ) -> None:
        self._limit, self._monitor, self._stop, self._world = limit, monitor, stop, world
        self._may_abort, self._lock = False, threading.Lock()
        self.folder: Path | None = None  # for the allocator's snapshot, if the GPU runs out
        self.workers = WorkerWatch(monitor, may_replace_workers)
        self.stage = "start"  # named if memory runs out
        self._peaks: deque[int] = deque(maxlen=3)  # at the last checks, without the workers
        self._other_ranks: int | None = None  # what they hold on this machine
        self._warm: dict[str, int] = {}  # the parts at the first check
        self._between: dict[str, int] = {}  # and at the latest
        monitor.room = self.room

    def announce(self) -> None:
        limit, measure = self._monitor.limit_bytes, self._monitor.sampler.latest.measure
        log.info(f"Memory limit: {format_size(limit)} ({term('memory_limit')}={self._limit}).")
        if measure != "pss":
            log.warning(f"This system only tells memory as {measure.upper()}, which is rougher.")
        if self._limit != "auto" and limit > self.room().total:
            log.warning("That is more than this machine has, so the machine is the limit.")

    def start_watching(self) -> None:
        self._may_abort, self._monitor.on_tick = True, self._watch
        self._monitor.diagnosis.set_setting_up(True)

    def stop_watching(self) -> None:
        with self._lock:
            self._may_abort, self._monitor.on_tick = False, lambda: None
            self._stop.withdraw_abort()

    def room(self, held: int | None = None) -> MemoryBudget:
        """For all ranks on this machine. Until the first check, they are taken to be alike."""
        held = self._monitor.held_bytes if held is None else held
        alike = held * (self._world.machine.ranks - 1)
        return MemoryBudget.now(self._limit, held + (self._other_ranks or alike))

    def limit_allocations(self, device: torch.device) -> AbstractContextManager[None]:
        """In this block, an allocation that would pass the limit fails before it is written to."""
        if device.type != "cpu":  # a driver reserves far more than it uses
            return nullcontext()
        left = max(0, self.room(self._monitor.held_now()).headroom(INTERRUPT))
        stacks = 1 if self._warm else max(1, torch.get_num_threads() - 1)
        return allocating_at_most(left + stacks * THREAD_STACK)

    def check(self, is_rare: bool = False) -> None:
        """Every rank calls this between steps, and either all of them raise or none does.

        If checks are rare, a single rise is taken for a trend, since a second might not fit.
        """
        now = self.workers.settled()
        self._between = added_parts(breakdown(now))
        self._warm = self._warm or self._between
        self._monitor.diagnosis.set_setting_up(False)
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
        error = error.args[0] if isinstance(error, Aborted) else error
        if isinstance(error, OutOfMemory):
            return error
        if isinstance(error, OverBudget):
            return OutOfMemory(str(error), "cache" if self.stage == "index" else "step")
        if gpu.is_shortage(error):
            return self._device_shortage(error)
        failed = (
            isinstance(error, MemoryError)
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
            or (isinstance(error, RuntimeError) and _ALLOCATION_FAILURE.search(str(error)))
        )
        return self._shortage("A host allocation failed") if failed else None

    def _device_shortage(self, error: BaseException) -> OutOfMemory:
        shortage = device_shortage(f" at step {self._monitor.step}, stage {self.stage}")
        sentences = [str(shortage)]
        if holders := self._monitor.device_holders(error):
            sentences.append(f"The largest variables there: {listed(holders)}.")
        if finding := self._monitor.explain("device"):
            sentences.append(finding["message"])
        if self.folder:
            sentences.append(
                keep_gpu_snapshot(self.folder, gpu.allocator_snapshot(), self._world.rank)
            )
        shortage.args = (" ".join(filter(None, sentences)),)
        return shortage

    def _watch(self) -> None:
        """Runs on the monitor's thread, since a single step can use up all the memory."""
        now = self._monitor.sampler.latest
        room = self.room(now.held)
        if not self.workers.kill_if_near_limit(now, room) and room.headroom(INTERRUPT) < 0:
            with self._lock:
                if self._may_abort:
                    self._may_abort = False
                    self._stop.abort(Aborted(self._shortage(self._describe(room, INTERRUPT))))

    def _next_peak(self, now: Reading, least_rises: int) -> int:
        """A leak raises each step's peak, and only a run that stops before that step can save."""
        peak = now.held - now.main.anonymous + self._monitor.sampler.main_peak
        self._peaks.append(peak - now.workers.private)
        rises = [after - before for before, after in pairwise(self._peaks)]
        return peak + (max(0, min(rises)) if len(rises) >= least_rises else 0)

    def _describe(self, room: MemoryBudget, margins: float) -> str:
        if room.under_limit(margins) < 0:
            return f"A peak of {format_size(room.held)} is too near {term('memory_limit')}={self._limit}"
        return f"Only {format_size(room.available)} were left"

    def _between_steps(self, what: str) -> OutOfMemory:
        self._monitor.look_now()  # nothing grows meanwhile, so there is time for it
        return self._shortage(what)

    def _shortage(self, what: str) -> OutOfMemory:
        what += f" at step {self._monitor.step}, stage {self.stage}."
        now = added_parts(breakdown(self._monitor.sampler.latest))
        # Inside a step, the main process holds activations, which are no growth.
        lasting = now | {"main": self._between.get("main", 0)}
        gains = {name: lasting[name] - size for name, size in self._warm.items()}
        part = max(gains, key=gains.__getitem__, default="")
        if gains.get(part, 0) < min(LEAST_GROWTH, self._monitor.limit_bytes // 64):
            sizes = ", ".join(f"{name} {format_size(size)}" for name, size in now.items())
            lead = "Nothing grew since the first step" if self._warm else "The run holds"
            part = "index" if self.stage == "index" else "step"
            return OutOfMemory(f"{what} {lead}: {sizes}.", part)
        name, fix = PARTS[part]
        grew = f"{name} grew by {format_size(gains[part])} since the first step."
        if part == "shared" and gains[part] <= self._monitor.cache_bytes:
            part, fix = "cache", "The cache is filling."
        elif finding := self._monitor.explain(part):
            fix = finding["message"]
            self._monitor.report(finding)
        return OutOfMemory(f"{what} {grew} {fix}", part)


@contextmanager
def guarded(
    limit: str | int, stage: str, may_replace_workers: bool, probe: bool
) -> Iterator[Guard]:
    """Keeps work that is no run within the limit."""
    with StopRequests().listening() as stop, MemoryMonitor(limit=limit, probe=probe) as monitor:
        guard = Guard(limit, monitor, stop, World(), may_replace_workers)
        guard.stage = stage
        guard.start_watching()
        try:
            yield guard
        except (Aborted, Exception) as error:
            guard.stop_watching()
            raise guard.explain(error) or error from None
        finally:
            guard.stop_watching()
