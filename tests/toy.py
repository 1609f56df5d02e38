"""A float64 problem small enough to train both with leanloop and by hand."""

import os

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from leanloop.data.source import Data

SAMPLES = 22
SETTINGS = [
    *("data.source=toy.open_points", "model.builder=toy.Net", "task.name=toy.Plain"),
    *("trainer.device=cpu", "trainer.precision=fp32", "trainer.report=false", "trainer.epochs=3"),
    *("loader.batch_size=8", "loader.num_workers=0"),
    *("optimizer.lr=0.05", "optimizer.head_lr_factor=2"),
]
INPUTS = torch.randn(SAMPLES, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)


class Points:
    fingerprint = "points"

    def __len__(self):
        return SAMPLES

    def load(self, index, rng):
        return INPUTS[index], LABELS[index]


def open_points(cfg, machine):
    return Data({"train": Points(), "val": Points(), "test": Points()}, ["a", "b", "c"])


class Net(nn.Module):
    def __init__(self, cfg, num_classes):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh())
        self.head = nn.Linear(7, num_classes)
        self.double()

    def forward(self, x):
        return self.head(self.body(x))


class Plain:
    best_metric = "loss"
    higher_is_better = False

    def __init__(self, cfg, classes, normalize):
        super().__init__()

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def totals(self, model, batch):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="sum")}

    def metrics(self, totals, samples):
        return {"loss": totals["loss"].item() / samples}


class Tempered(Plain, nn.Module):
    """A task with a parameter of its own, which starts from a random value."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.temperature = nn.Parameter(1 + torch.rand((), dtype=torch.float64))

    def loss(self, model, batch):
        assert self.training
        return super().loss(lambda x: model(x) / self.temperature, batch)

    def totals(self, model, batch):
        assert not self.training
        return super().totals(lambda x: model(x) / self.temperature, batch)


class BestAtFirst(Tempered):
    higher_is_better = True


class Perplexed(Plain):
    best_metric, higher_is_better = "certainty", True

    def metrics(self, totals, samples):
        perplexity = (totals["loss"] / samples).exp().item()
        return {"certainty": 1 / perplexity, "perplexity": perplexity}


class Smoothed(Plain):
    def __init__(self, label_smoothing=0.3):
        self.smoothing = label_smoothing


class Penalised(Plain):
    """A loss of two terms, with a value that can be checked by hand."""

    def loss(self, model, batch):
        penalty = model.head.weight.square().sum()
        loss = super().loss(model, batch) + 0.1 * penalty
        return {"loss": loss, "penalty": penalty, "label": batch[1].double().mean(), "one": 1}


class Returns(Plain):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        return {
            "no loss": {"total": loss},
            "a vector": {"loss": loss, "labels": batch[1]},
            "a taken name": {"loss": loss, "step": 1},
        }[os.environ["RETURNS"]]


class Centred(Plain, nn.Module):
    """Has BatchNorm statistics of its own, and sees one NaN batch if asked to."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.norm, self.calls = nn.BatchNorm1d(3).double(), 0

    def loss(self, model, batch):
        self.calls += 1
        factor = torch.nan if str(self.calls) == os.environ.get("NAN_AT") else 1
        return super().loss(lambda x: self.norm(model(x) * factor), batch)

    def totals(self, model, batch):
        return super().totals(lambda x: self.norm(model(x)), batch)


class GrowsLate(Plain, nn.Module):
    def loss(self, model, batch):
        self.register_buffer("mask", torch.tensor(-torch.inf))
        return super().loss(model, batch)


def open_with_numpy_names(cfg, machine):
    return Data({"train": Points()}, list(np.unique(["a", "b", "c"])))
