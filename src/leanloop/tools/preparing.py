"""Preparing a new image as a run's own were prepared, or refusing if that is not known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from leanloop.composing import as_override_value
from leanloop.config import Config
from leanloop.console import for_shell, log
from leanloop.data.conventions import as_tensors
from leanloop.errors import UserError
from leanloop.images.decode import Picture
from leanloop.images.folder import ImageFiles
from leanloop.images.framing import Framing
from leanloop.plugins import blaming, build, locate
from leanloop.run.checkpoints import Checkpoint


@dataclass
class Preparation:
    framing: Framing
    transform: Callable[[Image.Image], Any] | None = None
    like: dict[str, Any] | None = None  # the `dtype` and `shape` of a training sample

    def __call__(self, picture: Picture) -> Tensor:
        if not self.transform:
            return self.framing(picture)
        with blaming("predict.transform", "The transform fails on an RGB PIL image"):
            image = as_tensors(self.transform(Image.fromarray(picture.decode(shrink=1)[0])))
        if isinstance(image, Image.Image):  # as in training
            image = self.framing(Picture.of(image, "the image"))
        if not isinstance(image, Tensor):
            raise UserError("predict.transform must return a tensor, an array or a PIL image.")
        dtype, shape = str(image.dtype).removeprefix("torch."), list(image.shape)
        if self.like and (dtype, _channels(shape)) != (
            self.like["dtype"],
            _channels(self.like["shape"]),
        ):
            raise UserError(
                f"predict.transform gives {dtype} {shape}, but the run trained on "
                f"{self.like['dtype']} {self.like['shape']}. Give it all of the run's steps."
            )
        return image


@dataclass
class PreparedFiles(ImageFiles):
    prepare: Preparation | None = None

    def _image(self, index: int, path: str, rng: np.random.Generator) -> Tensor:
        assert self.prepare
        return self.prepare(Picture(path, self.rules))


def is_center_cropped(saved: Checkpoint) -> bool:
    """Whether leanloop's own framing is all that the run did to the images that it scored."""
    return bool(saved["input"]["center_crop"])


def preparation(
    cfg: Config, saved: Checkpoint, transform: Callable[[Image.Image], Any] | None = None
) -> Preparation:
    named, settings = cfg.predict.transform, saved["training"]["settings"]
    is_demo = (settings["data.source"], settings["data.function"]) == ("stream", "demo")
    is_known = is_center_cropped(saved) or (is_demo and not settings["data.datasets"])
    if not (transform or named or is_known):
        raise _unknown(settings)
    if not transform and isinstance(named, dict):
        transform = build("predict.transform", named)
    elif not transform and isinstance(named, str) and named != "center_crop":
        transform = locate("predict.transform", named, "center_crop")
    like = None if is_known or not saved["input"]["dtype"] else saved["input"]
    if not transform and like and _channels(like["shape"])[::2] != (3, cfg.data.channels):
        raise UserError(
            f"center_crop gives RGB images, but the run trained on {like['dtype']} "
            f"{like['shape']}. Name your own function as predict.transform."
        )
    if not (transform or named) and settings["data.datasets"]:
        log.info(
            "Images are taken to be like those that the run's Dataset returned. If it changed "
            "them, give its steps as predict.transform."
        )
    return Preparation(Framing.of(cfg.data, cfg.augment), transform, like)


def _channels(shape: list[int]) -> tuple[int, ...]:
    """How many axes, and which has how many channels. The size may differ from training's."""
    return (len(shape), shape.index(min(shape)), min(shape)) if len(shape) == 3 else (len(shape),)


def _unknown(settings: dict[str, Any]) -> UserError:
    message = (
        "This run's own code prepared its samples, so leanloop does not know how to prepare an "
        "image for it. Name your function from a PIL image to the model's input with "
        "predict.transform=package.module.function, or with transform= in load_model. "
        "predict.transform=center_crop is leanloop's own crop and normalisation."
    )
    if spec := (settings["data.datasets"].get("val") or {}).get("transform"):
        override = f"+predict.transform={as_override_value(spec)}"
        message += f" The run's val Dataset had {for_shell(override)}"
    return UserError(message)
