"""What is learned: the loss and the metrics."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2 import MixUp

from leanloop.config import Config
from leanloop.errors import UserError
from leanloop.plugins import build, locate


class Task(Protocol):
    """Built as `Task(cfg, classes, normalize)`. A batch is on the device, as the source made it.

    A task that is an `nn.Module` has its parameters trained and saved along with the model's.
    One that has `logits(model, batch)`, a score for each class, can `evaluate` and `predict`.
    """

    best_metric: str  # which of `metrics` picks best.pt
    higher_is_better: bool

    def loss(self, model: nn.Module, batch: Any) -> Tensor | dict[str, Any]:
        """The mean over the batch, or a dict with that as "loss" and other means to log."""

    def totals(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Sums over the batch, which are then added over batches and ranks."""

    def metrics(self, totals: dict[str, Tensor], samples: int) -> dict[str, float]: ...


class Classification:
    best_metric = "accuracy"
    higher_is_better = True

    def __init__(
        self, cfg: Config, classes: list[str], normalize: Callable[[Tensor], Tensor]
    ) -> None:
        self._normalize, self._classes = normalize, len(classes)
        self._smoothing = cfg.task.label_smoothing
        alpha = cfg.augment.mixup
        self._mixup = MixUp(alpha=alpha, num_classes=len(classes)) if alpha else None

    def loss(self, model: nn.Module, batch: Any) -> Tensor | dict[str, Any]:
        images, labels = self._normalize(batch[0]), batch[1]
        if self._mixup:
            images, labels = self._mixup(images, labels)
        logits = self._scores(model(images))
        return F.cross_entropy(logits, labels, label_smoothing=self._smoothing)

    def totals(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits, labels = self.logits(model, batch), batch[1]
        return {
            "loss": F.cross_entropy(logits, labels, reduction="sum"),
            "accuracy": (logits.argmax(1) == labels).sum(),
        }

    def metrics(self, totals: dict[str, Tensor], samples: int) -> dict[str, float]:
        return {name: total.item() / samples for name, total in totals.items()}

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        return self._scores(model(self._normalize(batch[0])))

    def _scores(self, output: Any) -> Tensor:
        logits: Tensor = getattr(output, "logits", output)  # as Hugging Face's models name them
        if not isinstance(logits, Tensor) or logits.dim() < 2 or logits.shape[1] < self._classes:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UserError(
                f"The model must give a score for each of {self._classes} classes, but it gave "
                f"{found}. Change the model, or write a task for it."
            )
        return logits.float()


def build_task(
    cfg: Config, classes: list[str], normalize: Callable[[Tensor], Tensor], device: torch.device
) -> Task:
    make = _task_class(cfg)
    with torch.random.fork_rng(devices=[]), cfg.editable():
        torch.default_generator.manual_seed(cfg.seed + 1)  # not the draws that made the model
        if cfg.task.target:
            offered = {"cfg": cfg, "classes": classes, "normalize": normalize}
            also = {"num_classes": len(classes), "label_smoothing": cfg.task.label_smoothing}
            task: Task = build("task", cfg.task.spec, offered=offered | also)
        else:
            task = make(cfg, classes, normalize)
    if lacking := [n for n in ("loss", "best_metric", "higher_is_better") if not hasattr(task, n)]:
        raise UserError(f"{cfg.task.maker} has no {lacking[0]}. See Task in recipe/tasks.py.")
    if isinstance(task, nn.Module):
        task.to(device)
    return task


def takes_pairs(cfg: Config) -> bool:
    """Whether the task reads a batch as (inputs, labels)."""
    return Classification in getattr(_task_class(cfg), "__mro__", ())


def describe_task(task: Task) -> dict[str, Any]:
    """For a checkpoint. With "plain" logits, the other verbs need not import the task."""
    is_plain = getattr(type(task), "logits", None) is Classification.logits
    logits = "plain" if is_plain else "own" if hasattr(task, "logits") else None
    return {"task": {"logits": logits}}


def _task_class(cfg: Config) -> Any:
    if cfg.task.maker == "classification":
        return Classification
    return locate(
        "task._target_" if cfg.task.target else "task.name", cfg.task.maker, "classification"
    )


def split_loss(result: Tensor | dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """What a task's `loss` returned, as the loss itself and all the values to log."""
    values = result if isinstance(result, dict) else {"loss": result}
    if not isinstance(values.get("loss"), Tensor):
        raise UserError('A task\'s loss() must return a tensor, or a dict with one as "loss".')
    return values["loss"], values
