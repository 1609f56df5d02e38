"""`TrainingRun.steps` and `one_pass`: which batches come when, and when the run saves and stops."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

import torch

from leanloop.data.batch import Batch
from leanloop.data.loader import Loader
from leanloop.data.order import one_pass
from leanloop.data.seeding import seed_position
from leanloop.memory.allocator import reuse_freed_memory
from leanloop.parts.model import keeps_freed
from leanloop.run.progress import Phase
from leanloop.system.console import progress_bar
from leanloop.system.errors import Interrupted

if TYPE_CHECKING:
    from leanloop.training.run import TrainingRun

Step = Iterator[tuple[Batch, bool]]  # its batches, and whether each is the last


def training_steps(run: "TrainingRun", loader: Loader) -> Iterator[Step]:
    if run.phase is Phase.SETTING_UP:
        reuse_freed_memory(keeps_freed(run.cfg))
        run.phase, run.resumed = Phase.BETWEEN_STEPS, None
    run.eval_batch_size = 0  # a recipe may have left a pass early
    every = run.cfg.trainer.eval_every or run.epoch_steps
    validation = min((run.progress.validated_step // every + 1) * every, run.total_steps)
    pause = run.cfg.trainer.stop_after or 0
    steps = range(run.step, min(pause, validation) if pause > run.first_step else validation)
    batches = loader.batches("train", run.plan.batches(steps), partial(_while_waiting, run))
    batches = run.monitor.timed(batches)
    run.meter.restart()
    with progress_bar("Training", total=run.total_steps, initial=run.step) as bar:
        for step in steps:
            # The step begins once its first batch is here, so a stop before that can save.
            with run.stage("first_batch"):
                step_batches = chain([next(batches)], batches)
            # Dropout and mixup depend on the step and the rank, so no random state is saved.
            rng = seed_position(run.cfg.seed, 2**62 + step * run.world.size + run.world.rank)
            torch.manual_seed(int(rng.integers(2**63)))
            run.phase = Phase.IN_STEP
            yield _counted(run, step_batches)
            if row := run.end_step(Phase.BETWEEN_STEPS, is_last=step + 1 == validation):
                run.scaler.review(int(row["non_finite_steps"]), run.step)
                held = run.monitor.held_bytes >> 20
                bar.set_postfix_str(f"loss {row['loss']:.3f}, {held:,} MiB", refresh=False)
            bar.update()
            if run.is_save_due() and run.scaler.is_steady():
                run.save()
            run.guard.check()  # raises for a signal, or when memory runs short
    if run.step < validation:
        raise Interrupted(f"Paused by trainer.stop_after={run.step}.")


def evaluation_batches(
    run: "TrainingRun", loader: Loader, split: str, size: int
) -> Iterator[Batch]:
    whole = min(size, run.cfg.loader.batch_size) or 1
    most = run.eval_batch_size = min(whole, run.cfg.loader.max_eval_batch_size or whole)
    # Whole batches are cut up, so that each rank keeps its samples, also of a stream of its own.
    shares = one_pass(size, run.cfg.loader.batch_size, run.world.rank, run.world.size)
    spans = [share[start : start + most] for share in shares for start in range(0, whole, most)]
    batches = loader.batches(split, spans, partial(_while_waiting, run))
    with run.stage("validation" if split == "val" else split):
        for batch in progress_bar(split, batches, total=len(spans)):
            if batch.size:
                yield batch
            run.guard.check()
    run.eval_batch_size = 0


def _counted(run: "TrainingRun", batches: Iterator[Batch]) -> Step:
    for number, batch in enumerate(islice(batches, run.plan.accumulate_steps), 1):
        run.meter.count(batch.size)
        yield batch, number == run.plan.accumulate_steps


def _while_waiting(run: "TrainingRun") -> None:
    """Between steps, a lone rank need not wait for a slow batch before it stops."""
    if run.guard.signalled and run.world.size == 1 and run.phase is not Phase.IN_STEP:
        run.guard.check()
