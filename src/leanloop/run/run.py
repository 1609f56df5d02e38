"""`Run`: the memory log, the guard, checkpoints and logs, around a loop that stays the caller's."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, Self, TypeVar

from leanloop.memory.allocator import release_freed_memory
from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.sizes import checked_limit
from leanloop.memory.terms import term, using_terms
from leanloop.run.checkpoints import Checkpoint, Checkpoints, state_in
from leanloop.run.directions import direction_of, is_higher_better
from leanloop.run.guard import Guard
from leanloop.run.lifetime import Claim, as_a_guest, claim_run, exiting_on_stop, running
from leanloop.run.loggers import makers_for
from leanloop.run.meter import Meter, as_scalars
from leanloop.run.own_loop import OwnLoop
from leanloop.run.progress import Phase, Progress
from leanloop.run.records import Records
from leanloop.run.states import (
    Stateful,
    as_stateful,
    has_finite_weights,
    load_state,
    state_on_cpu,
    trainable,
)
from leanloop.run.torch_workers import outliving_workers
from leanloop.store.upgrade import FORMAT_VERSION
from leanloop.system.errors import Diverged, OutOfMemory, Stop, UserError

T = TypeVar("T")
_FIRST_STEP_ONLY = ("first_batch", "forward", "backward", "optimizer_step")
# Workers copy pages unseen as they start. Any other row is an estimate if a reading costs too much.
_ALWAYS_PSS = ("workers", "first_batch")
# However long they take, the heap and the workers still grow during so many steps.
SETTLING_STEPS = 20


class Run:
    """It saves and stops only between two steps. A stop exits with 75 (a signal) or 3 (memory).

    with Run("outputs/mine", memory_limit="8GiB") as run:
        run.restore(model=model, optimizer=optimizer)
        for epoch in run.epochs(6):
            for images, labels in run.steps(loader):
                ...
    """

    # The names in a checkpoint's "training" that `restore` must leave free.
    OWN_ENTRIES: tuple[str, ...] = ("progress", "positions", "trainable")

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        memory_limit: str | int = "auto",
        best_metric: str | None = None,
        higher_is_better: bool | None = None,
        log_every: int = 10,
        checkpoint_every: int | None = None,
        checkpoint_minutes: float = 5,
        loggers: Iterable[Any] = (),
        report: bool = True,
        probe: bool = True,
    ) -> None:
        try:
            self.memory_limit = checked_limit(memory_limit)
        except ValueError as error:
            raise UserError(f"memory_limit: {error}.") from None
        if log_every < 1:
            raise UserError("log_every counts steps, so give 1 or more.")
        self._run_dir = run_dir and os.path.abspath(os.path.expanduser(run_dir))
        self.best_metric, self.higher_is_better = best_metric, higher_is_better
        self._log_every, self._loggers, self.wants_report = log_every, loggers, report
        self._checkpoint_every, self._checkpoint_minutes = checkpoint_every, checkpoint_minutes
        self.phase, self.progress, self._probe = Phase.CHECKING, Progress(), probe
        self.saved_step = self.first_step = 0
        self.batch = 0  # the number of the present batch in its pass
        self.metadata: dict[str, Any] = {}  # entries for each checkpoint's top level
        self.resources = ExitStack()
        self.kept: dict[str, Stateful] = {}
        self.resumed: Checkpoint | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.folder, self.world, self.stop, git = self._claim(stack)
            self.stop.can_wait = lambda: self.phase not in (Phase.CHECKING, Phase.SETTING_UP)
            self.monitor = MemoryMonitor(
                limit=self.memory_limit, rank=self.world.rank, probe=self._probe
            )
            self.guard = self._new_guard()
            self.guard.folder = self.folder
            self.records = Records(self.folder, self.monitor, self.world, git)
            self.meter = Meter(self.monitor, self.world)
            self._checkpoints, self._saved_at = Checkpoints(self.folder), time.monotonic()
            stack.enter_context(running(self))
            self._lifetime = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> bool | None:
        return self._lifetime.__exit__(*exception)

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self.progress.step

    @property
    def best_score(self) -> float | None:
        return (self.progress.best or {}).get(self.best_metric or "")

    def restore(self, **objects: Any) -> None:
        """Load each object's state if the run resumes, and save it in every checkpoint."""
        if self.phase is not Phase.SETTING_UP and not self.resumed:
            raise UserError("run.restore() belongs in the set-up, inside the `with` block.")
        for name, kept in objects.items():
            if name in (*self.kept, *self.OWN_ENTRIES):
                raise UserError(f"A checkpoint has a {name} already. Use another name for yours.")
            self.kept[name] = as_stateful(name, kept)
            if self.resumed:
                load_state(name, self.kept[name], state_in(self.resumed, name))

    def epochs(self, count: int) -> Iterator[int]:
        """`range(count)`, from the epoch in which the run had stopped."""
        return self._loop.epochs(count)

    def steps(self, loader: Iterable[T]) -> Iterator[T]:
        """The loader's batches, from the one before which the run had stopped."""
        return self._loop.steps(loader)

    def validated(self, scores: Mapping[str, Any]) -> None:
        """Log the scores, and write best.pt if they are the best so far."""
        if not isinstance(scores, Mapping):
            raise UserError('run.validated() takes a dict of scores, such as {"loss": loss}.')
        if self._loop.position.is_behind:
            return
        scores = {name: score.item() for name, score in as_scalars(scores).items()}
        self.records.log("val", self.step, scores)
        if self._add_validation(scores) and self.world.is_main and self.kept:
            # The other ranks may not be here, so this is no checkpoint to resume from.
            self._checkpoints.save_best(self._checkpoint({"positions": None}))

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Log the memory after this block, and name the block if memory runs out in it."""
        self.guard.enter_stage(name)
        yield
        if self.phase is Phase.SETTING_UP:
            release_freed_memory()  # so that each stage's row shows what the stage has kept
        if name not in _FIRST_STEP_ONLY or name not in self.monitor.stages:
            self.monitor.mark(name, may_estimate=name not in _ALWAYS_PSS)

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

    def save(self, is_best: bool = False) -> None:
        if self.phase is not Phase.BETWEEN_STEPS:
            raise UserError("A run can be saved only between steps. Let run.steps() end first.")
        if not self.kept:  # a resumed run would skip its steps, and have nothing to show for them
            return
        if not all(map(has_finite_weights, self.kept.values())):
            raise self._diverged("The weights are no longer finite")
        self.phase = Phase.SAVING
        with self.stage("checkpoint"):
            entries = self._training_entries()
            if self.world.is_main:
                self._checkpoints.save(self._checkpoint(entries), is_best)
        self.phase = Phase.BETWEEN_STEPS
        self.saved_step, self._saved_at = self.step, time.monotonic()

    # What lifetime.py calls

    def open(self) -> None:
        self.monitor.mark("start")
        if self.world.from_main(self._checkpoints.has_more_than_best):
            self._read_checkpoint()
        self._loop = OwnLoop(self)
        self._start_writing(lambda: None)
        makers = makers_for(self._loggers, run_dir=self.folder, step=self.step)
        self.records.start_loggers(makers, {})
        self.guard.announce()
        self.guard.start_watching()

    def finish(self) -> None:
        self._loop.end()

    def explain(self, error: BaseException) -> Stop | None:
        """Any shortage of memory with advice, or the signal that has killed a loader's workers."""
        if self.guard.signalled and isinstance(error, Exception) and not isinstance(error, Stop):
            return self.stop.interruption
        shortage = self.guard.explain(error)
        if shortage and shortage.part in ("step", "device"):
            return OutOfMemory(f"{shortage} To make room, lower batch_size or num_workers.")
        return shortage

    def save_before_stopping(self) -> None:
        self.save()

    def how_to_resume(self) -> str:
        if not self.kept:
            return "hand the model and the optimizer to run.restore(), or nothing is saved."
        return f"run the same code again, with leanloop.Run({str(self.folder)!r})."

    # What a subclass may change

    def _claim(self, stack: ExitStack) -> Claim:
        for context in (using_terms({}), as_a_guest(), exiting_on_stop(), outliving_workers()):
            stack.enter_context(context)
        return stack.enter_context(claim_run(self._run_dir or None))

    def _new_guard(self) -> Guard:
        return Guard(self.memory_limit, self.monitor, self.stop, self.world)

    def _training_entries(self) -> dict[str, Any]:
        positions = self.world.gather(self._loop.position.state_dict())
        return {"positions": positions, "trainable": trainable(self.kept)}

    def _training_values(self) -> dict[str, float]:
        self._loop.accumulation.refuse_unsaved_optimizer()
        return self.meter.read()

    def _diverged(self, what: str) -> Diverged:
        return Diverged(f"{what}, so the run stops at step {self.step}. Lower the learning rate.")

    # What every run shares

    def _read_checkpoint(self) -> None:
        self.resumed = self.world.from_main(self._checkpoints.latest)
        if self.resumed:
            self.progress = Progress(**self.resumed["training"]["progress"])
        self.saved_step = self.first_step = self.step

    def _start_writing(self, write_settings: Callable[[], None]) -> None:
        self.monitor.forget_warm_up(self.step + SETTLING_STEPS)
        self.records.start(self.progress, write_settings, self.wants_report)
        self.phase = Phase.SETTING_UP

    def end_step(self, phase: Phase, is_last: bool) -> dict[str, float] | None:
        """Returns the values of the row, if one was logged."""
        self.phase, self.progress.step = phase, self.step + 1
        self.guard.stage, self.monitor.step = "train", self.step
        if self.step % self._log_every and not is_last:
            return None
        values = self._training_values()
        self.records.log("train", self.step, values)
        if "train" not in self.monitor.stages:
            self.monitor.forget_warm_up(self.step + SETTLING_STEPS)
        release_freed_memory()  # the heap's holes would add up, and look just like a leak
        self.monitor.mark("train", may_estimate=True)
        return values

    def is_save_due(self) -> bool:
        by_steps = self._checkpoint_every and self.step % self._checkpoint_every == 0
        return bool(by_steps) or time.monotonic() - self._saved_at > 60 * self._checkpoint_minutes

    def _add_validation(self, scores: dict[str, float]) -> bool:
        """Whether these weights are the best so far."""
        ranked = sorted(scores, key=lambda name: (name != "loss", is_higher_better(name) is None))
        metric = self.best_metric or next(iter(ranked), "loss")
        if scores and metric not in scores:
            names = ", ".join(name for name in scores if name not in ("samples", "skipped"))
            raise UserError(
                f"There is no score {metric}. Set {term('best_metric')} to one of {names}."
            )
        if self.higher_is_better is None:
            self.higher_is_better = direction_of(metric)
        self.best_metric = metric
        return self.progress.add_validation(scores, metric, self.higher_is_better)

    def _checkpoint(self, entries: dict[str, Any]) -> Checkpoint:
        states = {name: state_on_cpu(kept) for name, kept in self.kept.items()}
        return {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "model": states.pop("model", None),
            **self.metadata,
            "training": {**states, "progress": asdict(self.progress), **entries},
        }
