"""What `evaluate` finds out, with a module for each kind of task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanloop.run.plots import sheet, short

MISTAKES_SHOWN = 16


class Scored(NamedTuple):
    """One batch."""

    indices: list[int]
    images: Any
    labels: Tensor
    logits: Tensor
    answers: Tensor  # probabilities, or values in their own units


class Outcome(NamedTuple):
    result: dict[str, Any]  # for evaluation.json
    plot: bytes
    verdict: str


class Mistake(NamedTuple):
    badness: float
    sample: int
    label: Tensor
    answers: Tensor
    image: Tensor


@dataclass
class Worst:
    """The worst few samples so far, the very worst first."""

    path_of: Callable[[int], str]
    mistakes: tuple[Mistake, ...] = ()

    def add(self, batch: Scored, badness: Tensor) -> None:
        """A sample whose `badness` is 0 is no mistake."""
        found = list(self.mistakes)
        for n in badness.argsort(descending=True, stable=True)[:MISTAKES_SHOWN].tolist():
            if badness[n] > 0:
                image = batch.images[n] if isinstance(batch.images, Tensor) else torch.empty(0)
                # A view would keep its whole batch.
                copies = (each.clone() for each in (batch.labels[n], batch.answers[n], image))
                found.append(Mistake(float(badness[n]), batch.indices[n], *copies))
        self.mistakes = tuple(sorted(found, key=lambda each: -each.badness)[:MISTAKES_SHOWN])

    def rows(self, describe: Callable[[Mistake], dict[str, Any]]) -> list[dict[str, Any]]:
        return [{"path": self.path_of(each.sample)} | describe(each) for each in self.mistakes]

    def sheet(self, rows: list[dict[str, Any]]) -> bytes:
        """Of those whose input is a picture."""
        tiles = zip((each.image for each in self.mistakes), map(_caption, rows), strict=True)
        return sheet(
            [t for t in tiles if t[0].dtype == torch.uint8 and t[0].shape[2:] in ((1,), (3,))]
        )


def _caption(row: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return ", ".join(map(text, value)) or "-"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    sure = f", {row['confidence']:.0%}" if "confidence" in row else ""
    return f"{short(text(row['label']))}\nas {short(text(row['predicted']), 19 - len(sure))}{sure}"


def table(key: str, names: list[str], columns: dict[str, Tensor]) -> list[dict[str, Any]]:
    """A row for each name. What is not defined is None."""
    rows = zip(names, *(values.tolist() for values in columns.values()), strict=True)
    return [
        {k: v if v == v else None for k, v in zip((key, *columns), row, strict=True)}
        for row in rows
    ]
