import copy

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from leanloop.run.tracing import PeakOfTensors
from leanloop.vision.models.recompute import recompute_blocks


class Awkward(nn.Module):
    """Draws random numbers, reads a buffer that it updates, and may change its input."""

    def __init__(self):
        super().__init__()
        self.conv = spectral_norm(nn.Conv2d(8, 8, 3, padding=1))
        self.rest = nn.Sequential(nn.BatchNorm2d(8), nn.GELU(), nn.Dropout(0.3), nn.GELU())

    def forward(self, x, in_place=False):
        return self.rest(self.conv(x.relu_() if in_place else x)) + 1


class OwnNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.one, self.two, self.three = nn.Conv2d(3, 8, 1), *(Awkward() for _ in "123")

    def forward(self, x):
        x = self.stem(x)
        x = self.one(x, in_place=True) + x
        return self.three(self.two(x)).mean((2, 3))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.MultiheadAttention(32, 2, batch_first=True) for _ in "1234")

    def forward(self, x):
        x = x.flatten(1, 2)
        for attention in self.layers:
            x = attention(x, x, x)[0]
        return x


def flat():
    def layers():
        return nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(0.2)

    return nn.Sequential(nn.Conv2d(3, 8, 1), *(layer for _ in range(6) for layer in layers()))


def timm_model(name, **options):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=3, **options)


MODELS = {
    "own": OwnNet,
    "attention": SelfAttention,
    "flat": flat,
    "resnet": lambda: torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [2, 2, 1, 1]),
    "efficientnet": torchvision.models.efficientnet_b0,
    "densenet": lambda: torchvision.models.DenseNet(8, (4, 4), 8, drop_rate=0.2),
    "vit": timm_model("vit_tiny_patch16_224", img_size=32, depth=4, drop_path_rate=0.3),
    "convnext": timm_model("convnext_atto"),
}


SLOW = ("efficientnet", "densenet", "vit", "convnext", "resnet")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in MODELS]
)
def test_it_trains_exactly_as_the_standard_model_does_in_less_memory(name):
    standard = MODELS[name]().double()
    wrapped = copy.deepcopy(standard)
    assert recompute_blocks(wrapped)
    wrapped = copy.deepcopy(wrapped)  # as the average of the weights is made
    images = torch.randn(3, 3, 32, 32, dtype=torch.float64)
    results, peaks = [], []
    for model in (standard, wrapped):
        torch.manual_seed(0)
        for _ in range(2):
            loss = model(images).square().mean()
            loss.backward(retain_graph=True)
        loss.backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        results.append((gradients, model.state_dict(), model.eval()(images), torch.rand(1)))
        on_meta = copy.deepcopy(model).train().to("meta")
        with PeakOfTensors() as tensors:
            on_meta(
                torch.empty(4096, 3, 32, 32, dtype=torch.float64, device="meta")
            ).sum().backward()
        peaks.append(tensors.peak)
    torch.testing.assert_close(*results, atol=1e-12, rtol=1e-9)
    assert peaks[1] < 0.85 * peaks[0]


def test_a_model_without_blocks_is_left_alone():
    assert not recompute_blocks(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)))
