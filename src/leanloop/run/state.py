"""A run in progress: the parts that the loop works with, and saving them."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from leanloop.config import Config
from leanloop.data.loader import Loader
from leanloop.data.order import StepPlan
from leanloop.data.source import Data
from leanloop.errors import Diverged
from leanloop.recipe.model import input_statistics
from leanloop.run.checkpoints import FORMAT_VERSION, Checkpoint, Checkpoints, Progress
from leanloop.run.guard import Guard
from leanloop.run.learner import Learner
from leanloop.run.meter import Meter
from leanloop.run.records import Records
from leanloop.run.resume import fingerprints, fixed_settings
from leanloop.run.world import World


@dataclass
class Run:
    cfg: Config
    world: World
    data: Data
    loader: Loader
    plan: StepPlan
    total_steps: int
    learner: Learner
    progress: Progress
    meter: Meter
    guard: Guard
    records: Records
    checkpoints: Checkpoints
    unsaved: bool = False
    inside_step: bool = False  # the weights and statistics are then between two states
    saved_at: float = field(default_factory=time.monotonic)

    @property
    def step(self) -> int:
        """How many optimizer steps are done."""
        return self.progress.step

    @property
    def finished(self) -> bool:
        return is_finished(self.cfg, self.progress, self.total_steps)

    @property
    def next_validation(self) -> int:
        every = self.cfg.trainer.eval_every or self.plan.steps_in(1)
        due = (self.progress.validated_step // every + 1) * every
        return max(self.step, min(due, self.total_steps))

    def next_steps(self) -> range:
        """Up to the next validation, or to `trainer.stop_after` if that comes first."""
        pause, stop = self.cfg.trainer.stop_after or 0, self.next_validation
        return range(self.step, pause if self.step < pause < stop else stop)

    def while_waiting(self) -> None:
        """Between steps, a lone rank need not wait for a slow batch before it stops."""
        if self.guard.signalled and self.world.size == 1 and not self.inside_step:
            self.guard.check()

    def save_if_due(self) -> None:
        trainer = self.cfg.trainer
        by_steps = trainer.checkpoint_every and self.step % trainer.checkpoint_every == 0
        by_time = time.monotonic() - self.saved_at > 60 * trainer.checkpoint_minutes
        if (by_steps or by_time) and not self.meter.bad_streak:
            self.save()

    def save(self, is_best: bool = False) -> None:
        """Rank 0 writes alone, so a save works even after another rank has died."""
        if not self.learner.is_finite():
            raise diverged("The weights are no longer finite", self.step)
        with self.records.stage("checkpoint"):
            if self.world.is_main:
                on_cpu = tree_map_only(Tensor, Tensor.cpu, self._checkpoint())
                self.checkpoints.save(on_cpu, is_best)
            self.unsaved, self.saved_at = False, time.monotonic()

    def _checkpoint(self) -> Checkpoint:
        """Plain values only, so that it loads with `weights_only=True`."""
        cfg = self.cfg
        preprocessing: dict[str, Any] = {
            "image_size": cfg.data.image_size,
            "eval_crop": cfg.augment.eval_crop,
            "value_range": cfg.data.value_range,
            **input_statistics(self.learner.model),
        }
        return {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "model": dict(self.learner.validated.state_dict()),
            "classes": self.data.classes,
            "architecture": cfg.model.model_dump(include={"builder", "name", "dropout", "options"}),
            "preprocessing": preprocessing,
            "data": {"root": cfg.data.root, "labels": cfg.data.labels},
            "training": {
                **self.learner.state_dict(),
                "progress": asdict(self.progress),
                "total_steps": self.total_steps,
                "global_batch": self.plan.global_batch,
                "settings": fixed_settings(cfg),
                "fingerprints": fingerprints(self.data),
            },
        }


def is_finished(cfg: Config, progress: Progress, total_steps: int) -> bool:
    out_of_patience = cfg.trainer.patience is not None and progress.stale >= cfg.trainer.patience
    return progress.validated_step >= total_steps or out_of_patience


def diverged(what: str, step: int) -> Diverged:
    return Diverged(
        f"{what} at step {step}. The last good checkpoint is kept. Start a new run with a lower "
        "optimizer.lr or with optimizer.clip_norm=1, or try trainer.precision=fp32."
    )
