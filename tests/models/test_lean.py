import copy

import pytest
import torch
from torch import nn
from torchvision.models import DenseNet

from leanloop.run.tracing import PeakOfTensors
from leanloop.vision.models import lean
from leanloop.vision.models.densenet import ARCHITECTURES, densenet


@pytest.fixture(params=[False, True], ids=["convolutions", "products"])
def either_form(request, monkeypatch):
    monkeypatch.setattr(lean, "_is_product", lambda kernel: request.param and kernel.shape[2] == 1)


def pair(activations, name="densenet_small", dropout=0.0):
    """torchvision's model and ours, with awkward scales and different statistics in each norm."""
    torch.manual_seed(0)
    theirs = DenseNet(*ARCHITECTURES[name], drop_rate=dropout, num_classes=5)
    for norm in (module for module in theirs.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.weight.data.normal_()[::5] = 0
        norm.bias.data.normal_(0, 0.3)
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.5, 2)
    ours = densenet(5, name, activations, dropout)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def assert_same_training(theirs, ours, size=(3, 3, 44, 36), steps=3):
    results = []
    for model in (theirs.double(), ours.double()):
        model.to(memory_format=torch.channels_last)
        optimizer, seen = torch.optim.SGD(model.parameters(), 1e-3), []
        torch.manual_seed(1)
        for _ in range(steps):
            optimizer.zero_grad()
            for _ in range(2):  # accumulating
                images = torch.randn(size, dtype=torch.float64, requires_grad=True)
                seen.append(model(images))
                seen[-1].square().mean().backward()
            seen += [
                images.grad,
                *(p.grad for p in model.parameters()),
                *map(torch.clone, model.buffers()),
            ]
            optimizer.step()
        results.append(seen)
    torch.testing.assert_close(results[1], results[0], atol=1e-9, rtol=0)
    theirs.load_state_dict(ours.state_dict())


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(
    ("activations", "tile"), [("lean", 2**21), ("lean", 3000), ("checkpoint", 1)]
)
def test_it_is_torchvisions_model_in_float64(monkeypatch, either_form, activations, tile, dropout):
    monkeypatch.setattr(lean, "TILE_BYTES", tile)
    assert_same_training(*pair(activations, dropout=dropout))


@pytest.mark.slow
def test_densenet121_too():
    assert_same_training(*pair("lean", "densenet121"), size=(4, 3, 64, 64), steps=2)


def test_a_tile_of_one_pixel(monkeypatch, either_form):
    monkeypatch.setattr(lean, "TILE_BYTES", 1)
    assert_same_training(*pair("lean"), size=(5, 3, 16, 16), steps=1)


@pytest.mark.parametrize("change", ["frozen", "momentum", "eps", "group norm"])
def test_unusual_norms_give_torchvisions_result(change):
    models = pair("lean")
    for model in models:
        layer = model.features.denseblock2.denselayer2
        if change == "frozen":
            layer.norm1.eval()
        elif change == "momentum":
            layer.norm1.momentum, layer.norm2.momentum = None, 0.5
        elif change == "eps":
            layer.norm1.eps = 0.1
        else:
            layer.norm2 = nn.GroupNorm(4, 64)
    assert_same_training(*models, steps=1)


def test_bf16_error_is_at_most_twice_torchvisions(either_form):
    def outcome(model, dtype):
        with torch.autocast("cpu", enabled=dtype == torch.float32):
            logits = model.to(dtype)(images.to(dtype))
        logits.double().square().mean().backward()
        gradients = torch.cat([p.grad.flatten() for p in model.parameters()])
        return (
            logits.double(),
            gradients,
            torch.cat([b.flatten().double() for b in model.buffers()]),
        )

    theirs, ours = pair("lean")
    images = torch.randn(8, 3, 48, 48)
    truth = outcome(copy.deepcopy(theirs), torch.float64)
    for exact, their, our in zip(
        truth, outcome(theirs, torch.float32), outcome(ours, torch.float32), strict=True
    ):
        assert (our - exact).norm() <= 2 * (their - exact).norm()


def test_on_the_meta_device_it_needs_under_a_third_of_the_memory():
    peaks = {}
    for activations in ("standard", "lean"):
        with torch.device("meta"):
            model = densenet(5, "densenet121", activations)
            with PeakOfTensors() as tensors:
                model(torch.empty(64, 3, 224, 224)).sum().backward()
        assert all(p.grad.shape == p.shape for p in model.parameters())
        peaks[activations] = tensors.peak
    assert peaks["lean"] < peaks["standard"] / 3


def test_a_second_backward_is_refused_not_wrong():
    loss = pair("lean")[1](torch.randn(2, 3, 32, 32)).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="activations=standard"):
        loss.backward()
