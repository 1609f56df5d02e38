"""Preparing a new image as a run's own were prepared, or refusing if that is not known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from leanloop.config.composing import as_override_value
from leanloop.config.plugins import blaming, build, locate
from leanloop.config.schema import Config
from leanloop.data.conventions import as_tensors
from leanloop.run.checkpoints import Checkpoint
from leanloop.system.console import for_shell
from leanloop.system.errors import UserError
from leanloop.vision.images.arrays import resize_array
from leanloop.vision.images.decode import Picture
from leanloop.vision.images.folder import ImageFiles
from leanloop.vision.images.framing import Framing


@dataclass
class Preparation:
    framing: Framing
    transform: Callable[[Image.Image], Any] | None = None
    like: dict[str, Any] | None = None  # the `dtype` and `shape` of a training sample
    resizes_arrays: bool = False

    def __call__(self, picture: Picture) -> Tensor:
        if not self.transform:
            return self.framing(picture)
        with blaming("predict.transform", "The transform fails on an RGB PIL image"):
            image = as_tensors(self.transform(Image.fromarray(picture.decode(shrink=1)[0])))
        if isinstance(image, Image.Image):  # as in training
            image = self.framing(Picture.of(image, "the image"))
        elif self.resizes_arrays and isinstance(image, Tensor) and image.dim() > 1:
            image = resize_array(image, self.framing.shape, self.framing.interpolation)
        if not isinstance(image, Tensor):
            raise UserError("predict.transform must return a tensor, an array or a PIL image.")
        dtype, shape, like = str(image.dtype).removeprefix("torch."), list(image.shape), self.like
        if like and (dtype != like["dtype"] or _channels(shape) != _channels(like["shape"])):
            raise UserError(
                f"predict.transform gives {dtype} {shape}, but the run trained on "
                f"{like['dtype']} {like['shape']}. Give it all of the run's steps."
            )
        return image


@dataclass
class PreparedFiles(ImageFiles):
    prepare: Preparation | None = None

    def _image(self, index: int, path: str, rng: np.random.Generator) -> Tensor:
        assert self.prepare
        return self.prepare(Picture(path, self.rules))


def preparation(
    cfg: Config, saved: Checkpoint, transform: Callable[[Image.Image], Any] | None = None
) -> Preparation:
    named, settings = cfg.predict.transform, saved["training"]["settings"]
    is_demo = (settings["data.source"], settings["data.function"]) == ("stream", "demo")
    is_known = saved["input"]["center_crop"] or (is_demo and not settings["data.datasets"])
    if not (transform or named or is_known):
        raise _unknown(cfg, saved)
    if not transform and isinstance(named, dict):
        transform = build("predict.transform", named)
    elif not transform and isinstance(named, str) and named != "center_crop":
        transform = locate("predict.transform", named, "center_crop")
    like = None if is_known or not saved["input"]["dtype"] else saved["input"]
    if not transform and like and not _has_framed_shape(cfg, like):
        raise UserError(
            f"center_crop gives images of data.image_size={cfg.data.image_size}, but the run "
            f"trained on {like['dtype']} {like['shape']}. Name your own function as "
            "predict.transform."
        )
    resizes_arrays = cfg.data.resize_arrays and bool(settings["data.datasets"])
    return Preparation(Framing.of(cfg.data, cfg.augment), transform, like, resizes_arrays)


def _has_framed_shape(cfg: Config, like: dict[str, Any]) -> bool:
    shape, channels = cfg.data.shape, cfg.data.channels
    return like["shape"] in ([*shape, channels], [channels, *shape])


def _channels(shape: list[int]) -> tuple[int, ...]:
    """How many axes, and which has how many channels. The size may differ from training's."""
    return (len(shape), shape.index(min(shape)), min(shape)) if len(shape) == 3 else (len(shape),)


def _unknown(cfg: Config, saved: Checkpoint) -> UserError:
    message = (
        "This run's own code prepared its samples, so leanloop does not know how to prepare an "
        "image for it. Name your function from a PIL image to what that code returns with "
        "predict.transform=package.module.function, or with transform= in load_model."
    )
    like = saved["input"]
    if not like["dtype"] or (like["dtype"] == "uint8" and _has_framed_shape(cfg, like)):
        message += " If it returns each image unchanged, add: predict.transform=center_crop"
    if spec := (saved["training"]["settings"]["data.datasets"].get("val") or {}).get("transform"):
        override = f"+predict.transform={as_override_value(spec)}"
        message += f"\nThe run's val Dataset had {for_shell(override)}"
    return UserError(message)
