"""timm's models get the input that they were trained on, and their heads are found."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from running import put_image
from safetensors.torch import load_file, save_file
from torchvision import transforms
from verbs import command, train

from leanloop import build_model, load_config
from leanloop.config.overrides import in_run_dir
from leanloop.recipe.optimizer import build_optimizer
from leanloop.vision.models import zoo

timm = pytest.importorskip("timm")
DISTILLED = ["model=timm", "model.name=deit_tiny_distilled_patch16_224", "model.pretrained=false"]


def input_of(*overrides):
    cfg = in_run_dir(load_config("data.root=.", *overrides), Path("run").absolute())
    return cfg.data.image_size, cfg.augment.eval_crop, cfg.augment.interpolation


def test_the_models_own_input_applies_unless_it_is_set():
    b3 = ["model=timm", "model.name=efficientnet_b3.ra2_in1k"]
    assert input_of(*b3) == (288, 0.875, "bicubic")
    assert input_of("model=timm") == (224, 0.95, "bicubic")
    own = ["data.image_size=224", "augment.eval_crop=1", "augment.interpolation=bilinear"]
    assert input_of(*b3, *own) == (224, 1, "bilinear")
    assert input_of() == input_of("model=timm", "model.name=unknown") == (224, 0.875, "bilinear")


@pytest.mark.slow
def test_a_distilled_models_embeddings_are_timms_own(photos, tmp_path):
    options = ["data.image_size=32", "model.freeze=true", "trainer.max_steps=1", "data.cache=ram"]
    run = train(photos, "run", *DISTILLED, *options)
    assert "augment.eval_crop=0.9 augment.interpolation=bicubic" in run.output
    photo = put_image(tmp_path / "photo.png", size=(60, 90))
    command("predict", "out", "checkpoint=run", f"data.root={photo}", "predict.save=embeddings")
    about = command("export", "out", "checkpoint=run", "export.onnx=false").json("model.json")
    assert "bicubic" in about["input"]

    name, arguments = (about["architecture"][key] for key in ("name", "arguments"))
    model = timm.create_model(name, **arguments, num_classes=3).eval()
    model.load_state_dict(load_file("out/model.safetensors"))
    steps = about["preprocessing"]
    prepare = transforms.Compose(
        [
            transforms.Resize(steps["resize"], transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(32),
            transforms.ToTensor(),
            transforms.Normalize(steps["mean"], steps["std"]),
        ]
    )
    with torch.no_grad():
        features = model.forward_features(prepare(Image.open(photo))[None])
        expected = model.forward_head(features, pre_logits=True).numpy()
    np.testing.assert_allclose(np.load("out/embeddings.npy"), expected, atol=0.02)


def test_both_heads_are_new():
    torch.save(build_model(load_config(*DISTILLED), 5).state_dict(), "five.pt")
    cfg = load_config(*DISTILLED, "model.weights=five.pt", "optimizer.head_lr_factor=10")
    model = build_model(cfg, 3)
    optimizer = build_optimizer(cfg, model, None)
    fast = [p for g in optimizer.param_groups if g["lr"] > cfg.optimizer.lr for p in g["params"]]
    assert set(fast) == {*model.head.parameters(), *model.head_dist.parameters()}


def test_a_pretrained_vit_loads(monkeypatch, tmp_path):
    name = "vit_tiny_patch16_224"
    state = timm.create_model(name).state_dict()
    save_file(state, tmp_path / "model.safetensors")
    monkeypatch.setattr(zoo, "fetch_pretrained", lambda *_: tmp_path / "model.safetensors")
    model = build_model(load_config("data.root=.", "model=timm", f"model.name={name}"), 3)
    assert model.pos_embed.equal(state["pos_embed"])
