"""What a training loop needs around it, as one object. `lifetime.py` opens and closes it."""

import gc
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from leanloop.config import FORMAT_VERSION, Config
from leanloop.console import log, progress_bar
from leanloop.data.batch import Batch
from leanloop.data.loader import Loader
from leanloop.data.order import one_pass, plan_steps
from leanloop.data.seeding import seed_position
from leanloop.data.source import Data
from leanloop.errors import AlreadyFinished, Diverged, Interrupted, UserError
from leanloop.memory import gpu
from leanloop.memory.allocator import release_freed_memory, reuse_freed_memory
from leanloop.memory.monitor import MemoryMonitor
from leanloop.run import resume
from leanloop.run.checkpoints import Checkpoints, state_in
from leanloop.run.guard import Guard
from leanloop.run.hardware import set_up_hardware
from leanloop.run.meter import Meter, as_scalars
from leanloop.run.progress import Phase, Progress
from leanloop.run.records import Records
from leanloop.run.scaler import GradScaler
from leanloop.run.states import Stateful, has_finite_weights, load_state, state_on_cpu
from leanloop.run.world import World
from leanloop.signals import StopRequests

_FIRST_STEP_ONLY = ("first_batch", "forward", "backward", "optimizer_step")
# Workers copy pages unseen as they start. Any other row is an estimate if a reading costs too much.
_READ_TRULY = ("workers", "first_batch")
# However long they take, the heap and the workers still grow during so many steps.
_SETTLING_STEPS = 20
_OWN_ENTRIES = (
    *("progress", "total_steps", "global_batch", "settings", "former_defaults"),
    *("fingerprints", "contents", "secrets"),
)


