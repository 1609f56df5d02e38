from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from leanloop import load_config
from leanloop.recipe.data import build_data
from leanloop.vision.images.decode import Picture
from leanloop.vision.images.framing import Framing
from leanloop.vision.images.normalize import Normalize
from leanloop.vision.images.transforms import TrainTransform

CFG = load_config()


def textured(name, height, width):
    coarse = np.random.default_rng(0).integers(
        0, 256, (height // 24 + 2, width // 24 + 2, 3), np.uint8
    )
    Image.fromarray(coarse).resize((width, height)).save(name, quality=95)
    return name


PHOTOS = [
    ("a.jpg", 384, 512),
    ("a.jpg", 333, 251),
    ("a.png", 30, 40),
    ("a.png", 20, 900),
    ("a.jpg", 1101, 1403),
    ("a.png", 803, 1001),
]


@pytest.mark.parametrize("photo", PHOTOS)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_evaluation_pixels_are_torchvisions_and_a_draft_is_close(photo, mode):
    path = textured(*photo)
    resize = transforms.Resize(256, transforms.InterpolationMode(mode))
    expected = np.asarray(transforms.CenterCrop(224)(resize(Image.open(path))))
    framing = Framing((224, 224), "crop", 0.875, mode)
    assert np.array_equal(framing(Picture(path)), expected)
    assert np.abs(framing.draft(Picture(path)).numpy().astype(int) - expected).mean() <= 2


@pytest.mark.parametrize(
    ("resize", "crop_mode", "eval_crop"),
    # A crop rounds the size before it to the nearest pixel, which for these is timm's as well.
    [("crop", "center", share) for share in (1.0, 0.875)]
    + [("squash", "squash", share) for share in (1.0, 0.95, 0.875)],
)
@pytest.mark.parametrize("shape", [(64, 64), (45, 71)])
def test_evaluation_pixels_are_timms(resize, crop_mode, shape, eval_crop):
    theirs = pytest.importorskip("timm.data").create_transform(
        (3, *shape),
        interpolation="bicubic",
        crop_pct=eval_crop,
        crop_mode=crop_mode,
        normalize=False,
    )
    framing = Framing(shape, resize, eval_crop, "bicubic")
    for size in ((384, 512), (333, 251), (30, 41)):
        path = textured("a.jpg", *size)
        expected = theirs(Image.open(path)).permute(1, 2, 0)
        assert torch.equal(framing(Picture(path)), expected)
        assert (framing.draft(Picture(path)).float() - expected).abs().mean() < 8


def test_a_squash_models_splits_are_prepared_as_its_own_config_says():
    timm, name = pytest.importorskip("timm"), "convnext_tiny.fb_in22k_ft_in1k_384"
    for split in ("train", "val"):
        for label in "ab":
            Path(split, label).mkdir(parents=True)
            textured(f"{split}/{label}/{split}.jpg", 200 + ord(label), 300 + len(split))
    cfg = load_config("data.root=.", "model=timm", f"model.name={name}")
    splits, rng = build_data(cfg).splits, np.random.default_rng(0)
    own = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    expected = timm.data.create_transform(**own, normalize=False)(Image.open("val/a/val.jpg"))
    assert own["crop_mode"] == "squash"
    assert torch.equal(splits["val"].load(0, rng)[0], expected.permute(1, 2, 0))
    cropped = TrainTransform(cfg.augment, Framing((384, 384), "crop", 1.0, "bicubic"))
    expected = cropped(Picture("train/a/train.jpg"), np.random.default_rng(0))
    assert torch.equal(splits["train"].load(0, rng)[0], expected)  # timm trains on plain crops


def test_a_thin_strip_is_not_enlarged_as_a_whole():
    path = textured("a.png", 4, 9000)
    expected = transforms.CenterCrop(64)(transforms.Resize(64)(Image.open(path)))
    ours = Framing((64, 64))(Picture(path)).numpy()
    assert np.abs(ours.astype(int) - np.asarray(expected)).max() <= 1


def test_a_reduced_decode_takes_the_same_crop_and_is_never_enlarged():
    class Watched(Picture):
        def decode(self, shrink):
            pixels, self.factor = super().decode(shrink if self.may_shrink else 1)
            assert self.factor <= shrink
            return pixels, self.factor

    picture, augment = (
        Watched(textured("a.jpg", 1200, 1600)),
        TrainTransform(CFG.augment, Framing((128, 128))),
    )
    crops = []
    for picture.may_shrink in (False, True):
        crops.append(augment(picture, np.random.default_rng(0)).float())
    assert picture.factor > 1
    assert np.corrcoef(crops[0].flatten(), crops[1].flatten())[0, 1] > 0.95


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (3000, 2)])
def test_extreme_shapes(size):
    Image.new("RGB", size, (9, 99, 199)).save("a.png")
    augment = TrainTransform(CFG.augment, Framing((32, 32)))
    for crop in (
        augment(Picture("a.png"), np.random.default_rng(0)),
        Framing((32, 32), "crop", 0.875)(Picture("a.png")),
    ):
        assert torch.equal(crop, torch.tensor([9, 99, 199], dtype=torch.uint8).expand(32, 32, 3))


