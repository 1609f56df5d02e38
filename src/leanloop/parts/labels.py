"""What the training labels are like, for a task that weighs its classes or scales its targets."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanloop.config.schema import TaskConfig
from leanloop.data.batch import BatchMaker, Request
from leanloop.data.source import Data, SupportsTargets
from leanloop.system.console import first_few, log
from leanloop.system.errors import UserError

LOADED_SAMPLES = 2000  # from a source that cannot list its labels


def class_weights(cfg: TaskConfig, data: Data, is_multilabel: bool) -> Tensor | None:
    """Each class's weight in the loss, or None. For a multilabel task, it is the `pos_weight`."""
    weights, classes = cfg.class_weights, data.classes
    if weights is None:
        return None
    if isinstance(weights, str):
        counts, samples = np.zeros(len(classes)), 0
        for labels in _batches(data):
            is_index = labels.shape[1] == 1 and not is_multilabel
            counts += (
                np.bincount(labels[:, 0].astype(int), minlength=len(counts))
                if is_index
                else labels.sum(0)
            )
            samples += len(labels)
        others = (samples - counts).clip(1) if is_multilabel else samples / len(classes)
        weights = (others / counts.clip(1)).tolist()
    elif len(weights) != len(classes):
        raise UserError(
            f"task.class_weights has {len(weights)} numbers. Give one for each of the "
            f"{len(classes)} classes, in this order: {first_few(classes, 12)}."
        )
    shown = [f"{name} {weight:.3g}" for name, weight in zip(classes, weights, strict=True)]
    log.info(f"Class weights: {first_few(shown, 12)}.")
    return torch.tensor(weights, dtype=torch.float32)


def mean_and_std(data: Data) -> tuple[Tensor, Tensor]:
    """Of each target, without the unknown values. One that never varies has a std of 1."""
    sums = sum(np.nansum([~np.isnan(each), each, each**2], 1) for each in _batches(data))
    count, total, squares = torch.as_tensor(sums)
    if unknown := [name for name, n in zip(data.classes, count, strict=False) if not n]:
        raise UserError(f"No training sample has a {first_few(unknown)}. Check data.label_column.")
    mean = total / count
    std = (squares / count - mean.square()).clamp(0).sqrt()
    return mean.float(), std.where(std > 1e-7 * mean.abs(), 1).float()


def _batches(data: Data) -> Iterator[np.ndarray]:
    """Each is samples x values."""
    source = data.splits["train"]
    listed = source.targets() if isinstance(source, SupportsTargets) else None
    labels = iter(_loaded(data) if listed is None else listed)
    while batch := list(islice(labels, 256)):
        yield np.array(batch, np.float64).reshape(len(batch), -1)


def _loaded(data: Data) -> Iterator[Any]:
    size, maker = len(data.splits["train"]), BatchMaker(data, 0, int)
    if size > LOADED_SAMPLES:
        log.info(f"The labels' statistics come from {LOADED_SAMPLES:,} of the training samples.")
    for index in np.random.default_rng(0).choice(size, min(size, LOADED_SAMPLES), False).tolist():
        batch = maker[Request("train", range(index, index + 1))]
        if batch.error:
            raise batch.error
        if batch.size:
            yield batch.data[1][0].numpy()
