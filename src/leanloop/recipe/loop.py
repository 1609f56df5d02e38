"""The training loop. It knows a source, a model and a task, and nothing about images."""

from collections.abc import Iterator
from typing import Any

import torch

from leanloop.console import progress
from leanloop.data.batch import Batch
from leanloop.data.seeding import seed_position
from leanloop.errors import Interrupted
from leanloop.memory.allocator import release_freed_memory
from leanloop.recipe.optimizer import rate_factor
from leanloop.run.scoring import validate
from leanloop.run.state import Run, diverged

NON_FINITE_STEPS = 5  # in a row, before the run counts as diverged


def fit(run: Run) -> None:
    trainer = run.cfg.trainer
    with progress("Training", total=run.total_steps, initial=run.step, unit=" steps") as bar:
        while not run.finished:
            validation, steps = run.next_validation, run.next_steps()
            batches = run.loader.batches("train", run.plan.batches(steps))
            batches = run.records.monitor.timed(batches)
            run.learner.start_training()
            run.meter.restart()
            for _ in steps:
                train_step(run, batches)
                if run.step % trainer.log_every == 0 or run.step == validation:
                    log_training(run, bar)
                bar.update()
                run.save_if_due()
                run.guard.check()  # raises for a signal, or when memory runs short
            if run.step == validation:
                run.save(is_best=validate(run))
            if steps and run.step == trainer.stop_after and not run.finished:
                raise Interrupted(f"Paused by trainer.stop_after={run.step}.")


def train_step(run: Run, batches: Iterator[Batch]) -> None:
    step, learner, plan, stage = run.step, run.learner, run.plan, run.records.stage
    # Dropout and mixup depend on the step and the rank, so there is no random state to save.
    rng = seed_position(run.cfg.seed, 2**62 + step * plan.world_size + plan.rank)
    torch.manual_seed(int(rng.integers(2**63)))
    summed_loss, samples = torch.zeros((), device=learner.hardware.device), 0
    for n in range(plan.accumulate_steps):
        with stage("first_batch"):
            batch = next(batches)
        run.inside_step = True
        with learner.syncing(n == plan.accumulate_steps - 1):
            with stage("forward"):
                loss, size = learner.loss(batch)
            with stage("backward"):
                # Every sample weighs the same, also in a short batch. DDP divides by the ranks.
                weight = size * plan.world_size / plan.global_batch
                learner.scaler.scale(loss * weight).backward()
        summed_loss += loss.detach() * size  # without detach(), the sum would keep every graph
        samples += size
    run.records.monitor.step = step + 1
    with stage("optimizer_step"):
        finite = learner.update(step, rate_factor(run.cfg.schedule, step, run.total_steps))
    run.meter.add(summed_loss, samples, finite)
    run.progress.step, run.unsaved, run.inside_step = step + 1, True, False
    run.records.doing = "train"


def log_training(run: Run, bar: Any) -> None:
    step, values = run.step, run.meter.read()
    values["lr"] = run.cfg.optimizer.lr * rate_factor(run.cfg.schedule, step - 1, run.total_steps)
    run.records.log("train", step, values)
    if "train" not in run.records.monitor.stages:
        run.records.monitor.forget_warm_up()
    release_freed_memory()  # the heap's holes would add up, and look just like a leak
    held = run.records.monitor.mark("train")["held_bytes"]
    bar.set_postfix_str(f"loss {values['loss']:.3f}, {held >> 20:,} MiB", refresh=False)
    if values["non_finite_steps"] >= min(NON_FINITE_STEPS, run.total_steps):
        raise diverged("The loss or its gradient stays non-finite", step)
