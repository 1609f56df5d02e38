"""`Run.epochs` and `Run.steps`: when someone's own loop logs, saves and stops."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

from leanloop.data.dataloader import DataLoader
from leanloop.run.accumulation import Accumulation
from leanloop.run.checkpoints import state_in
from leanloop.run.cursor import Cursor
from leanloop.run.position import Position
from leanloop.run.progress import Phase
from leanloop.run.states import load_state, set_trainable
from leanloop.system.console import first_few, log
from leanloop.system.errors import UserError

if TYPE_CHECKING:
    from leanloop.run.run import Run


class OwnLoop:
    """A checkpoint is taken only when a batch is about to be handed out, or at the very end.

    So a resumed pass is never empty, and the code after it finds the variables that a step sets.
    """

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.position = Position(self._saved_position(), run.kept, self._load_again)
        self.accumulation = Accumulation(run.kept)
        run.resources.callback(self.accumulation.close)
        self._saved_epoch = self.position.epoch
        self._ended_step = self._checked_step = run.step

    def epochs(self, count: int) -> Iterator[int]:
        if resumed := self._run.resumed:  # an earlier epoch may have unfrozen some layers
            set_trainable(self._run.kept, resumed["training"]["trainable"])
        yield from self.position.epochs(count)
        self.end()

    def steps(self, loader: Iterable[Any]) -> Iterator[Any]:
        if isinstance(loader, tqdm):  # the bar would hide what kind of loader it has
            loader.iterable = self.steps(loader.iterable)
            yield from loader
            return
        run = self._run
        if run.phase is Phase.IN_STEP:
            raise UserError(
                "Two run.steps() cannot run at once. Loop over the inner loader itself."
            )
        if run.phase is Phase.SETTING_UP:
            self._end_set_up()
        if not (started := self.position.start_pass(loader)):
            return
        cursor, batches = started[0], run.monitor.timed(started[1])
        for each in DataLoader.alive:  # this one's workers start with its first batch
            each.supervisor = run.guard.workers
        run.resumed = started = None
        run.meter.restart()
        try:
            while fetched := self._next(cursor, batches):
                run.batch = cursor.batches
                cursor.advance()
                self.accumulation.start_step()
                run.meter.count(_count_samples(fetched[0]))
                run.phase, run.guard.stage = Phase.IN_STEP, "train"
                yield fetched.pop()
                run.end_step(Phase.OUTSIDE_STEPS, is_last=cursor.batches == cursor.length)
        finally:
            batches.close()  # or a stop's traceback would keep the loader's workers alive
            self._leave_step()

    def end(self) -> None:
        run = self._run
        self._leave_step()
        if run.step > self._ended_step:
            self.position.mark(None)
            run.phase, self._ended_step = Phase.BETWEEN_STEPS, run.step
            run.save()
            run.monitor.diagnose()  # now, since whatever has leaked may be freed after the loop
        if any(run.world.gather(run.guard.signalled)):
            raise run.stop.interruption
        run.phase = Phase.SETTING_UP  # nothing is left to save, so a signal need not wait

    def _leave_step(self) -> None:
        """A `break` may come before a step's work or after it."""
        if self._run.phase is Phase.IN_STEP:
            self._run.phase = Phase.OUTSIDE_STEPS
            self._run.progress.step += self.accumulation.has_trained

    def _next(self, cursor: Cursor, batches: Iterator[Any]) -> list[Any]:
        """A list of the next batch, which is empty at the end. The run may save and stop here."""
        run = self._run
        run.phase = Phase.OUTSIDE_STEPS
        may_stop = run.step > run.first_step and not self.accumulation.is_under_way
        if may_stop:
            self.position.mark(cursor)
        # A signal may have killed the workers, and the batch is not needed for stopping.
        fetched: list[Any] = [None]
        if not (may_stop and run.guard.signalled and cursor.batches < (cursor.length or 0)):
            try:
                with run.stage("first_batch"):
                    fetched = list(islice(batches, 1))
            except Exception:
                if not run.guard.signalled:
                    raise
                if not may_stop:
                    raise run.stop.interruption from None
        if fetched and may_stop:
            run.phase, run.guard.stage = Phase.BETWEEN_STEPS, "train"
            is_due = run.is_save_due() or self.position.epoch > self._saved_epoch
            if max(run.world.gather_numbers([is_due]))[0]:
                run.save()
                self._saved_epoch = self.position.epoch
            is_rare, self._checked_step = run.step > self._checked_step + 1, run.step
            run.guard.check(is_rare)  # raises for a signal, or when memory runs short
        return fetched

    def _end_set_up(self) -> None:
        run, sampler = self._run, self._run.monitor.sampler
        sampler.main_peak = sampler.estimate().main.anonymous  # the set-up's own peak is over
        if run.resumed:
            saved = {*run.resumed["training"], *(["model"] if run.resumed["model"] else [])}
            if left_out := sorted(saved - {*run.kept, *run.OWN_ENTRIES}):
                raise UserError(
                    f"The checkpoint has a state for {first_few(left_out)}. Hand that to "
                    "run.restore() before the loop, or start a new run_dir."
                )

    def _load_again(self, loader: Any) -> None:
        """The top of the epoch has run a second time, and may have stepped a scheduler."""
        assert self._run.resumed
        set_trainable(self._run.kept, self._run.resumed["training"]["trainable"])
        for name, kept in self._run.kept.items():
            if kept is not loader:
                load_state(name, kept, state_in(self._run.resumed, name))

    def _saved_position(self) -> dict[str, Any] | None:
        run = self._run
        if not run.resumed:
            return None
        if "positions" not in run.resumed["training"]:
            raise UserError(f"{run.folder} holds a run of leanloop train. Choose another run_dir.")
        if not (positions := run.resumed["training"]["positions"]):
            raise UserError(
                f"Only best.pt is usable in {run.folder}, and it does not say where the loop was. "
                "Move it away, or start a new run_dir."
            )
        if len(positions) != run.world.size:
            raise UserError(
                f"This run cannot resume: it had {len(positions)} ranks and has {run.world.size} "
                "now. Undo that, or start a new run_dir."
            )
        position: dict[str, Any] = positions[run.world.rank]
        if position["is_over"]:
            log.info(f"This run left its loop at step {run.step:,}, so it has no further steps.")
        else:
            log.info(f"Resuming at step {run.step:,}.")
        return position


def _count_samples(batch: Any) -> int:
    """The length of its first tensor."""
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()), 0)
