"""memory.fit: changing a training run until it fits, before it starts or when memory runs out."""

import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from torch import nn

from leanloop.config.schema import Config
from leanloop.data.source import Data
from leanloop.memory import bounds, gpu
from leanloop.memory.allocator import release_freed_memory
from leanloop.memory.sizes import MIB, format_size
from leanloop.parts.data import workers_for
from leanloop.parts.model import keeps_freed
from leanloop.run.progress import Phase
from leanloop.system.console import log, without_repeats
from leanloop.system.errors import Aborted, OutOfMemory, Stop
from leanloop.system.nested import as_overrides
from leanloop.training.fit import remedies
from leanloop.training.fit.footprint import Footprint, Snapshot, training_footprint
from leanloop.training.fit.remedies import BATCH, EVAL_BATCH, Changes
from leanloop.training.recipe import Recipe
from leanloop.training.run import TrainingRun
from leanloop.vision.images.folder import indexing_once

FIRST_STEPS = 3  # a shortage in these is met by starting over, and loses next to nothing
WARM_UP_STEPS = 10  # the heap grows in these even if nothing leaks
# A run that would fit with this many bytes of activations for each byte of input is not traced.
MAX_ACTIVATION_RATIO = 4096
# The prediction may be this much too high. Rather than refuse such a run, the guard judges it.
OVERESTIMATE_FACTOR = 0.92
TRACE_BYTES = 64 * MIB  # for what a first trace imports


class StartOver(Stop):
    """The data or the model was built with settings that have changed since."""


class Proposal(NamedTuple):
    excess: int
    reason: str
    changes: Changes
    is_advice: bool  # since memory.fit may not make them


def train_fitted(run: TrainingRun, recipe: Recipe) -> None:
    with without_repeats() as skip_repeats, indexing_once():
        while True:
            attempt = Attempt(run, recipe)
            try:
                return recipe.train(run)
            except StartOver:
                pass
            except (Aborted, Exception) as error:
                attempt.recover_from(error)
            finally:
                run.fitter = lambda data, model: None  # so that the report has their memory
            del attempt
            skip_repeats()
            run.start_over()


