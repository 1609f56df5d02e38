"""How the model is built, and what a checkpoint says about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from leanloop.config import Activations, Config, ModelConfig
from leanloop.console import log
from leanloop.errors import UserError
from leanloop.models.densenet import ARCHITECTURES, densenet
from leanloop.models.recompute import recompute_blocks
from leanloop.models.weights import fetch_pretrained, load_weights
from leanloop.plugins import locate
from leanloop.saved import checkpoint_in

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
BUILT_IN = ("densenet", "timm")


def build_model(cfg: Config, num_classes: int, classes: list[str] | None = None) -> nn.Module:
    """The model that training starts from, on the CPU. `cfg.seed` decides its random weights.

    Given `classes`, a checkpoint in `model.weights` keeps its head only if its names match.
    """
    builder, size, activations = cfg.model.builder, cfg.data.image_size, choose_activations(cfg)
    if cfg.model.activations not in ("auto", activations):
        asked = f"model.activations={cfg.model.activations}"
        log.warning(f"{asked} does nothing under trainer.compile, and lean needs a DenseNet.")
    # Imported before the seed is set, since importing a module may draw random numbers.
    own = None if builder in BUILT_IN else locate("model.builder", builder, ", ".join(BUILT_IN))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.seed)
        if own:
            with cfg.editable():
                model: nn.Module = own(cfg, num_classes)
        elif builder == "timm":
            model = _timm(cfg.model, num_classes, size)
        else:
            model = _densenet(cfg.model, num_classes, size, activations)
    if activations == "checkpoint" and builder != "densenet" and not recompute_blocks(model):
        log.warning("model.activations=checkpoint does nothing: this model has no repeated blocks.")
    head = head_name(model)
    if cfg.model.weights:
        load_weights(model, checkpoint_in(cfg.model.weights), head, classes)
    if cfg.model.freeze:
        if not head:
            raise UserError("model.freeze needs a model with a `classifier`, `head` or `fc`.")
        model.requires_grad_(False).get_submodule(head).requires_grad_(True)
    return model.to(memory_format=torch.channels_last)


def without_weights(cfg: Config) -> Config:
    """For a model whose initial weights are about to be replaced, or do not matter."""
    return cfg.replace({"model.pretrained": False, "model.weights": None})


def start_training(model: nn.Module) -> None:
    """`model.train()`, except that a frozen layer's statistics stay frozen too."""
    for module in model.train().modules():
        parameters = list(module.parameters())
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            module.eval()


@contextmanager
def evaluating(*parts: object) -> Iterator[None]:
    """Put those that are modules in eval mode, and then each layer back in the mode that it had."""
    roots = [part for part in parts if isinstance(part, nn.Module)]
    modes = {module: module.training for root in roots for module in root.modules()}
    for root in roots:
        root.eval()
    yield
    for module, was_training in modes.items():
        if module.training != was_training:
            module.train(was_training)


def describe_model(cfg: Config, model: nn.Module) -> dict[str, Any]:
    """What `evaluate`, `predict` and `export` need to find in a checkpoint."""
    return {
        "architecture": cfg.model.model_dump(include={"builder", "name", "dropout", "options"}),
        "preprocessing": {
            "image_size": cfg.data.image_size,
            "eval_crop": cfg.augment.eval_crop,
            "value_range": cfg.data.value_range,
            **input_statistics(model),
        },
        "data": {"root": cfg.data.root, "labels": cfg.data.labels},
    }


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
    if cfg.trainer.compile:
        return "standard"
    if cfg.model.builder != "densenet":
        return "checkpoint" if cfg.model.activations == "checkpoint" else "standard"
    if cfg.model.activations != "auto":
        return cfg.model.activations
    device = cfg.trainer.device
    on_cpu = device == "cpu" or (device == "auto" and not torch.accelerator.is_available())
    return "lean" if on_cpu else "standard"  # lean has not been measured on a GPU


def _densenet(cfg: ModelConfig, num_classes: int, image_size: int, activations: str) -> nn.Module:
    name = cfg.name
    if name not in ARCHITECTURES:
        raise UserError(
            f"model.name={name} is not one of {', '.join(ARCHITECTURES)}. Add model=timm."
        )
    smallest = 2 ** (len(ARCHITECTURES[name][1]) + 1) - 3
    if image_size < smallest:
        raise UserError(f"{name} needs data.image_size={smallest} or more.")
    model = densenet(num_classes, name, activations, cfg.dropout)
    if cfg.pretrained and not cfg.weights:
        if name == "densenet_small":
            raise UserError("densenet_small has no pretrained weights. Use model.pretrained=false.")
        load_weights(model, fetch_pretrained(f"timm/{name}.tv_in1k"), "classifier", None)
    return model


def _timm(cfg: ModelConfig, num_classes: int, image_size: int) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise UserError("model=timm needs the timm extra: pip install timm") from None
    name, options = cfg.name, dict(cfg.options)
    try:
        # Only registered names: a prefix such as "hf-hub:" would fetch a stranger's settings.
        if ":" in name or not timm.is_model(name):
            raise RuntimeError("no such model")
        source = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"model.name={name}: {error}. timm.list_models() lists them.") from None
    pretrained = cfg.pretrained and not cfg.weights
    if pretrained:
        if not (source and source.hf_hub_id):
            raise UserError(f"{name} has no pretrained weights. Use model.pretrained=false.")
        options["pretrained_cfg_overlay"] = {"file": str(fetch_pretrained(source.hf_hub_id))}
    if source and source.fixed_input_size:
        options.setdefault("img_size", image_size)
    if cfg.dropout:
        options["drop_rate"] = cfg.dropout
    try:
        model: nn.Module = timm.create_model(name, pretrained, num_classes=num_classes, **options)
    except TypeError as error:
        raise UserError(f"{name} cannot be built ({error}). Check model.options.") from None
    return model
