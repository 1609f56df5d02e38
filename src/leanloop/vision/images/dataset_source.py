"""Any torch Dataset as a source. A PIL image in a sample gets what `augment` asks for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from leanloop.config.schema import AugmentConfig, DataConfig
from leanloop.data import conventions, probes
from leanloop.data.broken import blaming_sample, stop_if_out_of_reach
from leanloop.data.seeding import reseed, seed_position, stored_generators
from leanloop.data.source import NoSample, Unreadable
from leanloop.data.streams.numbered import Numbered
from leanloop.data.streams.passes import first_samples
from leanloop.system.console import log, progress_bar
from leanloop.system.errors import UserError
from leanloop.vision.images.arrays import resize_array
from leanloop.vision.images.colour import PixelRules
from leanloop.vision.images.decode import Picture
from leanloop.vision.images.framing import Framing
from leanloop.vision.images.transforms import TrainTransform

STREAM_PROBES = 100  # samples at the start, in which a stream is compared with another split


@dataclass
class DatasetSource:
    dataset: Any
    split: str
    data: DataConfig
    augment: AugmentConfig
    fields: conventions.Fields | None = None
    # Each class's number by its name. It is empty if labels are passed on unchecked.
    numbers: dict[str, int] = field(default_factory=dict)
    first_label: Any = None
    has_flags: bool = False  # whether to check that a label is from 0 to 1 for each class
    fingerprint: str = ""
    # Whether leanloop's framing is all that happens to an image, so that `predict` can repeat it.
    is_center_cropped: bool = False

    def __len__(self) -> int:
        return len(self.dataset)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker must find its own modules' generators, not get copies of ours."""
        return {name: value for name, value in vars(self).items() if name != "_generators"}

    @cached_property
    def _generators(self) -> list[Any]:
        return [] if self.is_stream else stored_generators(self.dataset)

    @property
    def label_key(self) -> object:
        return self.fields[1] if self.fields and len(self.fields) > 1 else None

    def contents(self) -> str:
        return self.dataset.digest if self.is_stream else probes.contents(self.dataset)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, Numbered)

    @property
    def described(self) -> Any:
        """The Dataset that may know its classes."""
        return self.dataset.stream if self.is_stream else self.dataset

    def probed(self) -> Any:
        """What can be read in any order."""
        return first_samples(self.described, 0, STREAM_PROBES) if self.is_stream else self.dataset

    def labels(self) -> Iterable[int]:
        labels = self.raw_labels()
        if self.numbers and "-1" not in self.numbers:
            # As a class of their own, unreadable samples would get a class's share of the draws.
            is_read = labels.astype(str) != "-1"
            labels = np.where(is_read, labels, labels[is_read.argmax()])
        return map(int, np.unique(labels, return_inverse=True)[1])

    def targets(self) -> Iterable[Any] | None:
        if not self.numbers:
            return None
        return (
            self._class_of(label, n)
            for n, label in enumerate(self.raw_labels().tolist())
            if label not in (-1, "-1")
        )

    def raw_labels(self) -> np.ndarray:
        """As the Dataset gives them. An unreadable sample has -1."""
        if (labels := conventions.listed_labels(self.dataset, self.label_key)) is not None:
            return labels
        log.info("The Dataset has no `targets`, so each sample is loaded once for its label.")
        with probes.probing():
            return np.array([*map(self._label_at, progress_bar("Labels", range(len(self))))])

    def load(self, index: int, rng: np.random.Generator) -> Any:
        sample = self.select(self.raw(index, rng))
        parts = dict(items_of(sample))
        pictures = [key for key, part in parts.items() if isinstance(part, Image.Image)]
        if len(pictures) > 1:
            raise UserError(
                "A sample holds several PIL images, which leanloop would crop differently. Return "
                "tensors, or choose one with data.fields."
            )
        for key in pictures:
            parts[key] = self._crop(self._picture(parts[key], index), rng)
        if self.numbers:
            parts[1] = self._class_of(parts[1], index)
        parts = conventions.as_tensors(parts)
        if self.has_flags:
            self._check_flags(torch.as_tensor(parts[1]), index)
        if self.data.resize_arrays and not pictures:
            parts = self._with_resized_image(parts)
        return parts if isinstance(sample, Mapping) else parts.get(None, tuple(parts.values()))

    def raw(self, index: int, rng: np.random.Generator) -> Any:
        reseed(self._generators, rng)
        with blaming_sample(self.name(index)):
            return self.dataset[index]

    def _picture(self, image: Image.Image, index: int) -> Picture:
        try:
            return Picture.of(image, self.name(index), PixelRules.of(self.data))
        except Unreadable as problem:  # Pillow reads the pixels only now, perhaps from a socket
            stop_if_out_of_reach(self.name(index), problem)
            raise

    def _check_flags(self, flags: torch.Tensor, index: int) -> None:
        if not ((flags >= 0) & (flags <= 1)).all():
            raise UserError(
                f"{self.name(index)} has the label {flags.tolist()!s:.60}. Return a 0 or a 1 for "
                "each class, or write a task that leaves out the unknown ones."
            )

    def _with_resized_image(self, parts: dict[Any, Any]) -> dict[Any, Any]:
        shape, interpolation = self.data.shape, self.augment.interpolation
        images = {k: v for k, v in parts.items() if isinstance(v, torch.Tensor) and v.dim() > 1}
        if not images:
            return parts
        key = max(images, key=lambda each: images[each].numel())
        resized = resize_array(images[key], shape, interpolation)
        if len(images) > 1 and resized.shape != images[key].shape:
            raise UserError(
                "A sample holds several arrays, and resizing one to data.image_size would part it "
                "from its mask or boxes. Resize them in your Dataset, or add "
                "data.resize_arrays=false."
            )
        return parts | {key: resized}

    def select(self, sample: Any) -> Any:
        try:
            return tuple(sample[key] for key in self.fields) if self.fields else sample
        except (LookupError, TypeError):
            keys = [key for key, _ in items_of(sample)]
            raise UserError(f"data.fields names {self.fields}, but a sample has {keys}.") from None

    def _crop(self, picture: Picture, rng: np.random.Generator) -> torch.Tensor:
        if self.split == "train":
            return self._train_transform(picture, rng)
        return Framing.of(self.data, self.augment)(picture)

    @cached_property
    def _train_transform(self) -> TrainTransform:
        return TrainTransform(self.augment, Framing.of(self.data, self.augment))

    def _class_of(self, label: Any, index: int) -> int:
        value = label.item() if getattr(label, "shape", None) in ((), (1,)) else label
        if isinstance(value, str) and value in self.numbers:
            return self.numbers[value]
        if isinstance(value, int | float) and value in range(len(self.numbers)):
            return int(value)
        raise UserError(
            f"{self.name(index)} has the label {str(value)[:40]}. Return a number from 0 to "
            f"{len(self.numbers) - 1} or a name in `classes`, or change data.num_classes."
        )

    def _label_at(self, index: int) -> Any:
        try:
            return np.asarray(self.select(self.raw(index, seed_position(0, index)))[1]).item()
        except (Unreadable, NoSample):
            return -1

    def name(self, index: int) -> str:
        return f"{self.split} sample {index}"


def items_of(sample: Any) -> Iterable[tuple[Any, Any]]:
    """A sample's parts by their keys. One that has no parts is itself, under None."""
    if isinstance(sample, Mapping):
        return sample.items()
    return enumerate(sample) if isinstance(sample, tuple | list) else [(None, sample)]
