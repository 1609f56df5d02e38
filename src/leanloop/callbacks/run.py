"""A `Run` inside a framework, which owns the loop, the checkpoints and the signals."""

import logging
import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from leanloop.memory.allocator import release_freed_memory
from leanloop.memory.terms import using_terms
from leanloop.run.lifetime import Claim, as_a_guest, exiting_on_stop
from leanloop.run.progress import Phase
from leanloop.run.provenance import git_state
from leanloop.run.records import refuse_foreign_files
from leanloop.run.run import SETTLING_STEPS, Run
from leanloop.run.run_dir import claimed
from leanloop.run.world import World, find_world
from leanloop.system.console import log
from leanloop.system.errors import Interrupted, OutOfMemory, Stop, UserError
from leanloop.system.signals import StopRequests


class CallbackRun(Run):
    """It handles no signal, so it cannot interrupt a step, and looks only between two."""

    _lifetime = ExitStack()  # empty, so that closing a run that has not begun does nothing

    def begin(self, step: int, how_to_resume: str) -> None:
        self.progress.step, self._how_to_resume = step, how_to_resume
        self.__enter__()

    def after_step(self, step: int) -> OutOfMemory | None:
        """The reason to save and stop now, which either every rank gets or none."""
        is_first = "train" not in self.monitor.stages
        if step // self._log_every > self.step // self._log_every or is_first:
            release_freed_memory()  # the heap's holes would add up, and look just like a leak
            self.monitor.mark("train", step, may_estimate=True)
        if is_first:
            self.monitor.forget_warm_up(step + SETTLING_STEPS)
        self.progress.step = self.monitor.step = step
        try:
            self.guard.check()
        except OutOfMemory as shortage:
            return shortage
        return None

    def exit_after_saving(self, shortage: OutOfMemory, how_to_resume: str) -> NoReturn:
        self.saved_step, self._how_to_resume = self.step, how_to_resume
        self.close(shortage)
        self.world.gather(None)  # a launcher kills the ranks that are still writing when one exits
        raise SystemExit(shortage.exit_code)

    def close(self, error: BaseException | None = None) -> None:
        """Record how training ended. The framework's error stays as it is, for whoever catches it."""
        if isinstance(error, KeyboardInterrupt | SystemExit):
            error = Interrupted(f"Stopped by {type(error).__name__}.")
        if error is None:
            self._lifetime.close()
        else:
            with suppress(Stop, SystemExit):
                self.__exit__(type(error), error, error.__traceback__)

    def open(self) -> None:
        if self.world.from_main(self._checkpoints.existing):
            raise UserError(f"{self.folder} holds another kind of run. Choose another run_dir.")
        self.monitor.mark("start")
        self._start_writing(lambda: None)
        self.phase, self.guard.stage = Phase.OUTSIDE_STEPS, "train"
        self.guard.announce()

    def finish(self) -> None:
        self.monitor.diagnose()

    def how_to_resume(self) -> str:
        return self._how_to_resume

    def _claim(self, stack: ExitStack) -> Claim:
        for context in (using_terms({}), as_a_guest(), exiting_on_stop()):
            stack.enter_context(context)
        world = _counted_once(find_world())
        if not world.is_main:
            log.setLevel(logging.WARNING)
        folder = stack.enter_context(claimed(self._run_dir or None, world))
        world.from_main(lambda: refuse_foreign_files(folder))
        return Claim(folder, world, StopRequests(), git_state())


class CallbackBase:
    """The arguments of both callbacks. Each training gets a new run."""

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        memory_limit: str | int = "auto",
        *,
        log_every: int = 10,
        report: bool = True,
        probe: bool = True,
    ) -> None:
        self._new_run = partial(
            CallbackRun,
            run_dir,
            memory_limit=memory_limit,
            log_every=log_every,
            report=report,
            probe=probe,
        )
        self._run = self._new_run()  # a bad argument is refused now


def _counted_once(world: World) -> World:
    """Lightning's first rank starts the others, so their memory is in its process tree already."""
    leader = world.leaders[world.rank]
    is_child = world.gather(os.getpid())[leader] == os.getppid()
    return replace(world, leaders=tuple(world.gather(world.rank if is_child else leader)))
