"""The model that `model` names, and what its input must be."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from leanloop.config.plugins import build, locate, locate_target, parameters
from leanloop.config.schema import GIVEN, Activations, Config
from leanloop.config.unread import refuse_unread
from leanloop.data.batch import Batch
from leanloop.data.loader import first_sample
from leanloop.data.source import Data
from leanloop.memory.buffers import describe_buffer
from leanloop.parts.devices import on_gpu, on_mps
from leanloop.store.saved import checkpoint_in
from leanloop.system.console import log
from leanloop.system.errors import UserError
from leanloop.vision.images.normalize import Normalize
from leanloop.vision.models import zoo
from leanloop.vision.models.heads import head_names, last_layer, settle_head
from leanloop.vision.models.recompute import recompute_blocks
from leanloop.vision.models.weights import load_weights, take_grey_images

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
BUILT_IN = ("densenet", "timm", "torchvision")
CLASS_COUNT = ("num_classes", "n_classes", "num_labels", "nb_classes")  # as constructors name it


def create_model(
    cfg: Config, num_classes: int, classes: list[str] | None = None, data: Data | None = None
) -> nn.Module:
    """With its initial weights, on the CPU. `cfg.seed` decides its random weights.

    Given `classes`, a checkpoint in `model.weights` keeps its head only if its names match.
    Given `data`, layers such as `LazyLinear` get their size from a sample.
    """
    activations = choose_activations(cfg)
    if cfg.model.activations not in ("auto", activations):
        why = "needs a DenseNet that is not on MPS"
        why = "does nothing under trainer.compile" if cfg.trainer.compile else why
        log.warning(f"model.activations={cfg.model.activations} {why}, so it is {activations}.")
    make = _maker(cfg, num_classes)  # before the seed, since an import may draw random numbers
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.seed)
        model = make()
        if not isinstance(model, nn.Module):
            raise UserError(f"{cfg.model.maker} gave a {type(model).__name__}, not an nn.Module.")
        if cfg.data.channels == 1:
            take_grey_images(model)
        if data and any(map(is_lazy, model.state_dict().values())):
            with torch.no_grad(), evaluating(model):
                model(normalizer(cfg, model)(first_sample(data, cfg.seed).data[0]))
    is_recomputed = activations == "checkpoint" and cfg.model.maker != "densenet"
    if is_recomputed and not recompute_blocks(model):
        log.warning("model.activations=checkpoint does nothing: this model has no repeated blocks.")
    heads = settle_head(model, num_classes) if cfg.model.target else head_names(model)
    if cfg.model.weights:
        load_weights(model, checkpoint_in(cfg.model.weights), heads or [last_layer(model)], classes)
    return model.to(memory_format=torch.channels_last) if is_channels_last(cfg) else model


def _maker(cfg: Config, num_classes: int) -> Callable[[], Any]:
    section, data = cfg.model, cfg.data
    if section.target == GIVEN and (given := cfg.origin.given.get("model")):
        refuse_unread(cfg, ["model.pretrained", "model.dropout"], "a model that is built already")
        return given  # type: ignore[no-any-return]
    if section.target:
        return _target_maker(cfg, num_classes)
    if section.builder == "densenet":
        refuse_unread(cfg, ["model.options"], "model.builder=densenet")
        return partial(zoo.build_densenet, section, num_classes, data, choose_activations(cfg))
    if section.builder in BUILT_IN:
        return partial(getattr(zoo, f"build_{section.builder}"), section, num_classes, data)
    return partial(locate("model.builder", section.builder, ", ".join(BUILT_IN)), cfg, num_classes)


def _target_maker(cfg: Config, num_classes: int) -> Callable[[], Any]:
    section, channels, spec = cfg.model, cfg.data.channels, cfg.model.spec
    takes = parameters(locate_target("model", spec))
    defaults = {key: value for key, value in section if key in ("pretrained", "dropout")}
    defaults = {key: value for key, value in defaults.items() if value is not None}
    refuse_unread(cfg, [f"model.{key}" for key in defaults if key not in takes], section.maker)
    is_named = section.name not in ("densenet121", "densenet_small")  # which presets choose
    if "name" in takes and (is_named or takes["name"].default is Parameter.empty):
        defaults["name"] = section.name
    is_counted = any(name in takes or name in spec for name in CLASS_COUNT)
    defaults |= dict.fromkeys(CLASS_COUNT, num_classes)
    defaults |= {} if channels == 3 else dict.fromkeys(("in_chans", "in_channels"), channels)
    optional = {} if is_counted else {"num_classes": num_classes}
    return partial(build, "model", spec, default_kwargs=defaults, optional_kwargs=optional)


def is_channels_last(cfg: Config) -> bool:
    """It is faster, but `x.view(x.size(0), -1)` fails on it, and BatchNorm goes wrong on MPS."""
    wanted = cfg.model.channels_last
    return not (cfg.model.target or on_mps(cfg.trainer.device)) if wanted == "auto" else wanted


def choose_activations(cfg: Config) -> Activations:
    if cfg.trainer.compile:
        return "standard"
    if cfg.model.maker != "densenet":
        return "checkpoint" if cfg.model.activations == "checkpoint" else "standard"
    wanted, device = cfg.model.activations, cfg.trainer.device
    if wanted == "auto":  # fit/ turns this into lean on a GPU where standard would not fit
        return "standard" if on_gpu(device) or on_mps(device) else "lean"
    # The lean block keeps its maps channels-last, whatever the model's layout is.
    return "checkpoint" if wanted == "lean" and on_mps(device) else wanted


def keeps_freed(cfg: Config) -> bool:
    """The lean block allocates few large tensors, and a GPU has an allocator of its own."""
    if cfg.memory.keep_freed != "auto":
        return cfg.memory.keep_freed
    device = cfg.trainer.device
    return choose_activations(cfg) == "standard" and not (on_gpu(device) or on_mps(device))


@contextmanager
def evaluating(*parts: object) -> Iterator[None]:
    """Put those that are modules in eval mode, and then each layer back in the mode that it had."""
    roots = [part for part in parts if isinstance(part, nn.Module)]
    modes = {module: module.training for root in roots for module in root.modules()}
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for module, was_training in modes.items():
            if module.training != was_training:
                module.train(was_training)


def normalizer(cfg: Config, model: nn.Module | None, preallocate: str = "none") -> Normalize:
    """From uint8 images to what this model takes."""
    mean, std = input_statistics(model, cfg.data.channels).values()
    return Normalize(mean, std, preallocate, cfg.memory.limit, is_channels_last(cfg))


def input_statistics(model: nn.Module | None, channels: int = 3) -> dict[str, list[float]]:
    """The `mean` and `std` to normalise with: a timm model's own, or ImageNet's."""
    own = {
        key: list(getattr(model, "pretrained_cfg", {}).get(key, v)) for key, v in IMAGENET.items()
    }
    return own if channels == 3 else {key: [sum(each) / len(each)] for key, each in own.items()}


def create_normalize(
    cfg: Config, model: torch.nn.Module, example: Batch, device: torch.device
) -> Normalize:
    """The float batch is allocated now, so that a shortage shows before the first step."""
    normalize = normalizer(cfg, model, cfg.memory.preallocate)
    sample = tree_leaves(example.data)[0]
    is_image = isinstance(sample, torch.Tensor) and sample.dim() == 4 and len(sample) == 1
    if is_image and device.type == "cpu":  # a GPU's allocator commits and reuses by itself
        batch = sample.expand(cfg.loader.batch_size, *sample.shape[1:])
        if size := normalize.reserve(batch):
            log.info(
                f"The buffer for normalised batches: {describe_buffer(size, cfg.memory.preallocate)}."
            )
    return normalize
