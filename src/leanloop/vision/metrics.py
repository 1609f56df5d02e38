"""Scores from totals that add up over batches and ranks.

A score has a value for each class or target, which is NaN where it is not defined. `macro` averages
the others.
"""

import tempfile
import weakref
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

BYTES_IN_MEMORY = 5 * 2**20  # of a `Ranking`; more go to a temporary file
_ENTRY = np.dtype([("score", np.float32), ("actual", np.bool_)])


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


class Ranking:
    """Every score, and whether it is of a positive. Add them with `+`.

    Exact areas need all the scores, but only one class's at a time, so they can wait in a file.
    """

    def __init__(self, entries: np.ndarray) -> None:
        self._classes = entries.shape[1]
        self._file = tempfile.SpooledTemporaryFile(BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.write(entries.tobytes())

    @classmethod
    def of(cls, logits: Tensor, actual: Tensor) -> Self:
        """Both are samples x classes."""
        entries = np.empty(logits.shape, _ENTRY)
        entries["score"] = logits.detach().float().cpu().numpy()
        entries["actual"] = actual.cpu().numpy()
        return cls(entries)

    def __add__(self, other: Self) -> Self:
        """The sum is this object, so that a batch costs no copy of all the earlier ones."""
        self._file.write(other._entries().tobytes())
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._entries(),)  # for the other ranks

    def curve(self, column: int) -> Curve:
        entries = self._entries()[:, column].copy()
        values, places = np.unique(entries["score"], return_inverse=True)
        counts = np.bincount(places + len(values) * entries["actual"], minlength=2 * len(values))
        negatives, positives = torch.from_numpy(counts).view(2, -1).flip(1).cumsum(1).double()
        return Curve(positives, negatives)

    def areas(self) -> dict[str, Tensor]:
        curves = map(self.curve, range(self._classes))
        both = torch.tensor(
            [(c.auroc(), c.average_precision()) for c in curves], dtype=torch.float64
        )
        return {"auroc": both[:, 0], "map": both[:, 1]}

    def _entries(self) -> np.ndarray:
        """Samples x classes. Either way of reading leaves the file at its end."""
        if self._file.tell() > BYTES_IN_MEMORY:
            self._file.flush()
            return np.asarray(np.memmap(self._file, _ENTRY, "r")).reshape(-1, self._classes)
        self._file.seek(0)
        return np.frombuffer(self._file.read(), _ENTRY).reshape(-1, self._classes)
