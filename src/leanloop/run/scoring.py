"""Validation and the final test: every sample counted exactly once, over all ranks."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from leanloop.console import log, progress
from leanloop.data.order import one_pass
from leanloop.errors import UserError
from leanloop.run.checkpoints import read_checkpoint
from leanloop.run.state import Run, diverged


def validate(run: Run) -> bool:
    """Score the current weights and note the result. Returns whether they are the best so far."""
    state, task = run.progress, run.learner.task
    scores = {}
    if "val" in run.data.splits:
        with run.records.stage("validation"):
            scores = score(run, "val")
        if not math.isfinite(scores.get("loss", 0)):
            raise diverged("The validation loss is not finite", state.step)
        _announce(run, "val", scores)

    gain = 1.0
    if scores and state.best:
        gain = scores[task.best_metric] - state.best[task.best_metric]
        gain = gain if task.higher_is_better else -gain
    state.validated_step, state.stale = state.step, 0 if gain > 0 else state.stale + 1
    if gain >= 0:  # of two that tie, the one trained longer
        state.best_step, state.best = state.step, scores
    return gain >= 0


def final_test(run: Run) -> dict[str, float]:
    """The best weights' test scores. Call it last: it replaces the weights in the model."""
    if "test" not in run.data.splits:
        return {}

    def best_weights() -> dict[str, Tensor]:
        try:
            return dict(read_checkpoint(run.checkpoints.best)["model"])
        except UserError as problem:
            log.warning(f"{problem} The test scores the last weights instead.")
            return dict(run.learner.validated.state_dict())

    run.learner.validated.load_state_dict(run.world.from_main(best_weights))
    with run.records.stage("test"):
        scores = score(run, "test")
    _announce(run, "test", scores)
    return scores


def score(run: Run, split: str) -> dict[str, float]:
    learner, world, size = run.learner, run.world, len(run.data.splits[split])
    model = learner.validated.eval()  # not DDP's wrapper, which would wait for idle ranks
    world.share_buffers(model)
    spans = list(one_pass(size, run.cfg.loader.batch_size, world.rank, world.size))
    totals: dict[str, Tensor] = {}
    samples = 0
    for batch in progress(split, run.loader.batches(split, spans), total=len(spans)):
        if batch.size:
            with torch.no_grad(), learner.hardware.autocast():
                part = learner.task.totals(model, batch.to(learner.hardware.device))
            totals = _added([totals, part])
            samples += batch.size
        run.guard.check()

    parts = world.gather({name: total.cpu() for name, total in totals.items()})
    if not (samples := sum(world.gather(samples))):
        log.warning(f"None of the {size} {split} samples can be read, so there is no score.")
        return {}
    scores = {name: float(v) for name, v in learner.task.metrics(_added(parts), samples).items()}
    return scores | {"samples": samples, "skipped": size - samples}


def _added(parts: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    totals: dict[str, Tensor] = {}
    for part in parts:
        for name, value in part.items():
            totals[name] = totals.get(name, 0) + value
    return totals


def _announce(run: Run, split: str, scores: dict[str, float]) -> None:
    if not scores:
        return
    run.records.log(split, run.step, scores)
    shown = ", ".join(f"{k} {v:.4f}" for k, v in scores.items() if k not in ("samples", "skipped"))
    left_out = f"; {scores['skipped']:,} unreadable left out" if scores["skipped"] else ""
    when = f"Step {run.step:,} of {run.total_steps:,}" if split == "val" else "Best weights"
    log.info(f"{when}: {split} {shown} ({scores['samples']:,} samples{left_out})")
