"""memory.fit: changing a training run until it fits, before it starts or in its first steps."""

import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from torch import nn

from leanloop.config import Config, as_overrides
from leanloop.console import log, without_repeats
from leanloop.data.source import Data
from leanloop.data.workers import wanted_workers
from leanloop.errors import OutOfMemory, Stop
from leanloop.fit import remedies
from leanloop.fit.footprint import Footprint, Snapshot, training_footprint
from leanloop.fit.remedies import BATCH, Changes
from leanloop.memory.sizes import format_size
from leanloop.run.progress import Phase
from leanloop.run.session import Session

FIRST_STEPS = 3  # a shortage in these is met by starting over, and loses next to nothing
# A run that would fit with this many bytes of activations for each byte of input is not traced.
GENEROUS = 4096
# The prediction may be this much too high. Rather than refuse such a run, the guard judges it.
DOUBT = 0.92


class StartOver(Stop):
    """The data or the model was built with settings that have changed since."""


def train_fitted(run: Session, train: Callable[[Session], None]) -> None:
    with without_repeats() as say_no_more:
        while True:
            attempt = Attempt(run)
            try:
                return train(run)
            except StartOver:
                pass
            except Exception as error:
                run.guard.stop_watching()
                if not (shortage := run.guard.explain(error)):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the step's activations
                attempt.recover(shortage)
                del shortage
            finally:
                run.fitter = lambda data, model: None  # which lets go of the two
            del attempt
            say_no_more()
            run.start_over()


class Attempt:
    def __init__(self, run: Session) -> None:
        self._run, self._mode = run, run.cfg.memory.fit
        self._footprint: Callable[[], Footprint | None] = lambda: None
        run.fitter = self._before_workers

    def recover(self, shortage: OutOfMemory) -> None:
        """Choose leaner settings to start over with, or raise `shortage` with advice."""
        run, part = self._run, shortage.part
        if not part:
            raise shortage from None
        cfg = run.cfg.replace(run.guard.workers.changes)
        footprint = self._footprint()
        predicted = footprint and remedies.fitting(cfg, footprint, may_split=True)
        workers = wanted_workers(cfg.loader, run.world.machine.ranks).count
        options = [predicted] if predicted else remedies.next_leaner(cfg, part, workers)
        # A cache is refused on all ranks at once. Anything else would leave the others waiting.
        is_alone = run.world.size == 1 or (part == "cache" and run.guard.stage == "index")
        if is_alone and run.step < run.first_step + FIRST_STEPS and run.phase is not Phase.ENDING:
            for option in filter(self._may_apply, options):
                log.warning(f"{str(shortage).partition('. ')[0]}, so the run starts over.")
                return self._apply(option, None)
        advice = {key: value for option in options for key, value in option.items()}
        if part == "workers" and self._mode == "off":
            advice["memory.fit"] = "safe"  # which replaces workers that grow
        raise _advising(str(shortage), advice) from None

    def _before_workers(self, data: Data, model: nn.Module) -> None:
        run, at_start = self._run, self._run.monitor.stages["start"]["main"]["anonymous_bytes"]
        held = run.monitor.held_now()
        now = Snapshot(run.guard.room(held), held, at_start, run.hardware, run.world.machine.ranks)
        self._footprint = measured = cache(partial(training_footprint, run.cfg, data, model, now))
        while self._mode != "off":
            # The rank that is shortest of memory decides for all.
            proposals = run.world.gather(self._propose(run.cfg, measured()))
            _, reason, changes, refusal = max(proposals, key=lambda proposal: proposal[0])
            if refusal:
                raise _advising(f"{reason}.", changes)
            if not changes:
                return
            log.warning(f"{reason}, so the run is changed to fit.")
            self._apply(changes, measured())
            if any(key.startswith(("data.", "model.")) for key in changes):
                raise StartOver

    def _propose(self, cfg: Config, footprint: Footprint) -> tuple[int, str, Changes, bool]:
        """The excess, its description, the changes, and whether they are only advice."""
        rough = replace(footprint, activations=lambda way: GENEROUS * footprint.sample)
        if not any(rough.excess(cfg)) or not (excess := sum(footprint.excess(cfg))):
            return 0, "", {}, False
        reason, may_split = remedies.shortfall(cfg, footprint), self._mode == "all"
        changes = remedies.fitting(cfg, footprint, may_split)
        if changes is None:
            options = remedies.remedies(cfg, footprint.workers(cfg).count, may_split)
            changes = remedies.least_change(cfg, footprint, options, DOUBT)
        if changes is None:
            return excess, reason, remedies.fitting(cfg, footprint, may_split=True) or {}, True
        return excess * bool(changes), reason, changes, False

    def _may_apply(self, changes: Changes) -> bool:
        return self._mode == "all" or (self._mode == "safe" and BATCH not in changes)

    def _apply(self, changes: Changes, footprint: Footprint | None) -> None:
        run = self._run
        for change in remedies.one_by_one(changes):
            before, run.cfg = run.cfg, run.cfg.replace(change)
            run.fitted |= change
            line = f"memory.fit: {' '.join(as_overrides(change))}"
            if footprint:
                saved = footprint.total(before) - footprint.total(run.cfg)
                line += f" saves {format_size(saved)}"
            if BATCH in change:
                line += f". The global batch is the same, but BatchNorm now sees {change[BATCH]} "
                line += f"samples at a time instead of {before.loader.batch_size}"
            log.warning(f"{line}.")


def _advising(message: str, changes: Changes) -> OutOfMemory:
    """The overrides come last and without a full stop, so that they can be copied."""
    if not changes:
        return OutOfMemory(f"{message} Raise memory.limit, or shrink the model or the images.")
    return OutOfMemory(f"{message} To make room, try {' '.join(as_overrides(changes))}")
