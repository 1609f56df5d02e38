"""The `Run` that a recipe gets. Settings decide its length, its batches and its seeds."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from leanloop.config.hydra_record import write_hydra_record
from leanloop.config.overrides import in_run_dir, to_yaml
from leanloop.config.references import concealed
from leanloop.config.schema import TERMS, Config
from leanloop.data.batch import Batch
from leanloop.data.loader import Loader
from leanloop.data.source import Data
from leanloop.data.streams.numbered import Bookmark
from leanloop.memory import gpu
from leanloop.memory.allocator import release_freed_memory, stop_keeping_large_blocks
from leanloop.memory.terms import using_terms
from leanloop.parts.data import open_loader, plan_steps
from leanloop.parts.hardware import set_up_hardware
from leanloop.parts.loggers import logger_makers
from leanloop.parts.scaler import GradScaler, diverged
from leanloop.parts.task import choose_metric
from leanloop.run.checkpoints import state_in
from leanloop.run.guard import Guard
from leanloop.run.lifetime import Claim
from leanloop.run.progress import Phase, Progress
from leanloop.run.run import Run
from leanloop.run.states import load_state
from leanloop.store.files import write_text
from leanloop.store.outputs import copy_foreign_aside
from leanloop.system.console import log
from leanloop.system.errors import AlreadyFinished, Diverged, Stop, UserError
from leanloop.system.nested import as_overrides, leaves
from leanloop.training.metadata import describe_run, resolved_settings
from leanloop.training.resume import Identity, announce_resume, check_settings, resume_command
from leanloop.training.steps import Step, evaluation_batches, training_steps


class TrainingRun(Run):
    """A recipe calls `begin`, `restore`, and then `steps` and `validated` until it is finished.

    The position in the data and all random state follow from `step`, so nothing is replayed.
    """

    OWN_ENTRIES = (
        *("progress", "total_steps", "global_batch", "settings", "former_defaults"),
        *("fingerprints", "contents", "secrets", "stream"),
    )

    def __init__(self, cfg: Config, claim: Claim) -> None:
        super().__init__(
            memory_limit=cfg.memory.limit,
            log_every=cfg.trainer.log_every,
            checkpoint_every=cfg.trainer.checkpoint_every,
            checkpoint_minutes=cfg.trainer.checkpoint_minutes,
            report=cfg.trainer.report,
            probe=cfg.memory.probe,
        )
        self._asked, self._claimed = in_run_dir(cfg, claim.folder), claim
        self.cfg = self._asked
        self.fitted: dict[str, Any] = {}  # what memory.fit has changed
        self.settled: dict[str, Any] = {}  # what an `auto` came to, once the memory was known
        self.bounds_allocations = True  # until that refuses something that takes no memory
        self.eval_batch_size = 0  # of the evaluation that is under way, if one is
        self.fitter: Callable[[Data, nn.Module], None] = lambda data, model: None

    @property
    def finished(self) -> bool:
        patience = self.cfg.trainer.patience or math.inf
        return self.progress.validated_step >= self.total_steps or self.progress.stale >= patience

    # Setting up

    def begin(self, data: Data) -> None:
        """Work out the run's length. A run whose data has changed is refused here."""
        self._data, self.monitor.cache_bytes = data, data.cache_bytes
        self._plan_steps()
        sizes = ", ".join(f"{len(source):,} {name}" for name, source in data.splits.items())
        outputs = "targets" if self.cfg.task.name == "regression" else "classes"
        log.info(f"Data: {sizes}; {len(data.classes)} {outputs}.")
        self._identity.check_data(self.cfg, data, self.resumed, self.world)
        self.records.facts["fingerprints"] = {k: v.fingerprint for k, v in data.splits.items()}
        if self.resumed:
            if self.world.from_main(self.records.status) == "finished" and self.finished:
                raise AlreadyFinished(f"This run has finished. {self._how_to_extend()}")
            self._start_writing(self._write_settings)
            announce_resume(self.resumed, self.total_steps)
            # The bookmark is rank 0's, so a rank with a stream of its own skips instead.
            if (stream := data.streams.get("train")) and (
                stream.readers == 1 or self.world.is_main
            ):
                stream.bookmark = Bookmark(*self.resumed["training"]["stream"])

    def fit_to_memory(self, model: nn.Module) -> Config:
        """The settings to go on with. If they change the data or the model, the set-up restarts."""
        self.fitter(self._data, model)
        self._plan_steps()
        return self.cfg

    def open_loader(self) -> Loader:
        """Its workers start now. The guard watches them, and the run ends them."""
        ranks, skipped = self.world.machine.ranks, self.folder / "skipped.csv"
        self.guard.start_watching(self.bounds_allocations)
        loader = open_loader(self.cfg, self._data, self.device, ranks, skipped, self.guard.workers)
        self.resources.callback(loader.close)
        if self.device.type != "cpu" or self.cfg.trainer.compile:
            self.guard.stop_bounding()
        self._resolved = resolved_settings(self.cfg, self.hardware, loader)
        return loader

    def describe(self, model: nn.Module, task: Any) -> None:
        """End the set-up: choose the metric, and note what the other verbs need to know."""
        choose_metric(self.cfg.task, task)
        self.best_metric, self.higher_is_better = task.best_metric, task.higher_is_better
        self.metadata |= describe_run(self.cfg, model, task, self._data)
        self.metadata["precision"] = self.hardware.precision
        self.records.facts |= {"resolved": self._resolved, "hardware": self.hardware.describe()}
        log.info(f"Using {' '.join(as_overrides(self._resolved))}")
        self.guard.announce()

    # Training

    def epochs(self, count: int) -> Iterator[int]:
        raise UserError("trainer.epochs decides this run's length. Loop until run.finished.")

    def steps(self, loader: Loader) -> Iterator[Step]:  # type: ignore[override]
        """For each step up to the next validation: its batches, and whether each is the last."""
        return training_steps(self, loader)

    def one_pass(self, loader: Loader, split: str) -> Iterator[Batch]:
        """This rank's share of a split. The run may save and stop between two batches."""
        return evaluation_batches(self, loader, split, len(self._data.splits[split]))

    def validated(self, scores: Mapping[str, Any]) -> None:
        """Log the scores and save, as best.pt too if they are the best so far."""
        if self.scaler.count("skipped") >= self.total_steps:
            raise self._diverged("No step had a finite loss and gradient")
        if not math.isfinite(scores.get("loss", 0)):
            raise self._diverged("The validation loss is not finite")
        logged = self._log_scores("val", scores, f"Step {self.step:,} of {self.total_steps:,}")
        self.save(self._add_validation(logged))
        if self.finished:
            self.monitor.diagnose()  # now, since whatever has leaked is freed when the recipe ends

    def restore_best(self) -> None:
        """Go back to best.pt for the final test. Nothing is saved after this."""
        self.phase = Phase.ENDING
        names = [n for n, kept in self.kept.items() if not isinstance(kept, torch.optim.Optimizer)]
        names.remove("scaler")

        def best_states() -> dict[str, Any]:
            best = self._checkpoints.of_best(self.progress)
            return {name: state_in(best, name) for name in names}

        for name, state in self.world.from_main(best_states).items():
            load_state(name, self.kept[name], state)

    def tested(self, scores: Mapping[str, Any]) -> None:
        logged = self._log_scores("test", scores, "Best weights")
        self.records.facts |= {f"test_{name}": score for name, score in logged.items()}

    # What lifetime.py and fitting.py call

    def open(self, device: torch.device | None = None) -> None:
        """Choose the hardware, and find the checkpoint to resume from."""
        self.monitor.resets_device_peak, self.records.fitted = True, self.fitted
        with self.stage("start"):
            ranks = self.world.machine.ranks
            self.hardware = set_up_hardware(self.cfg, ranks, self.resources, device)
        self.device, self.scaler = self.hardware.device, GradScaler(self.hardware)
        self._read_checkpoint()
        self._identity = Identity.of(self.resumed)
        if self.resumed:
            self._asked = self._identity.with_former_defaults(self._asked)
            self.cfg = self._asked.replace(self.settled | self.fitted)
            check_settings(self.resumed, self.cfg, self.world.size)
        else:
            self._start_writing(self._write_settings)
        self.restore(scaler=self.scaler)
        self._count_skipped()
        self.resources.callback(stop_keeping_large_blocks)
        # Ranks cannot start over if the bound refuses a mapped file, so by default it comes
        # only after their data and their model.
        may_bound = self.world.size == 1 or self.memory_limit != "auto"
        self.guard.start_watching(self.bounds_allocations and may_bound)

    def start_over(self, changes: Mapping[str, Any] | None = None) -> None:
        """Go back to the last checkpoint, so that the recipe can run again from its top."""
        self.guard.stop_watching()
        self.resources.close()
        self._asked = self._asked.replace(changes or {})
        self.cfg, self.kept = self._asked.replace(self.settled | self.fitted), {}
        self.phase, self.progress, self.eval_batch_size = Phase.CHECKING, Progress(), 0
        self.guard = self._new_guard()
        del self.scaler
        vars(self).pop("_data", None)
        gc.collect()
        release_freed_memory()
        if gpu.is_gpu(self.device):
            gpu.api().empty_cache()
        self.monitor.start_over()
        first_step = self.first_step
        self.open(self.device)  # our own context would make another GPU look emptier
        self.first_step = first_step  # or trainer.stop_after might seem to have passed already

    def finish(self) -> None:
        self.phase = Phase.ENDING
        # An early score may be undefined by chance, but if all of them are, nothing chose best.pt.
        if math.isnan(self.best_score or 0):
            raise UserError(
                f"{self.best_metric} was not defined at any validation, so best.pt only has the "
                "last weights. Start a new run with task.metric=loss."
            )
        if self.step < self.total_steps:
            stale = self.progress.stale
            log.info(f"Stopped early: no better in {stale} validations (trainer.patience).")
        if self.best_score is not None and (best := self.progress.best_step) != self.step:
            log.info(f"best.pt is from step {best}: val {self.best_metric} {self.best_score:.4f}")
        self.scaler.announce_skips(self.step)

    def explain(self, error: BaseException) -> Stop | None:
        return self.guard.explain(error)  # fitting.py has added the advice

    def save_before_stopping(self) -> None:
        super().save_before_stopping()
        self._count_skipped()
        self.scaler.announce_skips(self.step)

    def how_to_resume(self) -> str:
        return resume_command(self.folder)

    def _claim(self, stack: ExitStack) -> Claim:
        stack.enter_context(using_terms(TERMS))
        return self._claimed

    def _new_guard(self) -> Guard:
        may_change = self.cfg.memory.fit != "off"
        guard = Guard(self.memory_limit, self.monitor, self.stop, self.world, may_change)
        guard.workers.changes = self.fitted
        return guard

    def _training_entries(self) -> dict[str, Any]:
        """Nothing here asks the other ranks, so a save works even after one of them has died."""
        lengths: dict[str, Any] = {
            "total_steps": self.total_steps,
            "global_batch": self.global_batch,
        }
        if stream := self._data.streams.get("train"):
            lengths["stream"] = list(stream.bookmark)
        return lengths | self._identity.entries(self.cfg)

    def _training_values(self) -> dict[str, float]:
        if any(optimizer not in self.kept.values() for optimizer in self.scaler.stepped):
            raise UserError("An optimizer is not being saved. Hand it to run.restore().")
        values, streak = {"loss": math.nan} | self.meter.read(), self.scaler.count("longest_streak")
        values["non_finite_steps"] = max(self.world.gather(streak))
        return values | {"skipped_steps": self._count_skipped()}

    def _diverged(self, what: str) -> Diverged:
        return diverged(self.step, what)

    def _write_settings(self) -> None:
        cfg = self._asked  # so that a resumed run fits itself anew
        makers = logger_makers(cfg, run_dir=self.folder, step=self.step)
        copy_foreign_aside(self.folder, "config.yaml")
        write_text(self.folder / "config.yaml", to_yaml(cfg))
        write_hydra_record(cfg, self.folder, is_first_start=not self.step)
        self.records.start_loggers(makers, dict(leaves(concealed(cfg, "", cfg.as_dict()))))

    def _plan_steps(self) -> None:
        self.plan = plan_steps(self.cfg, self._data, self.world.rank, self.world.size)
        self.global_batch, self.epoch_steps = self.plan.global_batch, self.plan.steps_in(1)
        trainer = self.cfg.trainer
        self.total_steps = trainer.max_steps or self.plan.steps_in(trainer.epochs)
        self.monitor.last_step = self.total_steps

    def _count_skipped(self) -> int:
        """This waits for the device, so the summary uses the last count that was taken."""
        skipped = self.records.facts["skipped_steps"] = self.scaler.count("skipped")
        return skipped

    def _log_scores(self, split: str, scores: Mapping[str, Any], when: str) -> dict[str, float]:
        """Returns them as they were logged, or nothing if no sample was scored."""
        if not scores:
            return {}
        size, samples = len(self._data.splits[split]), scores["samples"]
        size -= self._data.streams[split].padding if split in self._data.streams else 0
        if not samples:
            log.warning(f"None of the {size} {split} samples can be read, so there is no score.")
            return {}
        shown = ", ".join(f"{k} {v:.4f}" for k, v in scores.items() if k != "samples")
        left_out = f"; {size - samples:,} unreadable left out" if samples < size else ""
        log.info(f"{when}: {split} {shown} ({samples:,} samples{left_out})")
        logged = {**scores, "skipped": size - samples}
        self.records.log(split, self.step, logged)
        return logged

    def _how_to_extend(self) -> str:
        trainer = self.cfg.trainer
        limits = ["trainer.max_steps" if trainer.max_steps else "trainer.epochs"]
        if self.progress.validated_step < self.total_steps:
            limits = []
        if trainer.patience and self.progress.stale >= trainer.patience:
            limits.append("trainer.patience")
        return f"To extend it, raise {' and '.join(limits)}."
