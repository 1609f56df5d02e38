"""What is learned: the loss and the metrics. A fork to another job replaces this class."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2 import MixUp

from leanloop.config import Config
from leanloop.plugins import locate


class Task(Protocol):
    """Built as `Task(cfg, classes, normalize)`. A batch is on the device, as the source made it."""

    best_metric: str  # which of `metrics` picks best.pt
    higher_is_better: bool

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The mean over the batch."""

    def totals(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Sums over the batch, which are then added over batches and ranks."""

    def metrics(self, totals: dict[str, Tensor], samples: int) -> dict[str, float]: ...


class Classification:
    best_metric = "accuracy"
    higher_is_better = True

    def __init__(
        self, cfg: Config, classes: list[str], normalize: Callable[[Tensor], Tensor]
    ) -> None:
        self._normalize = normalize
        self._smoothing = cfg.task.label_smoothing
        alpha = cfg.augment.mixup
        self._mixup = MixUp(alpha=alpha, num_classes=len(classes)) if alpha else None

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        images, labels = self._normalize(batch[0]), batch[1]
        if self._mixup:
            images, labels = self._mixup(images, labels)
        return F.cross_entropy(model(images).float(), labels, label_smoothing=self._smoothing)

    def totals(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits, labels = model(self._normalize(batch[0])).float(), batch[1]
        return {
            "loss": F.cross_entropy(logits, labels, reduction="sum"),
            "accuracy": (logits.argmax(1) == labels).sum(),
        }

    def metrics(self, totals: dict[str, Tensor], samples: int) -> dict[str, float]:
        return {name: total.item() / samples for name, total in totals.items()}


def build_task(cfg: Config, classes: list[str], normalize: Callable[[Tensor], Tensor]) -> Task:
    make = locate("task.name", cfg.task.name, {"classification": Classification})
    task: Task = make(cfg, classes, normalize)
    return task
