"""How the model is built."""

from torch import nn

from leanloop import UserError
from leanloop.config import Config
from leanloop.data.source import Data
from leanloop.parts import create_model, head_names


def build_model(
    cfg: Config, num_classes: int, classes: list[str] | None = None, data: Data | None = None
) -> nn.Module:
    """The model that training starts from, on the CPU. `model._target_` names one of your own."""
    model = create_model(cfg, num_classes, classes, data)
    if cfg.model.freeze:
        if not (heads := head_names(model)):
            raise UserError("model.freeze needs a model with a `classifier`, `head` or `fc`.")
        model.requires_grad_(False)
        for head in heads:
            model.get_submodule(head).requires_grad_(True)
    return model


def start_training(model: nn.Module) -> None:
    """`model.train()`, except that a frozen layer's statistics stay frozen too."""
    for module in model.train().modules():
        parameters = list(module.parameters())
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            module.eval()
