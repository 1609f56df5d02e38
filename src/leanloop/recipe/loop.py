"""The training run from top to bottom: the loop, the set-up, the step and the evaluation."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from leanloop.parts import (
    BatchNormGuard,
    create_normalize,
    evaluating,
    head_names,
    split_loss,
    with_auto_rate,
)
from leanloop.training import Batch, TrainingRun, add_totals, open_features

from .data import build_data
from .model import build_model, start_training
from .optimizer import build_optimizer, update_average
from .schedule import build_schedule
from .tasks import Task, build_task


def train(run: TrainingRun) -> None:
    """The run logs, saves and stops between steps, and never inside one."""
    trainer = Trainer(run)
    while not run.finished:
        for batches in run.steps(trainer.loader):  # up to the next validation
            trainer.train_step(batches)
        scores = trainer.evaluate("val")
        trainer.schedule.validated(scores, trainer.task)
        run.validated(scores)
    if "test" in trainer.data.splits:
        run.restore_best()
        run.tested(trainer.evaluate("test"))


class Trainer:
    def __init__(self, run: TrainingRun) -> None:
        """Build the data, the model and the rest. Each stage ends with a row in the memory log."""
        self.run, cfg = run, run.cfg
        with run.stage("index"):
            self.data = build_data(cfg, run.world.machine)
        run.begin(self.data)

        with run.stage("model"):
            classes = self.data.classes
            # A resumed run gets its weights from the checkpoint, so it fetches no initial ones.
            start_from = cfg.without_weights() if run.step else cfg
            self.model = build_model(start_from, len(classes), classes, self.data)
            start_training(self.model)
        cfg = run.fit_to_memory(self.model)  # with whatever memory.fit has changed

        # Workers start before the big buffers exist, or they would keep an old copy of each page
        # that the trainer then writes.
        with run.stage("workers"):
            self.loader = run.open_loader()

        with run.stage("buffers"):
            self.model.to(run.device)
            self.normalize = create_normalize(cfg, self.model, self.loader.example, run.device)
            self.task = build_task(cfg, classes, self.normalize, run.device)
            if hasattr(self.task, "study_labels"):
                self.task.study_labels(cfg, self.data, run.device)
            cfg = with_auto_rate(cfg, self.model, run)  # settles optimizer.lr=auto
            self.optimizer = build_optimizer(cfg, self.model, self.task)
            self.schedule = build_schedule(
                cfg, self.optimizer, run.total_steps, run.epoch_steps, run.step
            )
            # With trainer.ema, what is validated and saved as "model" is the average.
            self.eval_model = copy.deepcopy(self.model) if cfg.trainer.ema else self.model

            # Whatever is restored here is also saved in every checkpoint from now on.
            run.restore(model=self.eval_model, optimizer=self.optimizer)
            if cfg.trainer.ema:
                run.restore(unaveraged=self.model)
            if hasattr(self.task, "load_state_dict"):
                run.restore(task=self.task)
            if hasattr(self.schedule, "load_state_dict"):
                run.restore(schedule=self.schedule)

        run.describe(self.model, self.task)

        # A frozen body need see each image only once. The head then stands for the model, and the
        # task gets features in place of images.
        if features := open_features(run, self.loader, self.model, self.normalize, self.optimizer):
            self.loader, head = features, head_names(self.model)[0]
            self.model = self.model.get_submodule(head)
            self.eval_model = self.eval_model.get_submodule(head)

        self.batch_norm = BatchNormGuard([self.model, self.task], cfg.loader.batch_size)
        model = torch.compile(self.model) if cfg.trainer.compile else self.model
        # The keywords are DistributedDataParallel's. One rank gets the module back as it is.
        self.objective = run.world.distribute(
            Objective(model, self.task, self.batch_norm),
            gradient_as_bucket_view=True,
            find_unused_parameters=False,
        )

    def train_step(self, batches: Iterator[tuple[Batch, bool]]) -> None:
        """One optimizer step, over `trainer.accumulate_steps` batches."""
        run, cfg, optimizer = self.run, self.run.cfg, self.optimizer
        scaler = run.scaler  # a GradScaler that skips a non-finite step in every precision

        for batch, is_last in batches:
            with run.world.no_sync(self.objective, unless=is_last):  # one exchange a step
                with run.stage("forward"), run.hardware.autocast():
                    inputs = batch.to(run.device)
                    loss, values = self.objective(inputs, batch.size)  # task.loss(model, inputs)
                with run.stage("backward"):
                    # Every sample weighs the same, also in a short batch. DDP divides by the ranks.
                    weight = batch.size * run.world.size / run.global_batch
                    scaler.scale(loss * weight).backward()
            run.log_mean(values, batch.size)

        with run.stage("optimizer_step"):
            if cfg.optimizer.clip_norm:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(self.objective.parameters(), cfg.optimizer.clip_norm)
            self.schedule.set_rate(run.step)
            scaler.step(optimizer)  # calls optimizer.step() if the gradients are finite
            scaler.update()
            optimizer.zero_grad()
            self.batch_norm.undo_non_finite_statistics()  # which a skipped step may have left
            if cfg.trainer.ema:
                update_average(self.eval_model, self.model, cfg.trainer.ema, run.step)
        run.log(lr=optimizer.param_groups[0]["lr"])

    @torch.no_grad()
    def evaluate(self, split: str) -> dict[str, float]:
        """The task's metrics, with each sample counted once over all ranks."""
        run, model, task = self.run, self.eval_model, self.task
        if split not in self.data.splits:
            return {}
        run.world.share_buffers(model, task)
        totals: dict[str, Any] = {}
        samples = 0
        with evaluating(model, task):
            for batch in run.one_pass(self.loader, split):
                with run.hardware.autocast():
                    totals = add_totals(totals, task.totals(model, batch.to(run.device)))
                samples += batch.size

            totals, samples = run.world.sum_totals(totals), sum(run.world.gather(samples))
            scores = task.metrics(totals, samples) if samples else {}
        return {name: float(score) for name, score in scores.items()} | {"samples": samples}


class Objective(nn.Module):
    """The model and the task as one module, so that DDP covers the parameters of both."""

    def __init__(self, model: Any, task: Task, batch_norm: BatchNormGuard) -> None:
        super().__init__()
        self.model, self.task, self.batch_norm = model, task, batch_norm

    def forward(self, inputs: Any, size: int) -> tuple[Tensor, dict[str, Any]]:
        """The loss, and the values to log."""
        if size:
            with self.batch_norm.suppressing_too_small(size):
                return split_loss(self.task.loss(self.model, inputs))
        # An epoch's last batch may be empty, or too small for BatchNorm. It gives a zero gradient,
        # because the other ranks wait for one.
        return 0 * torch.stack([parameter.sum() for parameter in self.parameters()]).sum(), {}
