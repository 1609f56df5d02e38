"""What `leanloop.load_model` returns."""

import os
from collections.abc import Callable, Iterable
from itertools import compress, islice
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from leanloop.cli.verbs.preparing import preparation
from leanloop.cli.verbs.trained import Trained
from leanloop.parts.hardware import Hardware
from leanloop.system.errors import UserError
from leanloop.vision.images.colour import PixelRules
from leanloop.vision.images.decode import Picture

Input = str | os.PathLike[str] | Image.Image


class LoadedModel:
    """`model` is in eval mode, on the CPU. Move it, and `predict` follows."""

    def __init__(self, trained: Trained, transform: Callable[[Image.Image], Any] | None) -> None:
        self.model, self.classes = trained.model, trained.classes
        self._trained, self._transform = trained, transform

    def predict(self, images: Input | Iterable[Input]) -> list[Any]:
        """For each path or PIL image: its class, its list of classes, or its number or numbers.

        One that cannot be read raises `ValueError`.
        """
        answers, kind = self._answers(images), self._trained.kind
        if kind == "regression":
            return answers.squeeze(1).tolist()
        if kind == "multilabel":
            return [list(compress(self.classes, row)) for row in (answers > 0.5).tolist()]
        return [self.classes[n] for n in answers.argmax(1).tolist()]

    def predict_proba(self, images: Input | Iterable[Input]) -> Tensor:
        """A row for each image, with a probability for each class."""
        if self._trained.kind == "regression":
            raise UserError("A regression has no probabilities. Use predict.")
        return self._answers(images)

    @torch.no_grad()
    def _answers(self, images: Input | Iterable[Input]) -> Tensor:
        cfg, device = self._trained.cfg, next(self.model.parameters()).device
        classify = self._trained.classifier(device)
        hardware = Hardware(device, self._trained.precision(device), torch.get_num_threads())
        prepare = preparation(cfg, self._trained.saved, self._transform)
        if isinstance(images, str | os.PathLike | Image.Image):
            images = [images]
        inputs = map(prepare, map(self._open, images))
        rows = [torch.empty(0, len(self.classes))]
        while batch := list(islice(inputs, cfg.loader.batch_size)):
            if len({each.shape for each in batch}) > 1:
                raise UserError("The transform gives several sizes. Make it resize every image.")
            no_labels = torch.zeros(len(batch), dtype=torch.int64, device=device)
            with hardware.autocast():
                logits = classify([torch.stack(batch).to(device), no_labels])
            rows.append(self._trained.answers(logits).cpu())
        return torch.cat(rows)

    def _open(self, image: Input) -> Picture:
        rules = PixelRules.of(self._trained.cfg.data)
        if isinstance(image, Image.Image):
            return Picture.of(image, "the image", rules)
        if not isinstance(image, str | os.PathLike):
            raise UserError("predict takes paths and PIL images. Give tensors to .model instead.")
        return Picture(os.fspath(image), rules)
