"""Finding a model's head: the part that depends on the classes."""

from typing import Any

from torch import nn

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def head_name(model: Any) -> str:
    """The submodule's name, or "" if it cannot be told. A model may say it in `head_name`."""
    if isinstance(name := getattr(model, "head_name", None), str):
        return name
    if hasattr(model, "get_classifier"):  # timm
        head = model.get_classifier()
        return next((name for name, module in model.named_modules() if module is head), "")
    return next((name for name in ("classifier", "head", "fc") if hasattr(model, name)), "")


def settle_head(model: Any, num_classes: int) -> str:
    """In a model of one's own, `fc` may be a hidden layer. The head has an output a class."""
    name = head_name(model)
    outputs = [key for key, width in _layers(model).items() if width == num_classes]
    if outputs and not any(f"{key}.".startswith(f"{name}.") for key in outputs):
        name = model.head_name = outputs[-1]
    return name


def last_layer(model: nn.Module) -> str:
    """The name of the last linear or convolutional layer, which is most likely the head."""
    return ["", *_layers(model)][-1]


def _layers(model: nn.Module) -> dict[str, int]:
    """Each one's number of outputs."""
    return {
        name: each.out_features if isinstance(each, nn.Linear) else each.out_channels
        for name, each in model.named_modules()
        if isinstance(each, _LAYERS)
    }
