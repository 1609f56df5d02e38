"""The architectures that `model.builder` can name: leanloop's DenseNets, timm's, torchvision's."""

import re
from typing import Any

import torchvision
from torch import nn

from leanloop.config.schema import DataConfig, ModelConfig
from leanloop.system.console import log
from leanloop.system.errors import UserError
from leanloop.vision.models.densenet import ARCHITECTURES, densenet
from leanloop.vision.models.fetch import fetch_pretrained
from leanloop.vision.models.heads import last_layer
from leanloop.vision.models.weights import load_weights


def constructor_arguments(cfg: ModelConfig, data: DataConfig) -> dict[str, Any]:
    """What the architecture's own library needs to build it, besides its name and its classes."""
    if cfg.builder == "densenet":
        keys = ("growth_rate", "block_config", "num_init_features")
        return dict(zip(keys, ARCHITECTURES[cfg.name], strict=True))
    return (_timm_arguments if cfg.builder == "timm" else _torchvision_arguments)(cfg, data)


def build_densenet(
    cfg: ModelConfig, num_classes: int, data: DataConfig, activations: str
) -> nn.Module:
    name = cfg.name
    if name not in ARCHITECTURES:
        raise UserError(
            f"model.name={name} is not one of {', '.join(ARCHITECTURES)}. Add model=timm or "
            "model=torchvision."
        )
    smallest = 2 ** (len(ARCHITECTURES[name][1]) + 1) - 3
    if min(data.shape) < smallest:
        raise UserError(f"{name} needs data.image_size={smallest} or more.")
    model = densenet(num_classes, name, activations, cfg.dropout or 0.0)
    if cfg.pretrained and not cfg.weights:
        if name == "densenet_small":
            raise UserError("densenet_small has no pretrained weights. Use model.pretrained=false.")
        file = fetch_pretrained(f"timm/{name}.tv_in1k", _torchvision_url(name))
        load_weights(model, file, ["classifier"], None)
    return model


def build_timm(cfg: ModelConfig, num_classes: int, data: DataConfig) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise UserError("model=timm needs the timm extra: pip install timm") from None
    name = cfg.name
    try:
        # Only registered names: a prefix such as "hf-hub:" would fetch a stranger's settings.
        if ":" in name or not timm.is_model(name):
            raise RuntimeError("no such model")
        source = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"model.name={name}: {error}. timm.list_models() lists them.") from None
    pretrained, options = bool(cfg.pretrained and not cfg.weights), _timm_arguments(cfg, data)
    if pretrained:
        if not (source and (source.hf_hub_id or source.url)):
            raise UserError(f"{name} has no pretrained weights. Use model.pretrained=false.")
        # Beside a copy on the hub, the address may hold the authors' file, in another format.
        url = None if source.hf_hub_id else source.url
        file = str(fetch_pretrained(source.hf_hub_id, url))
        # With `custom_load`, timm up to 1.0.22 would read the file as the authors' own .npz.
        options["pretrained_cfg_overlay"] = {"file": file, "custom_load": False}
        log.info(f"Weights from {file}.")
    try:
        model: nn.Module = timm.create_model(name, pretrained, num_classes=num_classes, **options)
    except TypeError as error:
        raise UserError(
            f"{name} cannot be built ({error}). Check model.options and model.dropout."
        ) from None
    return model


def _timm_arguments(cfg: ModelConfig, data: DataConfig) -> dict[str, Any]:
    import timm

    options, source = dict(cfg.options), timm.get_pretrained_cfg(cfg.name)
    if source and source.fixed_input_size:
        options.setdefault(
            "img_size", data.image_size if isinstance(data.image_size, int) else data.shape
        )
    if data.channels != 3:  # timm adapts the pretrained first layer by itself
        options.setdefault("in_chans", data.channels)
    if cfg.dropout:
        options["drop_rate"] = cfg.dropout
    return options


def build_torchvision(cfg: ModelConfig, num_classes: int, data: DataConfig) -> nn.Module:
    name, options = cfg.name, _torchvision_arguments(cfg, data)
    if name not in torchvision.models.list_models(torchvision.models):
        raise UserError(
            f"model.name={name}: no such classifier. "
            "torchvision.models.list_models(torchvision.models) lists them."
        )
    try:
        model: nn.Module = torchvision.models.get_model(name, num_classes=num_classes, **options)
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"{name} cannot be built ({error}). Check model.options and model.dropout."
        ) from None
    head = model.head_name = last_layer(model)  # type: ignore[assignment]
    if cfg.pretrained and not cfg.weights:
        file = fetch_pretrained(url=_torchvision_url(name))
        load_weights(model, file, [head], None, spare=re.compile(r"aux\d|AuxLogits"))
    return model


def _torchvision_arguments(cfg: ModelConfig, data: DataConfig) -> dict[str, Any]:
    name, options = cfg.name, dict(cfg.options)
    if name in ("googlenet", "inception_v3"):  # as their weights expect, without the extra heads
        options = {"aux_logits": False, "init_weights": True, "transform_input": True} | options
    if name.startswith("vit_"):
        if len(set(data.shape)) > 1:
            raise UserError(
                f"torchvision's {name} takes only a square data.image_size. Try model=timm."
            )
        options.setdefault("image_size", data.shape[0])
    if cfg.dropout:
        options["drop_rate" if name.startswith("densenet") else "dropout"] = cfg.dropout
    return options


def _torchvision_url(name: str) -> str:
    return str(torchvision.models.get_model_weights(name).DEFAULT.url)
