"""A fork in one file: its own source, model and task. The loop is not touched.

Each sample has an annotation dict with a ragged list of boxes, and the model labels every pixel.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leanloop import PackedList
from leanloop.config import Config
from leanloop.data.source import Data, Machine

CLASSES = ["background", "red", "green"]


def annotations(count: int, side: int, seed: int) -> Iterator[dict[str, Any]]:
    """Stands in for reading your annotation file."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        corners = rng.integers(0, side * 3 // 4, (rng.integers(1, 5), 2)).tolist()
        boxes = [[y, x, y + side // 4, x + side // 4] for y, x in corners]
        yield {"boxes": boxes, "labels": rng.integers(1, 3, len(boxes)).tolist()}


@dataclass
class Boxes:
    # Packed, or each worker would end up with its own copy of all the dicts.
    annotations: PackedList[dict[str, Any]]
    side: int
    fingerprint: str

    def __len__(self) -> int:
        return len(self.annotations)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Tensor]:
        annotation = self.annotations[index]
        image = rng.integers(0, 128, (self.side, self.side, 3), np.uint8)  # or read_image(path)
        mask = np.zeros((self.side, self.side), np.int64)
        for (top, left, bottom, right), label in zip(
            annotation["boxes"], annotation["labels"], strict=True
        ):
            mask[top:bottom, left:right] = label
        image[..., 0][mask == 1] += 127
        image[..., 1][mask == 2] += 127
        return {"image": torch.from_numpy(image), "mask": torch.from_numpy(mask)}


def open_boxes(cfg: Config, machine: Machine) -> Data:
    side, count = cfg.data.image_size, cfg.data.options["samples"]

    def split(size: int, seed: int) -> Boxes:
        packed = machine.once(lambda: PackedList(annotations(size, side, seed)))
        return Boxes(packed, side, fingerprint=f"boxes-{seed}")

    return Data({"train": split(count, 0), "val": split(count // 4 + 1, 1)}, CLASSES)


def build_net(cfg: Config, num_classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, num_classes, 1)
    )


class Segmentation:
    best_metric = "iou"
    higher_is_better = True

    def __init__(
        self, cfg: Config, classes: list[str], normalize: Callable[[Tensor], Tensor]
    ) -> None:
        self.normalize, self.count = normalize, len(classes)

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return F.cross_entropy(model(self.normalize(batch["image"])), batch["mask"])

    def totals(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        guess = F.one_hot(model(self.normalize(batch["image"])).argmax(1), self.count)
        truth = F.one_hot(batch["mask"], self.count)
        return {"both": (guess & truth).sum((0, 1, 2)), "either": (guess | truth).sum((0, 1, 2))}

    def metrics(self, totals: dict[str, Tensor], samples: int) -> dict[str, float]:
        return {"iou": (totals["both"] / totals["either"].clamp(min=1)).mean().item()}
