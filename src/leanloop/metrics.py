"""Scores from totals that add up over batches and ranks, in memory that stays flat.

A score has a value for each class or target, which is NaN where it is not defined. `macro` averages
the others.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

EXACT_SCORES = 2**19  # samples times classes; more are counted in bins


def is_higher_better(metric: str) -> bool:
    return not {"loss", "mae", "rmse", "mse", "error"} & set(metric.lower().split("_"))


def macro(values: Tensor) -> float:
    return values.nanmean().item()


def hit_counts(predicted: Tensor, actual: Tensor) -> Tensor:
    """From booleans of samples x classes: how often each class is right, actual and predicted."""
    return torch.stack([predicted & actual, actual, predicted]).sum(1)


def precision_recall_f1(counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    right, actual, predicted = counts.double()
    return right / predicted, right / actual, 2 * right / (actual + predicted)


def error_sums(predicted: Tensor, actual: Tensor) -> Tensor:
    """For samples x targets, where NaN is an unknown target."""
    predicted, actual = predicted.cpu().double(), actual.cpu().double()
    is_known = ~actual.isnan()
    errors, actual = (each.where(is_known, 0) for each in (predicted - actual, actual))
    return torch.stack([is_known, errors.abs(), errors.square(), actual, actual.square()]).sum(1)


def errors(sums: Tensor) -> dict[str, Tensor]:
    count, absolute, squared, total, squares = sums
    spread = squares - total.square() / count
    r2 = (1 - squared / spread).where(spread > 1e-12 * squares, torch.nan)
    return {"mae": absolute / count, "rmse": (squared / count).sqrt(), "r2": r2}


def log_odds(logits: Tensor) -> Tensor:
    """Of each class against the rest. It ranks like the probability, which rounds to 1 sooner."""
    log_p = logits.cpu().double().log_softmax(1)
    return (log_p - (-log_p.expm1()).log()).float()


class Curve(NamedTuple):
    """Of one class: how many positives and negatives reach each score, from the highest down."""

    positives: Tensor
    negatives: Tensor

    @property
    def precision(self) -> Tensor:
        return self.positives / (self.positives + self.negatives)

    @property
    def recall(self) -> Tensor:
        return self.positives / self.positives[-1]

    def auroc(self) -> Tensor:
        rates = (self.recall, self.negatives / self.negatives[-1])
        return torch.trapezoid(*(torch.cat([rate.new_zeros(1), rate]) for rate in rates))

    def average_precision(self) -> Tensor:
        return (self.recall.diff(prepend=self.recall.new_zeros(1)) * self.precision).sum()


@dataclass
class Ranking:
    """Scores and whether each is of a positive, both as samples x classes. Add them with `+`."""

    scores: Tensor
    actual: Tensor
    bins: Tensor | None = None  # classes x (negative, positive) x bin, once there are too many

    @classmethod
    def of(cls, logits: Tensor, actual: Tensor) -> Self:
        return cls(logits.float().cpu(), actual.cpu())._bounded()

    def __add__(self, other: Self) -> Self:
        """The sum takes over the bins of its parts."""
        self.scores = torch.cat([self.scores, other.scores])
        self.actual = torch.cat([self.actual, other.actual])
        if other.bins is not None:
            self.bins = other.bins if self.bins is None else self.bins.add_(other.bins)
        return self._bounded()

    def curve(self, column: int) -> Curve:
        if self.bins is None:
            values, places = self.scores[:, column].unique(return_inverse=True)
            places += len(values) * self.actual[:, column]
            counts = places.bincount(minlength=2 * len(values)).view(2, -1)
        else:
            counts = self.bins[column][:, self.bins[column].any(0)]
        negatives, positives = counts.flip(1).cumsum(1).double()
        return Curve(positives, negatives)

    def areas(self) -> dict[str, Tensor]:
        curves = map(self.curve, range(self.scores.shape[1]))
        both = torch.tensor(
            [(c.auroc(), c.average_precision()) for c in curves], dtype=torch.float64
        )
        return {"auroc": both[:, 0], "map": both[:, 1]}

    def _bounded(self) -> Self:
        classes = self.scores.shape[1]
        if self.bins is None and self.scores.numel() > EXACT_SCORES:
            self.bins = torch.zeros(
                classes, 2, max(1024, EXACT_SCORES // classes), dtype=torch.int32
            )
        if self.bins is not None:
            # Bins are narrowest near a score of 0, and no score falls outside them.
            width, scores = self.bins.shape[2], self.scores.double().nan_to_num(0, 1e9, -1e9)
            places = ((scores / (scores.abs() + 4) + 1) / 2 * width).long().clamp(0, width - 1)
            places = (places + width * (self.actual + 2 * torch.arange(classes))).flatten()
            self.bins.view(-1).index_add_(0, places, torch.ones_like(places, dtype=torch.int32))
            self.scores, self.actual = self.scores[:0].clone(), self.actual[:0].clone()
        return self
