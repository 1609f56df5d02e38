"""Finding a model's head: the part that depends on the classes."""

from typing import Any

from torch import nn

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def head_names(model: Any) -> list[str]:
    """One submodule's name, or a distilled model's two. A model may say it in `head_name`."""
    if isinstance(name := getattr(model, "head_name", None), str):
        return [name] if name else []
    if hasattr(model, "get_classifier"):  # timm
        heads = _flattened(model.get_classifier())
        return [name for name, module in model.named_modules() if any(module is h for h in heads)]
    return [name for name in ("classifier", "head", "fc") if hasattr(model, name)][:1]


def head_prefixes(model: Any) -> tuple[str, ...]:
    """What the names of the head's parameters start with."""
    return tuple(f"{name}." for name in head_names(model))


def settle_head(model: Any, num_classes: int) -> list[str]:
    """In a model of one's own, `fc` may be a hidden layer. The head has an output a class."""
    outputs = [key for key, width in _layers(model).items() if width == num_classes]
    if outputs and not any(f"{key}.".startswith(head_prefixes(model)) for key in outputs):
        model.head_name = outputs[-1]
    return head_names(model)


def last_layer(model: nn.Module) -> str:
    """The name of the last linear or convolutional layer, which is most likely the head."""
    return ["", *_layers(model)][-1]


def _flattened(head: Any) -> list[Any]:
    is_several = isinstance(head, tuple | list | nn.ModuleList)
    return [each for part in head for each in _flattened(part)] if is_several else [head]


def _layers(model: nn.Module) -> dict[str, int]:
    """Each one's number of outputs."""
    return {
        name: each.out_features if isinstance(each, nn.Linear) else each.out_channels
        for name, each in model.named_modules()
        if isinstance(each, _LAYERS)
    }
