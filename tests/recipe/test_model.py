import os

import pytest
import torch

from leanloop import build_model, load_config
from leanloop.parts.model import input_statistics


def small(*overrides, classes=("a", "b", "c")):
    return build_model(load_config("model=densenet_small", *overrides), len(classes), list(classes))


def test_the_seed_alone_decides_the_weights():
    state = torch.get_rng_state()
    assert torch.equal(small().classifier.weight, small().classifier.weight)
    assert not torch.equal(small().classifier.weight, small("seed=1").classifier.weight)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("classes", "keeps_head"), [("abc", True), ("abd", False), ("ab", False)])
def test_local_weights_get_a_new_head_if_the_classes_differ(classes, keeps_head):
    source = small("seed=5")
    torch.save({"model": source.state_dict(), "classes": list("abc")}, "start.pt")
    model = small("model.weights=start.pt", classes=classes)
    assert torch.equal(model.features.conv0.weight, source.features.conv0.weight)
    assert torch.equal(model.classifier.weight, source.classifier.weight) == keeps_head


def test_foreign_files_are_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), "other.pt")
    torch.save({"model": os.getcwd}, "code.pt")
    (tmp_path / "text.pt").write_text("hello")
    for name, said in (
        ("other", "another model"),
        ("code", "no state dict"),
        ("text", "damaged"),
        ("no", "Check the path"),
    ):
        with pytest.raises(ValueError, match=said):
            small(f"model.weights={name}.pt")


def test_timm_models_bring_their_normalisation():
    pytest.importorskip("timm")
    model = build_model(load_config("model=timm", "model.name=vit_tiny_patch16_224"), 3)
    assert input_statistics(model)["mean"] == [0.5] * 3
    assert model(torch.zeros(1, 3, 32, 32)).shape == (1, 3)
    with pytest.raises(ValueError, match="list_models"):
        build_model(load_config("model=timm", "model.name=hf-hub:someone/resnet18"), 3)


@pytest.mark.parametrize("model", ["densenet_small", "torchvision", "timm"])
def test_a_grey_model_answers_as_the_colour_one_did_to_grey(model):
    name = [f"model={model}", *["model.name=resnet18"] * (model != "densenet_small")]
    colour = build_model(load_config(*name), 3).eval()
    torch.save(colour.state_dict(), "colour.pt")
    grey = build_model(
        load_config(*name, "data.channels=1", "model.weights=colour.pt", "seed=1"), 3
    )
    images = torch.randn(2, 1, 40, 64)
    torch.testing.assert_close(
        grey.eval()(images), colour(images.expand(2, 3, 40, 64)), atol=1e-4, rtol=1e-4
    )
