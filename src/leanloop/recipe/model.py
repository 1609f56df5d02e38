"""From settings to a model."""

from typing import Any

import torch
from torch import nn

from leanloop.config import Activations, Config
from leanloop.errors import UserError
from leanloop.models.densenet import ARCHITECTURES, densenet
from leanloop.models.weights import checkpoint_in, fetch_pretrained, load_weights
from leanloop.plugins import locate

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def build_model(cfg: Config, num_classes: int, classes: list[str] | None = None) -> nn.Module:
    """The model that training starts from, on the CPU. `cfg.seed` decides its random weights.

    Given `classes`, a checkpoint in `model.weights` keeps its head only if its names match.
    """
    builder = locate("model.builder", cfg.model.builder, BUILDERS)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.seed)
        model: nn.Module = builder(cfg, num_classes)
    head = head_name(model)
    if cfg.model.weights:
        load_weights(model, checkpoint_in(cfg.model.weights), head, classes)
    if cfg.model.freeze:
        if not head:
            raise UserError("model.freeze needs a model with a `classifier`, `head` or `fc`.")
        model.requires_grad_(False).get_submodule(head).requires_grad_(True)
    return model.to(memory_format=torch.channels_last)


def without_initial_weights(cfg: Config) -> Config:
    """For a model whose weights are about to be replaced, or do not matter."""
    cfg = cfg.model_copy(deep=True)
    cfg.model.pretrained, cfg.model.weights = False, None
    return cfg


def head_name(model: Any) -> str:
    """The submodule that depends on the classes, or "" if it cannot be told."""
    if hasattr(model, "get_classifier"):  # timm
        head = model.get_classifier()
        return next((name for name, module in model.named_modules() if module is head), "")
    return next((name for name in ("classifier", "head", "fc") if hasattr(model, name)), "")


def input_statistics(model: nn.Module) -> dict[str, list[float]]:
    """The `mean` and `std` to normalise with: a timm model's own, or ImageNet's."""
    own = getattr(model, "pretrained_cfg", {})
    return {key: list(own.get(key, default)) for key, default in IMAGENET.items()}


def choose_activations(cfg: Config) -> Activations:
    if cfg.model.builder != "densenet" or cfg.trainer.compile:
        return "standard"
    if cfg.model.activations != "auto":
        return cfg.model.activations
    device = cfg.trainer.device
    on_cpu = device == "cpu" or (device == "auto" and not torch.accelerator.is_available())
    return "lean" if on_cpu else "standard"  # lean has not been measured on a GPU


def _densenet(cfg: Config, num_classes: int) -> nn.Module:
    name = cfg.model.name
    if name not in ARCHITECTURES:
        raise UserError(
            f"model.name={name} is not one of {', '.join(ARCHITECTURES)}. Add model=timm."
        )
    smallest = 2 ** (len(ARCHITECTURES[name][1]) + 1) - 3
    if cfg.data.image_size < smallest:
        raise UserError(f"{name} needs data.image_size={smallest} or more.")
    model = densenet(num_classes, name, choose_activations(cfg), cfg.model.dropout)
    if cfg.model.pretrained and not cfg.model.weights:
        if name == "densenet_small":
            raise UserError("densenet_small has no pretrained weights. Use model.pretrained=false.")
        load_weights(model, fetch_pretrained(f"timm/{name}.tv_in1k"), "classifier", None)
    return model


def _timm(cfg: Config, num_classes: int) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise UserError("model=timm needs the timm extra: pip install timm") from None
    name, options = cfg.model.name, dict(cfg.model.options)
    try:
        # Only registered names: a prefix such as "hf-hub:" would fetch a stranger's settings.
        if ":" in name or not timm.is_model(name):
            raise RuntimeError("no such model")
        source = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"model.name={name}: {error}. timm.list_models() lists them.") from None
    pretrained = cfg.model.pretrained and not cfg.model.weights
    if pretrained:
        if not (source and source.hf_hub_id):
            raise UserError(f"{name} has no pretrained weights. Use model.pretrained=false.")
        options["pretrained_cfg_overlay"] = {"file": str(fetch_pretrained(source.hf_hub_id))}
    if source and source.fixed_input_size:
        options.setdefault("img_size", cfg.data.image_size)
    if cfg.model.dropout:
        options["drop_rate"] = cfg.model.dropout
    try:
        model: nn.Module = timm.create_model(name, pretrained, num_classes=num_classes, **options)
    except TypeError as error:
        raise UserError(f"{name} cannot be built ({error}). Check model.options.") from None
    return model


BUILDERS = {"densenet": _densenet, "timm": _timm}
