"""torchvision's DenseNet, with a choice of how its activations are held."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import DenseNet

from leanloop.vision.models.folded import can_fold, folded_features
from leanloop.vision.models.lean import can_run_lean, lean_block
from leanloop.vision.models.recompute import recomputed, saves_activations

# name: (growth rate, layers in each block, channels out of the stem)
ARCHITECTURES: dict[str, tuple[int, tuple[int, ...], int]] = {
    "densenet121": (32, (6, 12, 24, 16), 64),
    "densenet169": (32, (6, 12, 32, 32), 64),
    "densenet201": (32, (6, 12, 48, 32), 64),
    "densenet_small": (16, (2, 3, 4), 32),
}


def densenet(
    num_classes: int, name: str, activations: str = "standard", dropout: float = 0.0
) -> nn.Module:
    """Whatever `activations` is, the modules and the state dict are torchvision's."""
    model: nn.Module = DenseNet(*ARCHITECTURES[name], drop_rate=dropout, num_classes=num_classes)
    if activations != "standard":
        features = {"lean": LeanFeatures, "checkpoint": CheckpointedFeatures}[activations]()
        for key, module in model.get_submodule("features").named_children():
            features.add_module(key, module)
        model.features = features
    return model


class CheckpointedFeatures(nn.Sequential):
    """Keeps only each layer's new map, and runs the layer again in backward."""

    def forward(self, x: Tensor) -> Tensor:
        if can_fold(self, x):
            return folded_features(self, x)
        modules: list[Any] = list(self)
        if not saves_activations(self):
            return _run(modules, x)
        x = _recomputed(modules[:4], x)  # the stem's full-size maps outweigh any layer's
        for block, closing in zip(modules[4::2], modules[5::2], strict=True):
            x = self.run_block(x, block, closing)
        return x

    def run_block(self, x: Tensor, block: Any, closing: Any) -> Tensor:
        """A dense block and what closes it: a transition, or the final norm."""
        maps = [x]
        for layer in block.values():
            maps.append(_recomputed([layer], *maps))
        return _recomputed([closing], *maps)


class LeanFeatures(CheckpointedFeatures):
    """Runs each block as `lean.py` describes, wherever its norms allow."""

    def run_block(self, x: Tensor, block: Any, closing: Any) -> Tensor:
        is_transition = isinstance(closing, nn.Sequential)
        norm = closing.norm if is_transition else closing
        if not can_run_lean(block, norm):
            return _run([block, closing], x)
        x = lean_block(x, block, norm, pool=is_transition)
        # Averaging and a 1x1 convolution commute, and averaging first leaves a quarter of the work.
        return _run([closing.conv], x) if is_transition else x


def _run(modules: list[nn.Module], *maps: Tensor) -> Tensor:
    x = maps[0] if len(maps) == 1 else torch.cat(maps, dim=1)
    for module in modules:
        x = module(x)
    return x


def _recomputed(modules: list[nn.Module], *maps: Tensor) -> Tensor:
    out: Tensor = recomputed(partial(_run, modules), modules, *maps)
    return out
