"""Faults to plant in a run, named through its settings."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch

from leanloop.data.source import Data
from leanloop.memory import budget
from leanloop.recipe.tasks import Classification
from leanloop.vision.images.folder import open_folder


class Counting(Classification):
    calls = 0

    def loss(self, model, batch):
        self.calls += 1
        return self.spoil(super().loss(model, batch), batch)


class KeepsGraphs(Classification):
    """A history of losses that were never given to backward, so each keeps its activations."""

    history = ()

    def loss(self, model, batch):
        if not os.environ.get("FIXED"):
            self.history += (super().loss(model, batch),)
        return super().loss(model, batch)


class KeepsBatches(Counting):
    kept = ()

    def spoil(self, loss, batch):
        self.kept += (batch[0],)
        return loss


class KeepsValidationOutputs(Classification):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.outputs = []

    def totals(self, model, batch):
        if not batch[1].is_meta:
            self.outputs.append(torch.ones(2**20))
            time.sleep(0.05)
        return super().totals(model, batch)


class EvaluatesGreedily(Classification):
    """More than FITTING samples at a time take too much, which no trace of shapes foresees."""

    def totals(self, model, batch):
        if not batch[1].is_meta and len(batch[1]) > int(os.environ["FITTING"]):
            torch.empty(
                2**50 if batch[1].is_cpu else 2**27, dtype=torch.uint8, device=batch[1].device
            )
        return super().totals(model, batch)


class Remembering:
    def __init__(self, files):
        self.files, self.fingerprint, self.decoded = files, files.fingerprint, {}

    def __len__(self):
        return len(self.files)

    def load(self, index, rng):
        self.decoded[index] = np.ones(2**13)
        return self.files.load(index, rng)


def open_remembering(cfg, machine):
    data = open_folder(cfg.data, cfg.augment, cfg.memory, machine)
    return Data({**data.splits, "train": Remembering(data.splits["train"])}, data.classes)


class LeavesHoles(Counting):
    """Takes more of the heap at each step, and frees all of it."""

    def spoil(self, loss, batch):
        _ = [torch.ones(2**18) for _ in range(4 * self.calls)]
        return loss


class Slow(Counting):
    def spoil(self, loss, batch):
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
        return loss

    def totals(self, model, batch):
        if os.environ.get("SLOW_VALIDATION"):
            Path("validating").touch()
            time.sleep(0.5)
        return super().totals(model, batch)


class SeesOneNan(Counting):
    def loss(self, model, batch):
        spoiled = self.calls == 7
        return super().loss(lambda images: model(images * torch.nan if spoiled else images), batch)

    def spoil(self, loss, batch):
        return loss


class GoesBad(Counting):
    def spoil(self, loss, batch):
        if self.calls < 8:
            return loss
        match os.environ.get("FAULT"):
            case "nan":
                return loss * torch.nan
            case "bug":
                raise KeyError("a bug in the task")
            case "allocation":
                torch.empty(2**50, dtype=torch.uint8)
            case "tight container":
                budget.memory_room = lambda: (2**30, 50 * 2**20)
            case "full container":
                budget.memory_room = lambda: (2**30, 2**20)
                for _ in range(600):
                    time.sleep(0.1)
            case "device allocation":
                raise torch.OutOfMemoryError("CUDA out of memory")
            case "item":
                loss.item()
            case "mask":
                batch[1][batch[1] > 0]
            case "upload":
                torch.tensor([1.0, 2.0], device=loss.device)
            case "mixed":
                return (loss * torch.ones(2)).mean()
            case "unrepeatable":
                return torch.nn.functional.adaptive_avg_pool2d(loss.expand(1, 3, 3), 2).mean()
        return loss


class FailsAsUnderNccl(GoesBad):
    """Rank 1 fails, rank 0 notices nothing, and leaving the group would wait for both."""

    def spoil(self, loss, batch):
        torch.distributed.destroy_process_group = lambda: time.sleep(600)
        if self.calls == 8 and os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # to spare the test torchrun's 30 s
            time.sleep(600)
        return super().spoil(loss, batch)


class SlowTransform:
    def __call__(self, image):
        time.sleep(0.1)
        return image


class HangsOnRequest:
    def __call__(self, image):
        while Path("hang").exists():
            time.sleep(0.1)
        return image


class KillsItsWorker:
    """At the 20th position of the stream, as the kernel does to one that takes too much."""

    def __call__(self, image):
        if torch.initial_seed() == 20:
            os.kill(os.getpid(), 9)
        return image


class NeedsMoreThanPredicted(Classification):
    """Fails to allocate for a real batch of more than four."""

    def loss(self, model, batch):
        if len(batch[1]) > 4 and not batch[1].is_meta:
            torch.empty(2**50, dtype=torch.uint8)
        return super().loss(model, batch)


TABLES = {}


class KeepsATable(Classification):
    def loss(self, model, batch):
        table = TABLES.setdefault("weights", torch.ones(3, device=batch[1].device))
        return torch.nn.functional.cross_entropy(model(self._normalize(batch[0])), batch[1], table)


class ReadsValuesAndDecays(Classification):
    def loss(self, model, batch):
        next(model.parameters()).data *= 0.9 + 0 * batch[1][0].item()
        return super().loss(model, batch)


class ComparesAllTriples(Classification):
    def loss(self, model, batch):
        z = model(self._normalize(batch[0]))
        return (z[:, None, None] - z[None, :, None] + z[None, None, :]).relu().mean()


class Unsampled:
    """An image folder that `memory.fit` cannot look into."""

    def __init__(self, files):
        self.files, self.fingerprint = files, files.fingerprint

    def __len__(self):
        return len(self.files)

    def load(self, index, rng):
        return self.files.load(index, rng)


def open_unsampled(cfg, machine):
    data = open_folder(cfg.data, cfg.augment, cfg.memory, machine)
    return Data({name: Unsampled(files) for name, files in data.splits.items()}, data.classes)


def source_with_fragile_clean_up(cfg, machine):
    try:
        Path("indexing").touch()
        time.sleep(60)
    finally:
        raise AttributeError("released a lock that was never taken")


def global_draws():
    return random.random(), float(np.random.random()), torch.rand((), dtype=torch.float64).item()


def sample_from_globals():
    return torch.tensor(global_draws(), dtype=torch.float64), 0


def label_nine():
    return torch.zeros(1), 9


def stops_iteration():
    return next(iter(()))


class GoesNonFinite(Counting):
    """On the steps that BAD_STEPS lists, in the way that FAULT names."""

    def spoil(self, loss, batch):
        if str(self.calls) not in os.environ["BAD_STEPS"].split():
            return loss
        match os.environ["FAULT"]:
            case "loss and gradient":
                return loss * torch.nan
            case "loss":
                return loss + torch.inf
            case "gradient":
                loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss


class TwoViews(Classification):
    def __init__(self, cfg, classes, normalize):
        super().__init__(cfg, classes, normalize)
        self.normalize = normalize

    def loss(self, model, batch):
        first, second = self.normalize(batch[0]), self.normalize(255 - batch[0])
        assert not torch.equal(first, second)
        return torch.nn.functional.cross_entropy(model(first) - model(second), batch[1])


class Ragged:
    """Each batch is a message far larger than a pipe's buffer."""

    fingerprint = "ragged"

    def __len__(self):
        return 10**6

    def load(self, index, rng):
        return [torch.rand(400 + n) for n in range(100)]


def open_ragged(cfg, machine):
    return Data({"train": Ragged()}, ["a", "b"], collate=list)


class WaitsOnRequest(Classification):
    """Stays inside a step, so that the worker fills its pipe and blocks half way through."""

    def loss(self, model, batch):
        Path("stepping").touch()
        while Path("hang").exists():
            time.sleep(0.05)
        return next(model.parameters()).sum()