class Session:
    """A recipe calls `begin`, `restore`, and then `steps` and `validated` until it is finished."""

    def __init__(self, cfg: Config, folder: Path, world: World, stop: StopRequests) -> None:
        self.folder, self.world, self._stop = folder, world, stop
        self.fitted: dict[str, Any] = {}  # what memory.fit has changed
        self.settled: dict[str, Any] = {}  # what an `auto` came to, once the memory was known
        self._asked, self.cfg = cfg, cfg.replace({})
        self.fitter: Callable[[Data, torch.nn.Module], None] = lambda data, model: None
        self.phase, self.progress = Phase.CHECKING, Progress()
        self.monitor = MemoryMonitor(limit=cfg.memory.limit, rank=world.rank)
        self.monitor.resets_device_peak = True
        self.guard = self._new_guard()
        self.records = Records(folder, self.monitor, world)
        self.meter = Meter(self.monitor, world)
        self.resources = ExitStack()
        self.saved_step = 0
        self._saved_at = time.monotonic()
        self._checkpoints = Checkpoints(folder)
        self._kept: dict[str, Stateful] = {}
        self._former_defaults: dict[str, Any] = {}
        self._salt = os.urandom(16).hex()
        self.metadata: dict[str, Any] = {}
        self.best_metric, self.higher_is_better = "loss", False  # which score picks best.pt
        stop.can_wait = lambda: self.phase not in (Phase.CHECKING, Phase.SETTING_UP)

    @property
    def step(self) -> int:
        """How many optimizer steps are done."""
        return self.progress.step

    @property
    def finished(self) -> bool:
        patience = self.cfg.trainer.patience or math.inf
        return self.progress.validated_step >= self.total_steps or self.progress.stale >= patience

    # Setting up

    def open(self, device: torch.device | None = None) -> None:
        """Choose the hardware, and find the checkpoint to resume from."""
        with self.stage("start"):
            ranks = self.world.machine.ranks
            self.hardware = set_up_hardware(self.cfg, ranks, self.resources, device)
        self.device, self.scaler = self.hardware.device, GradScaler(self.hardware)
        self._resumed = self.world.from_main(self._checkpoints.latest)
        if self._resumed:
            self.progress = Progress(**self._resumed["training"]["progress"])
            self._former_defaults = self._resumed["training"]["former_defaults"]
            self._salt = self._resumed["training"]["secrets"]["salt"]
            self._asked = resume.with_former_defaults(self._asked, self._former_defaults)
            self.cfg = self._asked.replace(self.settled | self.fitted)
            resume.check_settings(self._resumed, self.cfg, self.world.size)
        else:
            self._start_writing()
        self.saved_step = self.first_step = self.step
        self.monitor.forget_warm_up(self.step + _SETTLING_STEPS)
        self.restore(scaler=self.scaler)
        self.count_skipped()
        self.guard.start_watching()

    def start_over(self, changes: Mapping[str, Any] | None = None) -> None:
        """Go back to the last checkpoint, so that the recipe can run again from its top."""
        self.guard.stop_watching()
        self.resources.close()
        self._asked = self._asked.replace(changes or {})
        self.cfg, self._kept = self._asked.replace(self.settled | self.fitted), {}
        self.phase, self.progress = Phase.CHECKING, Progress()
        self.guard = self._new_guard()
        del self.scaler
        vars(self).pop("_data", None)
        gc.collect()
        release_freed_memory()
        if gpu.is_gpu(self.device):
            gpu.api().empty_cache()
        self.monitor.start_over()
        self.open(self.device)  # our own context would make another GPU look emptier

    def begin(self, data: Data) -> None:
        """Work out the run's length. A run whose data has changed is refused here."""
        self._data, self.monitor.cache_bytes = data, data.cache_bytes
        self._plan_steps()
        sizes = ", ".join(f"{len(source):,} {name}" for name, source in data.splits.items())
        outputs = "targets" if self.cfg.task.name == "regression" else "classes"
        log.info(f"Data: {sizes}; {len(data.classes)} {outputs}.")
        self._contents = resume.contents(data)
        compared = {} if "changed_files" in self.cfg.data.as_is else self._contents
        resume.check_ranks(self.world.gather(compared))
        if self._resumed:
            resume.check_data(self._resumed, data, compared)
            if self.world.from_main(self.records.status) == "finished" and self.finished:
                raise AlreadyFinished
            self._start_writing()
            resume.announce(self._resumed, self.total_steps)

    def fit(self, data: Data, model: torch.nn.Module) -> Config:
        """The settings to go on with. If they change the data or the model, the set-up restarts."""
        self.fitter(data, model)
        self._plan_steps()
        return self.cfg

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Log the memory after this block, and name the block if memory runs out in it."""
        self.guard.stage = name
        with self.guard.bounding(self.device) if name in ("forward", "backward") else nullcontext():
            yield
        if self.phase is Phase.SETTING_UP:
            release_freed_memory()  # so that each stage's row shows what the stage has kept
        if name not in _FIRST_STEP_ONLY or name not in self.monitor.stages:
            self.monitor.mark(name, may_estimate=name not in _READ_TRULY)

    def close_at_exit(self, resource: Any) -> None:
        self.resources.callback(resource.close)

    def restore(self, **objects: Stateful) -> None:
        """Load each object's state if the run resumes, and save it in every checkpoint."""
        if self.phase not in (Phase.CHECKING, Phase.SETTING_UP):
            raise UserError("run.restore() belongs in the set-up, before the first step.")
        for name, kept in objects.items():
            if name in (*self._kept, *_OWN_ENTRIES):
                raise UserError(f"A checkpoint has a {name} already. Use another name for yours.")
            if not isinstance(kept, Stateful):
                raise UserError(f"Give {name} a state_dict() and a load_state_dict() to save it.")
            self._kept[name] = kept
            if self._resumed:
                load_state(name, kept, state_in(self._resumed, name))

    def describe(self, metadata: dict[str, Any], resolved: dict[str, Any]) -> None:
        """Entries for each checkpoint's top level, and what the recipe's own `auto`s came to."""
        self.metadata = metadata
        from_model = {key: attrgetter(key)(self.cfg) for key in self.cfg.origin.from_model}
        self.records.announce(self.hardware, resolved | from_model)
        self.guard.announce()

    # Training

    def steps(self, loader: Loader) -> Iterator[Iterator[tuple[Batch, bool]]]:
        """For each step up to the next validation: its batches, and whether each is the last."""
        if self.phase is Phase.SETTING_UP:
            reuse_freed_memory(self.cfg.memory.keep_freed)
            self.phase, self._resumed = Phase.BETWEEN_STEPS, None
        trainer, per_step = self.cfg.trainer, self._plan.accumulate_steps
        every = trainer.eval_every or self.epoch_steps
        validation = min((self.progress.validated_step // every + 1) * every, self.total_steps)
        pause = trainer.stop_after or 0
        steps = range(self.step, min(pause, validation) if pause > self.first_step else validation)
        batches = loader.batches("train", self._plan.batches(steps), self._while_waiting)
        batches = self.monitor.timed(batches)
        self.meter.restart()
        with progress_bar("Training", total=self.total_steps, initial=self.step) as bar:
            for step in steps:
                # The step begins once its first batch is here, so a stop before that can save.
                with self.stage("first_batch"):
                    step_batches = chain([next(batches)], islice(batches, per_step - 1))
                # Dropout and mixup depend on the step and the rank, so no random state is saved.
                rng = seed_position(self.cfg.seed, 2**62 + step * self.world.size + self.world.rank)
                torch.manual_seed(int(rng.integers(2**63)))
                self.phase = Phase.IN_STEP
                yield self._counted(step_batches)
                self.phase, self.progress.step = Phase.BETWEEN_STEPS, step + 1
                self.guard.stage, self.monitor.step = "train", self.step
                if self.step % trainer.log_every == 0 or self.step == validation:
                    bar.set_postfix_str(self._log_training(), refresh=False)
                bar.update()
                self._save_if_due()
                self.guard.check()  # raises for a signal, or when memory runs short
        if self.step < validation:
            raise Interrupted(f"Paused by trainer.stop_after={self.step}.")

    def one_pass(self, loader: Loader, split: str) -> Iterator[Batch]:
        """This rank's share of a split. The run may save and stop between two batches."""
        size, world = len(self._data.splits[split]), self.world
        spans = list(one_pass(size, self.cfg.loader.batch_size, world.rank, world.size))
        batches = loader.batches(split, spans, self._while_waiting)
        with self.stage("validation" if split == "val" else split):
            for batch in progress_bar(split, batches, total=len(spans)):
                if batch.size:
                    with self.guard.bounding(self.device):
                        yield batch
                self.guard.check()

    def validated(self, scores: dict[str, float]) -> None:
        """Log the scores and save, as best.pt too if they are the best so far."""
        if self.scaler.count("skipped") >= self.total_steps:
            raise Diverged.at(self.step, "No step had a finite loss and gradient")
        if not math.isfinite(scores.get("loss", 0)):
            raise Diverged.at(self.step, "The validation loss is not finite")
        scores = self._log_scores("val", scores, f"Step {self.step:,} of {self.total_steps:,}")
        if scores and self.best_metric not in scores:
            names = ", ".join(name for name in scores if name not in ("samples", "skipped"))
            raise UserError(
                f"The task gives no {self.best_metric}. Set task.metric to one of {names}."
            )
        self.save(self.progress.add_validation(scores, self.best_metric, self.higher_is_better))
        if self.finished:
            self.monitor.diagnose()  # now, since whatever has leaked is freed when the recipe ends

    def restore_best(self) -> None:
        """Go back to best.pt for the final test. Nothing is saved after this."""
        self.phase = Phase.ENDING
        names = [n for n, kept in self._kept.items() if not isinstance(kept, torch.optim.Optimizer)]
        names.remove("scaler")

        def best_states() -> dict[str, Any]:
            best = self._checkpoints.of_best(self.progress)
            return {name: state_in(best, name) for name in names}

        for name, state in self.world.from_main(best_states).items():
            load_state(name, self._kept[name], state)

    def tested(self, scores: dict[str, float]) -> None:
        scores = self._log_scores("test", scores, "Best weights")
        self.records.facts |= {f"test_{name}": score for name, score in scores.items()}

    # Logging

    def log(self, **values: Any) -> None:
        """In a step, for the next training row. Anywhere else, the values get a row at once."""
        scalars = as_scalars(values)
        if self.phase is Phase.IN_STEP:
            self.meter.latest |= scalars
        else:
            self.records.log("extra", self.step, {k: v.item() for k, v in scalars.items()})

    def log_mean(self, means: Mapping[str, Any], samples: int) -> None:
        """Means over one batch. The next training row has their mean over all batches and ranks."""
        self.meter.add(means, samples)

    def log_image(self, name: str, images: Any) -> None:
        """One image or a batch, as a PNG in the run directory and to the loggers."""
        self.records.log_image(name, self.step, images)

    def count_skipped(self) -> int:
        """This waits for the device, so the summary uses the last count that was taken."""
        skipped = self.records.facts["skipped_steps"] = self.scaler.count("skipped")
        return skipped

    # Saving

    def save(self, is_best: bool = False) -> None:
        """Rank 0 writes alone, so a save works even after another rank has died."""
        if self.phase is not Phase.BETWEEN_STEPS:
            raise UserError("A run can be saved only between steps. Let run.steps() end first.")
        if not all(map(has_finite_weights, self._kept.values())):
            raise Diverged.at(self.step, "The weights are no longer finite")
        self.phase = Phase.SAVING
        with self.stage("checkpoint"):
            if self.world.is_main:
                self._checkpoints.save(self._checkpoint(), is_best)
        self.phase = Phase.BETWEEN_STEPS
        self.saved_step, self._saved_at = self.step, time.monotonic()

    def _save_if_due(self) -> None:
        trainer = self.cfg.trainer
        by_steps = trainer.checkpoint_every and self.step % trainer.checkpoint_every == 0
        by_time = time.monotonic() - self._saved_at > 60 * trainer.checkpoint_minutes
        if (by_steps or by_time) and self.scaler.is_steady():
            self.save()

    def _checkpoint(self) -> dict[str, Any]:
        states = {name: state_on_cpu(kept) for name, kept in self._kept.items()}
        return {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "model": states.pop("model", None),
            "classes": resume.plain_classes(self._data),
            "precision": self.hardware.precision,
            **self.metadata,
            "training": {
                **states,
                "progress": asdict(self.progress),
                "total_steps": self.total_steps,
                "global_batch": self.global_batch,
                "settings": resume.fixed_settings(self.cfg),
                "secrets": {
                    "salt": self._salt,
                    "digests": resume.secret_digests(self.cfg, self._salt),
                },
                "former_defaults": {
                    key: value
                    for key, value in self._former_defaults.items()
                    if self.cfg.value_of(key) == value
                },
                "fingerprints": resume.fingerprints(self._data),
                "contents": self._contents,
            },
        }

    def _new_guard(self) -> Guard:
        guard = Guard(self.cfg, self.monitor, self._stop, self.world)
        guard.workers.changes = self.fitted
        return guard

    def _plan_steps(self) -> None:
        trainer, world = self.cfg.trainer, self.world
        self._plan = plan_steps(
            self.cfg.loader, self._data, trainer.accumulate_steps, world.rank, world.size
        )
        self.global_batch, self.epoch_steps = self._plan.global_batch, self._plan.steps_in(1)
        self.total_steps = trainer.max_steps or self._plan.steps_in(trainer.epochs)

    def _start_writing(self) -> None:
        self.records.start(self._asked, self.progress)  # so that a resumed run fits itself anew
        self.phase = Phase.SETTING_UP

    def _counted(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, bool]]:
        for number, batch in enumerate(batches, 1):
            self.meter.count(batch.size)
            yield batch, number == self._plan.accumulate_steps

    def _while_waiting(self) -> None:
        """Between steps, a lone rank need not wait for a slow batch before it stops."""
        if self.guard.signalled and self.world.size == 1 and self.phase is not Phase.IN_STEP:
            self.guard.check()

    def _log_training(self) -> str:
        """Returns a few words for the progress bar."""
        values, skipped = self.meter.read(), self.count_skipped()
        streak = max(self.world.gather(self.scaler.count("longest_streak")))
        values |= {"non_finite_steps": streak, "skipped_steps": skipped}
        self.records.log("train", self.step, values)
        if "train" not in self.monitor.stages:
            self.monitor.forget_warm_up(self.step + _SETTLING_STEPS)
            if any(optimizer not in self._kept.values() for optimizer in self.scaler.stepped):
                raise UserError("An optimizer is not being saved. Hand it to run.restore().")
        release_freed_memory()  # the heap's holes would add up, and look just like a leak
        held = self.monitor.mark("train", may_estimate=True)["held_bytes"]
        self.scaler.review(streak, self.step)
        return f"loss {values['loss']:.3f}, {held >> 20:,} MiB"

    def _log_scores(self, split: str, scores: dict[str, float], when: str) -> dict[str, float]:
        size = len(self._data.splits.get(split, ()))
        return scores and self.records.log_scores(split, self.step, scores, size, when)