def test_own_transforms_come_from_the_config():
    def apply(name, **arguments):
        spec = {"_target_": f"torchvision.transforms.{name}", **arguments}
        augment = CFG.replace({"augment.transforms": [spec]}).augment
        return TrainTransform(augment, Framing((8, 8)))(Picture("a.png"), np.random.default_rng(0))

    Image.new("RGB", (8, 8), (10, 20, 30)).save("a.png")
    assert apply("v2.RandomInvert", p=1.0)[0, 0].tolist() == [245, 235, 225]
    with pytest.raises(ValueError, match="uint8"):
        apply("v2.Grayscale")
    with pytest.raises(ValueError, match="cannot be imported"):
        apply("v2.Nothing")


@pytest.mark.parametrize("preallocate", ["zeros", "empty", "none"])
def test_normalize_matches_torchvision_and_leaves_earlier_results_alone(preallocate):
    images = torch.randint(0, 256, (5, 6, 7, 3), dtype=torch.uint8)
    statistics = [0.4, 0.5, 0.6], [0.2, 0.3, 0.1]
    normalize = Normalize(*statistics, preallocate)
    first, _ = normalize(images), normalize(255 - images)
    torch.testing.assert_close(
        first, transforms.Normalize(*statistics)(images.permute(0, 3, 1, 2) / 255)
    )


def test_a_lent_batch_is_recycled_only_when_no_view_of_it_is_left():
    normalize = Normalize([0] * 3, [1] * 3, "zeros")
    black = torch.zeros(2, 4, 4, 3, dtype=torch.uint8)
    view = normalize(black)[0].numpy()
    address = view.ctypes.data
    others = [normalize(black + 255) for _ in range(3)]
    assert not view.any()
    del view
    assert normalize(black).data_ptr() == address
    assert all(other.all() for other in others)


@pytest.mark.parametrize("size", [(300, 400), (90, 1000), (1296, 720)])
@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.parametrize(
    ("mode", "reference"),
    [("crop", ImageOps.fit), ("pad", ImageOps.pad), ("stretch", Image.Image.resize)],
)
def test_any_shape_matches_pillow(size, channels, mode, reference):
    path = textured("a.jpg", *size)
    expected = reference(Image.open(path), (120, 50), Image.Resampling.BILINEAR)
    expected = np.atleast_3d(expected.convert("L" if channels == 1 else "RGB"))
    framing = Framing((50, 120), mode, channels=channels)
    ours, draft = framing(Picture(path)).numpy(), framing.draft(Picture(path)).numpy()
    assert ours.shape == draft.shape == expected.shape
    # `fit` takes fractional edges, where timm takes whole pixels.
    assert np.abs(ours.astype(int) - expected).mean() <= (4 if mode == "crop" else 0)
    assert np.abs(draft.astype(int) - expected).mean() < 4


@pytest.mark.parametrize("mode", ["pad", "stretch"])
def test_training_keeps_the_whole_picture_and_a_cache_changes_nothing(photos, mode):
    def sample(cache):
        shape = {"augment.resize": mode, "augment.flip": "none", "data.image_size": [20, 12]}
        data = build_data(grey.replace(shape | {"data.cache": cache}))
        return data, data.splits["train"].load(0, np.random.default_rng(0))[0]

    grey = CFG.replace({"data.root": str(photos), "data.channels": 1})
    (_, plain), (data, cached) = sample("none"), sample("ram")
    assert torch.equal(plain, cached)
    assert torch.equal(
        plain, Framing((20, 12), mode, channels=1).draft(Picture(f"{photos}/train/blue/0.jpg"))
    )
    assert data.cache_bytes == 69 * (20 * 12 + 20)
