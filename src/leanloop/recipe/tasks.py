"""What is learned: the loss and the metrics."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2 import MixUp

from leanloop import UserError
from leanloop.config import Config
from leanloop.data.source import Data
from leanloop.parts import class_weights, create_task, mean_and_std, refuse_unread, task_class
from leanloop.vision.metrics import (
    Ranking,
    error_sums,
    errors,
    hit_counts,
    log_odds,
    macro,
    precision_recall_f1,
)


class Task(Protocol):
    """Built as `Task(cfg, classes, normalize)`. A batch is on the device, as the source made it.

    A task that is an `nn.Module` has its parameters trained and saved along with the model's.
    One that has `logits(model, batch)`, a score for each class, can `evaluate` and `predict`.
    """

    best_metric: str  # which of `metrics` picks best.pt
    higher_is_better: bool  # may be left out if the metric has a usual name

    def loss(self, model: nn.Module, batch: Any) -> Tensor | dict[str, Any]:
        """The mean over the batch, or a dict with that as "loss" and other means to log."""

    def totals(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """What is added up over batches and ranks: sums, or lists for a metric that is no sum."""

    def metrics(self, totals: dict[str, Any], samples: int) -> dict[str, float]: ...


class Supervised:
    """A task on (input, label), whose model gives an output for each class or target."""

    label_kind = "classification"  # how an image folder's labels are read
    metric_names: tuple[str, ...]
    weights: Tensor | None = None

    def __init__(
        self, cfg: Config, classes: list[str], normalize: Callable[[Tensor], Tensor]
    ) -> None:
        self._normalize, self._classes = normalize, len(classes)
        self._smoothing, self._metric = cfg.task.label_smoothing or 0.0, cfg.task.metric
        alpha = cfg.augment.mixup
        self._mixup = MixUp(alpha=alpha, num_classes=len(classes)) if alpha else None

    def study_labels(self, cfg: Config, data: Data, device: torch.device) -> None:
        """Called once before training. It saves nothing, since a resumed run has the same data."""
        weights = class_weights(cfg.task, data, self.label_kind == "multilabel")
        self.weights = None if weights is None else weights.to(device)

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        return self._scores(model(self._normalize(batch[0])))

    def checkpoint_entry(self) -> dict[str, Any]:
        """For `evaluate` and `predict`. With "plain" logits, they need not import a subclass."""
        return {"logits": "plain" if type(self).logits is Supervised.logits else "own"}

    def _scores(self, output: Any) -> Tensor:
        logits: Tensor = getattr(output, "logits", output)  # as Hugging Face's models name them
        if not isinstance(logits, Tensor) or logits.dim() < 2 or logits.shape[1] < self._classes:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UserError(
                f"The model must give a score for each of {self._classes} classes, but it gave "
                f"{found}. Change the model, or write a task for it."
            )
        return logits.float()

    def _vectors(self, model: nn.Module, batch: Any, mixup: Any = None) -> tuple[Tensor, Tensor]:
        """The outputs and the labels, both as samples x classes or targets."""
        images, labels = self._normalize(batch[0]), batch[1].float().reshape(len(batch[1]), -1)
        if labels.shape[1] != self._classes:
            raise UserError(f"A label needs {self._classes} numbers. Check data.num_classes.")
        images, labels = mixup(images, labels) if mixup else (images, labels)
        return self._scores(model(images))[:, : self._classes], labels


class Classification(Supervised):
    best_metric, higher_is_better = "accuracy", True
    metric_names = ("loss", "accuracy", "balanced_accuracy", "macro_f1", "auroc", "map")

    def loss(self, model: nn.Module, batch: Any) -> Tensor | dict[str, Any]:
        images, labels = self._normalize(batch[0]), batch[1]
        if self._mixup:
            images, labels = self._mixup(images, labels)
        logits = self._scores(model(images))
        if self._mixup:  # a borrowed model may have more outputs than there are classes
            labels = F.pad(labels, (0, logits.shape[1] - self._classes))
        return self._cross_entropy(logits, labels)

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.weights is None:
            return F.cross_entropy(logits, labels, label_smoothing=self._smoothing)
        # torch's own `weight` divides by the batch's weights, so the batch size would matter.
        each = F.cross_entropy(logits, labels, label_smoothing=self._smoothing, reduction="none")
        if labels.dim() > 1:  # shares of classes, as mixup makes
            return (each * labels[:, : self._classes].float().mul(self.weights).sum(1)).mean()
        return (each * self.weights[labels]).mean()

    def totals(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        logits, labels = self.logits(model, batch), batch[1]
        totals: dict[str, Any] = {"loss": F.cross_entropy(logits, labels, reduction="sum")}
        logits = logits[:, : self._classes]  # as in `predict`, a spare output is never the answer
        totals["accuracy"] = (logits.argmax(1) == labels).sum()
        # These keep a score for each sample and class, so they are computed only on request.
        if self._metric in ("balanced_accuracy", "macro_f1", "auroc", "map"):
            predicted = F.one_hot(logits.argmax(1), self._classes).bool()
            actual = F.one_hot(labels, self._classes).bool()
            totals["hits"] = hit_counts(predicted, actual)
            totals["ranking"] = Ranking.of(log_odds(logits), actual)
        return totals

    def metrics(self, totals: dict[str, Any], samples: int) -> dict[str, float]:
        scores = {k: v.item() / samples for k, v in totals.items() if k not in ("hits", "ranking")}
        if "ranking" in totals:
            _, recall, f1 = precision_recall_f1(totals["hits"])
            each = {"balanced_accuracy": recall, "macro_f1": f1} | totals["ranking"].areas()
            scores |= {name: macro(values) for name, values in each.items()}
        return scores


class Multilabel(Supervised):
    """A label is a 0 or a 1 for each class."""

    label_kind, best_metric, higher_is_better = "multilabel", "map", True
    metric_names = ("loss", "macro_f1", "auroc", "map")

    def loss(self, model: nn.Module, batch: Any) -> Tensor | dict[str, Any]:
        logits, labels = self._vectors(model, batch, self._mixup)
        labels = labels * (1 - self._smoothing) + self._smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, labels, pos_weight=self.weights)

    def totals(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        logits, labels = self._vectors(model, batch)
        return {
            "loss": F.binary_cross_entropy_with_logits(logits, labels) * len(labels),
            "hits": hit_counts(logits > 0, labels > 0.5),
            "ranking": Ranking.of(logits, labels > 0.5),
        }

    def metrics(self, totals: dict[str, Any], samples: int) -> dict[str, float]:
        each = {"macro_f1": precision_recall_f1(totals["hits"])[2]}
        scores = {k: macro(v) for k, v in (each | totals["ranking"].areas()).items()}
        return {"loss": totals["loss"].item() / samples} | scores


class Regression(Supervised):
    """A label is a number for each target, or NaN. The model predicts (number - mean) / std."""

    label_kind, best_metric, higher_is_better = "regression", "r2", True
    metric_names = ("loss", "mae", "rmse", "r2")
    mean, std = torch.tensor(0.0), torch.tensor(1.0)

    def study_labels(self, cfg: Config, data: Data, device: torch.device) -> None:
        refuse_unread(cfg, ["task.class_weights", "task.label_smoothing"], "regression")
        self.mean, self.std = (each.to(device) for each in mean_and_std(data))

    def checkpoint_entry(self) -> dict[str, Any]:
        return super().checkpoint_entry() | {"mean": self.mean.tolist(), "std": self.std.tolist()}

    def loss(self, model: nn.Module, batch: Any) -> Tensor | dict[str, Any]:
        return self._squared_errors(*self._vectors(model, batch, self._mixup)).mean()

    def totals(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        outputs, targets = self._vectors(model, batch)
        sums = error_sums(outputs * self.std + self.mean, targets)
        return {"loss": self._squared_errors(outputs, targets).mean(1).sum(), "errors": sums}

    def metrics(self, totals: dict[str, Any], samples: int) -> dict[str, float]:
        scores = {k: macro(v) for k, v in errors(totals["errors"]).items()}
        return {"loss": totals["loss"].item() / samples} | scores

    def _squared_errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        scaled = (targets.nan_to_num() - self.mean) / self.std
        return (outputs - scaled).square() * ~targets.isnan()


TASKS = {"classification": Classification, "multilabel": Multilabel, "regression": Regression}


def build_task(
    cfg: Config, classes: list[str], normalize: Callable[[Tensor], Tensor], device: torch.device
) -> Task:
    task: Task = create_task(cfg, TASKS, classes, normalize, device)
    return task


def label_kind(cfg: Config) -> str | None:
    """None unless the task reads a batch as (inputs, labels)."""
    return getattr(task_class(cfg, TASKS), "label_kind", None)
