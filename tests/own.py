"""Parts as a team would bring them. Only the tasks know of leanloop."""

import json
import logging
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from hydra.experimental.callback import Callback
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torchvision import transforms

from leanloop.recipe.tasks import Classification, Regression

QUICK = [
    *("trainer.device=cpu", "trainer.precision=fp32", "trainer.report=false", "trainer.epochs=2"),
    *("loader.batch_size=8", "loader.num_workers=0", "data.image_size=8", "trainer.log_every=1"),
]
NAMES = ["red", "green", "blue"]
# Unlike leanloop's own steps, it inverts the colours.
PREPARE = transforms.Compose(
    [transforms.Resize((8, 8)), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [-0.1] * 3)]
)


def datasets(target="own.Colours", **arguments):
    spec = ",".join([f"_target_:{target}", *(f"{k}:{v}" for k, v in arguments.items())])
    return f"+data.datasets={{train:{{{spec}}},val:{{{spec}}}}}"


def image_folders(photos, **arguments):
    """torchvision's, which train on the photos' val folder and validate on their test folder."""
    both = datasets("torchvision.datasets.ImageFolder", root=photos / "val", **arguments)
    return [both, f"data.datasets.val.root={photos / 'test'}"]


def settings(*overrides, model="own.Net", **arguments):
    """Six steps."""
    return [*QUICK, datasets(**arguments), f"model._target_={model}", *overrides]


class Colours(torch.utils.data.Dataset):
    """Draws from every kind of generator, and gives its samples in the form that is asked for."""

    def __init__(self, form="tensor", length=24, named=True):
        self.form, self.length = form, length
        if named:
            self.classes = NAMES
        self.noise = {"generators": [np.random.default_rng(), random.Random(), torch.Generator()]}
        self.offset = torch.rand(())
        logging.getLogger("team").info("Colours are ready")

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        label, (numpy, python, pytorch) = index % 3, self.noise["generators"]
        pixels = numpy.uniform(0, 0.1, (8, 8, 3)) + 0.1 * python.random() + 0.1 * random.random()
        pixels += 0.05 * (torch.rand((), generator=pytorch) + torch.rand(()) + self.offset).item()
        pixels[..., label] += 0.4 + 0.1 * np.random.rand()
        image = Image.fromarray((255 * pixels).astype(np.uint8))
        array = pixels.transpose(2, 0, 1)[:, ::-1]
        tensor = torch.tensor(array.copy()).float()
        if self.form == "broken" and index == 4:
            Image.open(__file__)
        forms = {
            "array": (array, np.int32(label)),
            "list": {"x": array.tolist(), "y": label},
            "pil": (image, label),
            "dict": {"id": str(index), "image": image, "label": NAMES[label]},
            "odd": {"id": index, "photo": tensor, "kind": torch.tensor([label])},
            "two": (image, image),
            "ragged": (tensor[:, : 4 + index % 2], label),
            "more": (tensor, label, None),
            "soft": (tensor, torch.eye(3)[label]),
            "from_one": (tensor, label + 1),
        }
        return forms.get(self.form, (tensor, label))


class Empty(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from ()


class Net(nn.Module):
    def __init__(self, num_classes, width=4, activation="relu"):
        super().__init__()
        self.conv, self.activation = nn.Conv2d(3, width, 3), getattr(F, activation)
        self.norm, self.dropout = nn.BatchNorm2d(width), nn.Dropout(0.1)
        self.out = nn.Linear(36 * width, num_classes)

    def forward(self, x):
        x = self.activation(self.norm(self.conv(x.view(-1, 3, 8, 8))))
        return self.out(self.dropout(x.view(x.size(0), -1)))


def build_net(cfg, num_classes):
    return Net(num_classes)


def lazy(n_classes):
    return nn.Sequential(nn.LazyConv2d(4, 3), nn.Flatten(), nn.LazyLinear(n_classes))


def faulty():
    raise KeyError("depth")


class Focal(Classification):
    def loss(self, model, batch):
        losses = F.cross_entropy(self.logits(model, batch), batch[1], reduction="none")
        return ((1 - (-losses).exp()) * losses).mean()


class Shifted(Classification, nn.Module):
    """Its answers are one class on from the model's, so they are wrong without it."""

    def __init__(self, cfg, classes, normalize, shift=0):
        nn.Module.__init__(self)
        super().__init__(cfg, classes, normalize)
        self.shift = shift

    def logits(self, model, batch):
        return super().logits(model, batch).roll(self.shift, 1)

    def loss(self, model, batch):
        return F.cross_entropy(self.logits(model, batch), batch[1])


class ReadsOwnKeys(Classification):
    def __init__(self, cfg, classes, normalize):
        super().__init__(cfg, classes, normalize)
        print("Read:", cfg.tags, cfg.paths.out, os.getcwd(), os.environ.get("COLOUR"))


class Calls(Callback):
    def on_run_start(self, config, **rest):
        print("Called: run start")

    def on_job_end(self, config, job_return, **rest):
        print("Called: job end", job_return.status.name)


class Lines:
    def __init__(self, run_dir, trouble=None):
        self.file, self.trouble = Path(run_dir, "lines.jsonl"), trouble
        if trouble == "start":
            raise ConnectionError("no server")

    def log_metrics(self, metrics, step):
        if self.trouble == "hang":
            time.sleep(600)
        if self.trouble == "twice" and step in (2, 3):
            raise ConnectionError("no server")
        with self.file.open("a") as file:
            print(json.dumps(metrics | {"step": step}), file=file)


class MedianError(Regression):
    """A metric that is not a sum."""

    def totals(self, model, batch):
        errors = self.logits(model, batch)[:, 0] * self.std[0] + self.mean[0] - batch[1][:, 0]
        return super().totals(model, batch) | {"each": [errors.abs()]}

    def metrics(self, totals, samples):
        median = torch.cat(totals["each"]).median().item()
        return super().metrics(totals, samples) | {"median_error": median}


class Levels(torch.utils.data.Dataset):
    """Each label is a plain number, or a flag for each colour."""

    def __init__(self, flags=False):
        self.flags = flags

    def __len__(self):
        return 24

    def __getitem__(self, index):
        colour = torch.tensor([index % 2, index % 3 == 0, index % 5 == 0]).float()
        return colour[:, None, None].expand(
            3, 16, 16
        ), colour.tolist() if self.flags else 10.0 * index
