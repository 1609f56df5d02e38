import pytest
import torch
from torch import nn
from torchvision.models import DenseNet
from torchvision.models.feature_extraction import create_feature_extractor

from leanloop import build_model, load_config
from leanloop.recipe.model import start_training
from leanloop.vision.models import folded
from leanloop.vision.models.densenet import ARCHITECTURES, densenet

IMAGES = torch.randn(5, 3, 45, 38, generator=torch.Generator().manual_seed(0))


def pair(name="densenet_small"):
    """torchvision's model and ours, with awkward scales and the statistics of these images."""
    torch.manual_seed(0)
    theirs = DenseNet(*ARCHITECTURES[name], drop_rate=0.2, num_classes=5)
    for norm in (module for module in theirs.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.weight.data.normal_()[::5] = 0
        norm.bias.data.normal_(0, 0.3)
        norm.momentum = 1.0
    theirs(IMAGES)
    ours = densenet(5, name, "lean", 0.2)
    ours.load_state_dict(theirs.state_dict())
    return theirs.eval(), ours.eval()


@pytest.mark.parametrize("name", ["densenet_small", "densenet121"])
@pytest.mark.parametrize("size", [1, 2**18, 2**30])
@torch.no_grad()
def test_the_logits_are_torchvisions_in_float64(monkeypatch, name, size):
    monkeypatch.setattr(folded, "BUFFER_BYTES", size)
    theirs, ours = (model.double() for model in pair(name))
    assert folded.can_fold(ours.features, IMAGES)
    torch.testing.assert_close(ours(IMAGES.double()), theirs(IMAGES.double()), atol=1e-9, rtol=0)


@torch.no_grad()
def test_bf16_error_is_at_most_twice_torchvisions():
    theirs, ours = pair()
    exact = theirs(IMAGES)
    with torch.autocast("cpu"):
        assert (ours(IMAGES) - exact).norm() <= 2 * (theirs(IMAGES) - exact).norm()


def hooked(model):
    model.features.denseblock2.register_forward_hook(lambda module, inputs, out: 2 * out)
    return model(IMAGES)


def with_another_norm(model):
    model.features.denseblock2.denselayer1.norm2 = nn.GroupNorm(4, 64)
    return model(IMAGES)


def with_dropout_on(model):
    model.features.denseblock2.denselayer1.training = True
    torch.manual_seed(0)
    return model(IMAGES)


@torch.enable_grad()
def saliency(model):
    images = IMAGES.clone().requires_grad_()
    return torch.autograd.grad(model.requires_grad_(False)(images).sum(), images)


USES = {
    "hook": hooked,
    "norm": with_another_norm,
    "dropout": with_dropout_on,
    "saliency": saliency,
    "slice": lambda model: model.features[:5](IMAGES),
    "vmap": lambda model: torch.vmap(model)(IMAGES[:, None]),
    "fx": lambda model: create_feature_extractor(model, ["features.norm5"])(IMAGES),
}


@pytest.mark.parametrize("use", USES)
@torch.no_grad()
def test_whatever_needs_the_modules_gets_them(use):
    theirs, ours = map(USES[use], pair())
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize(
    "model", ["densenet_small", "densenet_small model.activations=standard", "torchvision"]
)
def test_a_frozen_body_keeps_no_activations_and_has_no_backward(model):
    model, kept = build_model(load_config(*f"model={model} model.freeze=true".split()), 3), []
    start_training(model)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        logits = model(IMAGES)
    assert max(tensor.dim() for tensor in kept) == 2  # the head's input, and no feature map
    nodes = [logits.grad_fn]
    for node in nodes:
        nodes += [before for before, _ in node.next_functions if before]
    assert {node.name().split("::")[-1] for node in nodes} == {
        *("AddmmBackward0", "TBackward0", "AccumulateGrad")
    }