class Attempt:
    def __init__(self, run: TrainingRun, recipe: Recipe) -> None:
        self._run, self._recipe, self._mode = run, recipe, run.cfg.memory.fit
        self._footprint: Callable[[], Footprint | None] = lambda: None
        # Once only the evaluation has fallen short, a new prediction must not change the training.
        if EVAL_BATCH not in run.fitted:
            run.fitter = self._before_workers

    def recover_from(self, error: BaseException) -> None:
        """Return to have the run start over, or raise."""
        run, has_only_reserved = self._run, bounds.has_only_reserved(error)
        run.guard.stop_watching()
        if has_only_reserved and run.bounds_allocations and run.world.size == 1:
            run.bounds_allocations = False
            return
        if not (shortage := run.guard.explain(error)):
            raise error
        traceback.clear_frames(error.__traceback__)  # they hold the step's activations
        self._relieve(shortage, is_in_batch=shortage is not error)

    def _relieve(self, shortage: OutOfMemory, is_in_batch: bool) -> None:
        """Choose leaner settings to start over with, or raise `shortage` with advice."""
        run, part = self._run, shortage.part
        if not part:
            raise shortage from None
        cfg, what = run.cfg.replace(run.fitted), str(shortage).partition(". ")[0].rstrip(".")
        # The heap grows a little in any run, so "main" means a leak only if there is more evidence.
        is_too_large = part in ("device", "step") or (part == "main" and is_in_batch)
        if run.eval_batch_size > 1 and is_too_large and not run.monitor.explain(part):
            return self._halve_evaluation(shortage, what)
        is_early = run.step < run.first_step + FIRST_STEPS and run.phase is not Phase.ENDING
        if is_early and part == "device" and run.world.size == 1 and remedies.leaner_auto(cfg):
            return self._switch_auto_to_lean(what)
        if is_early and run.world.size == 1 and part != "device" and _keeps_freed_by_choice(cfg):
            run.settled |= remedies.NOT_KEEPING
            return self._warn(f"{what}, so the run starts over with memory.keep_freed=false.")
        # The prediction may know better, if it was not asked before. Later, saving comes first.
        footprint = self._footprint() if is_early and _has_room_to_trace(run) else None
        workers = workers_for(cfg, run.world.machine.ranks).count
        predicted = footprint and remedies.advice(cfg, footprint)
        options = [predicted] if predicted else remedies.next_leaner(cfg, part, workers)
        if part == "main" and not options and run.step <= run.first_step + WARM_UP_STEPS:
            options = remedies.next_leaner(cfg, "step", workers)
        if run.eval_batch_size:  # the training's batch is not what has failed
            options = [option for option in options if BATCH not in option]
        # A cache is refused on all ranks at once. Anything else would leave the others waiting.
        if is_early and (run.world.size == 1 or (part == "cache" and run.guard.stage == "index")):
            for option in filter(self._may_apply, options):
                self._warn(f"{what}, so the run starts over.")
                return self._apply(option, None)
        advice = {key: value for option in options for key, value in option.items()}
        if part == "workers" and self._mode == "off":
            advice["memory.fit"] = "safe"  # which replaces workers that grow
        if advice or part in ("index", "step"):
            raise _with_advice(str(shortage), advice) from None
        raise shortage from None

    def _halve_evaluation(self, shortage: OutOfMemory, what: str) -> None:
        """The training has fitted, so it is saved, and goes on from this step as it was."""
        run, change = self._run, {EVAL_BATCH: self._run.eval_batch_size // 2}
        if self._mode == "off" or run.world.size > 1:  # the other ranks are inside a collective
            raise _with_advice(str(shortage), change) from None
        if run.phase is Phase.BETWEEN_STEPS and run.step > run.saved_step:
            release_freed_memory()
            run.save()
        self._warn(f"{what}, so the evaluation is repeated in smaller batches.")
        self._apply(change, None)

    def _before_workers(self, data: Data, model: nn.Module) -> None:
        run, held = self._run, self._run.monitor.held_now()
        at_start = run.monitor.stages["start"]["main"]["anonymous_bytes"]
        now = Snapshot(run.guard.room(held), held, at_start, run.hardware, run.world.machine.ranks)
        measured = cache(partial(training_footprint, run.cfg, self._recipe, data, model, now))
        self._footprint = measured
        if _keeps_freed_by_choice(run.cfg):
            is_tight = not _is_roomy(run.cfg, measured()) and remedies.is_tight(run.cfg, measured())
            if any(run.world.gather(is_tight)):
                run.settled |= remedies.NOT_KEEPING
                run.cfg = run.cfg.replace(remedies.NOT_KEEPING)
        if remedies.leaner_auto(run.cfg):
            is_short = _excess(run.cfg, measured())[1] > 0
            reason = remedies.shortfall(run.cfg, measured(), on_device=True) if is_short else ""
            if reason := max(run.world.gather(reason)):
                self._switch_auto_to_lean(reason)
                raise StartOver
        while self._mode != "off":
            # The rank that is shortest of memory decides for all.
            proposals = filter(None, run.world.gather(self._propose(run.cfg, measured())))
            if not (chosen := max(proposals, key=lambda each: each.excess, default=None)):
                return
            if chosen.is_advice:
                raise _with_advice(f"{chosen.reason}.", chosen.changes)
            self._warn(f"{chosen.reason}, so the run is changed to fit.")
            self._apply(chosen.changes, measured())
            if any(key.startswith(("data.", "model.")) for key in chosen.changes):
                raise StartOver

    def _propose(self, cfg: Config, footprint: Footprint) -> Proposal | None:
        if not (excess := sum(_excess(cfg, footprint))):
            return None
        reason, may_split = remedies.shortfall(cfg, footprint), self._mode == "all"
        changes = remedies.fitting(cfg, footprint, may_split)
        if changes is None:
            options = remedies.remedies(cfg, footprint.workers(cfg).count, may_split)
            changes = remedies.least_change(cfg, footprint, options, OVERESTIMATE_FACTOR)
        if changes is None:
            if footprint.excess(cfg)[1] and (holders := gpu.holders()):
                reason += f". {holders.rstrip('.')}"
            return Proposal(excess, reason, remedies.advice(cfg, footprint), is_advice=True)
        return Proposal(excess, reason, changes, is_advice=False) if changes else None

    def _switch_auto_to_lean(self, reason: str) -> None:
        """This applies even with memory.fit=off, because `auto` asks for it."""
        self._warn(f"{reason}, so model.activations=auto takes lean.")
        self._run.settled |= remedies.leaner_auto(self._run.cfg)

    def _warn(self, message: str) -> None:
        if self._run.world.is_main:
            log.warning(message)

    def _may_apply(self, changes: Changes) -> bool:
        if BATCH not in changes:
            return self._mode != "off"
        both = self._run.cfg, self._run.cfg.replace(changes)
        before, after = (cfg.loader.batch_size * cfg.trainer.accumulate_steps for cfg in both)
        return self._mode == "all" and before == after

    def _apply(self, changes: Changes, footprint: Footprint | None) -> None:
        run = self._run
        for change in remedies.one_by_one(changes):
            before, run.cfg = run.cfg, run.cfg.replace(change)
            run.fitted.update(change)
            line = f"memory.fit: {' '.join(as_overrides(change))}"
            if footprint:
                saved = footprint.total(before) - footprint.total(run.cfg)
                line += f" saves {format_size(saved)}"
            if BATCH in change:
                line += f". The global batch is the same, but BatchNorm now sees {change[BATCH]} "
                line += f"samples at a time instead of {before.loader.batch_size}"
            self._warn(f"{line}.")


def _has_room_to_trace(run: TrainingRun) -> bool:
    release_freed_memory()
    return run.guard.room(run.monitor.held_now()).headroom(0) > TRACE_BYTES


def _keeps_freed_by_choice(cfg: Config) -> bool:
    """What `auto` has chosen is changed even with memory.fit=off."""
    return cfg.memory.keep_freed == "auto" and keeps_freed(cfg)


def _is_roomy(cfg: Config, footprint: Footprint) -> bool:
    rough = replace(footprint, activations=lambda mode: MAX_ACTIVATION_RATIO * footprint.sample)
    return not any(rough.excess(cfg))


def _excess(cfg: Config, footprint: Footprint) -> tuple[int, int]:
    return (0, 0) if _is_roomy(cfg, footprint) else footprint.excess(cfg)


def _with_advice(message: str, changes: Changes) -> OutOfMemory:
    """The overrides come last and without a full stop, so that they can be copied."""
    if not changes:
        return OutOfMemory(
            f"{message} It needs more memory, or a smaller model or data.image_size."
        )
    return OutOfMemory(f"{message} To make room, try {' '.join(as_overrides(changes))}")
