"""Any torch Dataset as the data."""

import struct
from pathlib import Path

import numpy as np
import own
import pytest
import torch
from PIL import Image
from running import ROOT, exhaustive, put_text, settings
from torchvision.datasets import ImageFolder
from verbs import command

from leanloop import load_config, open_batches, train
from leanloop.config.schema import GIVEN, Origin
from leanloop.recipe.data import build_data

EXAMPLES = ["--config-dir", str(ROOT / "examples"), *own.QUICK, "data.image_size=16"]


def first_batch(*overrides, split="train", **arguments):
    with open_batches(load_config(*own.settings(*overrides, **arguments)), split) as batches:
        return next(batches)


@pytest.mark.parametrize("form", ["tensor", "array", "list", "pil", "dict", "odd", "more"])
def test_every_form_of_sample_gives_floats_and_class_numbers(form):
    fields = ["data.fields=[photo,kind]"] if form == "odd" else []
    images, labels = first_batch(*fields, form=form)
    assert (images.shape, images.dtype, labels.dtype) == ((8, 3, 8, 8), torch.float32, torch.int64)
    assert torch.equal(images.mean((2, 3)).argmax(1), labels)
    assert (images.min() >= 0) == (form not in ("pil", "dict"))  # only those are normalised


def test_pil_images_are_prepared_as_a_folders_are(photos):
    folders = [*own.image_folders(photos), "augment.resize=crop"]
    with (
        open_batches(load_config(*settings(None, *folders)), "val") as theirs,
        open_batches(load_config(*settings(photos)), "test") as ours,
    ):
        torch.testing.assert_close(list(next(theirs)), list(next(ours)))


def test_the_draws_follow_the_position_alone():
    alone = first_batch()[0]
    assert torch.equal(alone, first_batch("loader.num_workers=2")[0])
    assert torch.equal(alone[:4], first_batch("loader.batch_size=4")[0])
    assert len(alone[:, 0, 0, 0].unique()) == 8


@pytest.mark.slow
@pytest.mark.parametrize("form", [exhaustive("tensor"), "dict"])
def test_loading_never_changes_the_weights(form):
    words = own.settings("loader.balanced=true", form=form)
    whole = command("train", "whole", *words)
    spawned = ["loader.num_workers=1", "loader.start_method=spawn", "trainer.stop_after=2"]
    command("train", "cut", *words, *spawned, status=75)
    resumed = command(
        "train", "cut", "resume=cut", "loader.start_method=fork", "loader.num_workers=2"
    )
    assert resumed.weights == whole.weights


def test_an_unreadable_sample_is_no_class_to_balance():
    source = build_data(load_config(*own.settings(form="broken"))).splits["train"]
    assert set(source.labels()) == {0, 1, 2}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"form": "odd"}, r"id, photo, kind.*data.fields"),
        ({"form": "two"}, "several PIL images"),
        ({"form": "ragged"}, "differ in shape"),
        ({"form": "from_one"}, "from 0 to 2"),
        ({"named": "false"}, "data.num_classes"),
        ({"length": 0}, "no samples"),
        ({"lenght": 3}, "lenght"),
        ({"target": "builtins.object"}, "__getitem__"),
        ({"target": "own.Empty"}, "has no samples"),
    ],
)
def test_a_dataset_that_cannot_be_used_says_why(arguments, said):
    with pytest.raises(ValueError, match=said):
        first_batch("data.resize_arrays=false", **arguments)


@pytest.mark.slow
def test_a_dataset_that_cannot_be_pickled_says_so():
    put_text("local.py", "import own\ndef make():\n d = own.Colours(); d.f = lambda: 0; return d")
    spawned = ["loader.num_workers=1", "loader.start_method=spawn"]
    output = command("train", "run", *own.settings(*spawned, target="local.make"), status=2).output
    assert "loader.start_method=fork" in output


def built(dataset, *overrides):
    cfg = load_config(own.datasets("made.up"), "data.datasets.val=null", *overrides)
    cfg.data.datasets["train"] = {"_target_": GIVEN}
    cfg._origin = Origin(given={"datasets": {"train": dataset}})
    return build_data(cfg)


def with_classes(classes):
    dataset = own.Colours("pil")
    dataset.classes = classes
    return dataset


def test_the_classes_mean_what_the_labels_say():
    assert built(own.Colours("dict", named=False)).classes == sorted(own.NAMES)
    assert built(own.Colours(named=False)).classes == ["0", "1", "2"]
    assert built(with_classes(np.array([2, 0, 1]))).classes == ["0", "1", "2"]
    with pytest.raises(ValueError, match="different classes"):
        built(own.Colours() + with_classes(own.NAMES[::-1]))
    soft = built(own.Colours("soft"), "task.name=own.Focal").splits["train"]
    assert soft.load(1, np.random.default_rng())[1].tolist() == [0, 1, 0]


def test_only_a_librarys_plain_dataset_is_known_to_leave_its_images_alone(photos):
    class Mine(ImageFolder):
        pass

    def is_known(dataset):
        return built(dataset).splits["train"].is_center_cropped

    root = photos / "val"
    plain = ImageFolder(root, target_transform=int)
    assert is_known(plain) and is_known(plain + torch.utils.data.Subset(plain, [0]))
    assert not is_known(plain + ImageFolder(root, own.transforms.CenterCrop(4)))
    assert not is_known(ImageFolder(root, loader=lambda path: Image.open(path).rotate(90)))
    assert not is_known(Mine(root))


def loaded(sample, *overrides):
    source = built([sample] * 2, *overrides).splits["train"]
    return [source.load(0, np.random.default_rng(seed))[0] for seed in range(8)]


def test_a_pil_image_is_flipped_or_cropped_only_if_that_is_set():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)

    def is_unchanged(*overrides):
        images = loaded((Image.fromarray(pixels), 1), "data.image_size=8", *overrides)
        return all(np.array_equal(image, pixels) for image in images)

    assert is_unchanged()
    assert not is_unchanged("augment.flip=horizontal")
    assert not is_unchanged("augment.crop_scale=0.5")
    assert load_config(own.datasets()).task.label_smoothing == 0


@pytest.mark.parametrize("layout", ["chw", "hwc", "hw"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_arrays_get_the_image_size_only_if_it_is_given(layout, dtype):
    plane = np.random.default_rng(0).integers(0, 256, (12, 20)).astype(dtype)
    expected = np.asarray(Image.fromarray(plane).resize((10, 6), Image.Resampling.BILINEAR))
    arrange = {
        "chw": lambda a: np.stack([a] * 3),
        "hwc": lambda a: np.dstack([a] * 3),
        "hw": np.copy,
    }
    array, expected = map(arrange[layout], (plane, expected))
    assert np.array_equal(loaded((array, 1))[0], array)
    resized = loaded((array, 1), "data.image_size=[6,10]")[0].numpy()
    assert resized.dtype == dtype
    np.testing.assert_allclose(resized.astype(float), expected, atol=1.01)


def test_an_array_is_not_resized_without_its_mask():
    with pytest.raises(ValueError, match="resize_arrays=false"):
        loaded(
            (torch.ones(3, 12, 12), torch.ones(12, 12)), "data.image_size=8", "task.name=toy.Plain"
        )


def test_an_unknown_flag_is_not_trained_on():
    with pytest.raises(ValueError, match="a 0 or a 1"):
        loaded((torch.ones(4), [1, -1, 0]), "task=multilabel")


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_generators_in_classes_and_modules_follow_the_position(method):
    put_text("noisy.py", """
        import numpy, own, torch
        SHARED = numpy.random.default_rng()
        class Noisy(own.Colours):
            rng = numpy.random.default_rng()
            def __getitem__(self, index):
                return torch.full((3, 8, 8), SHARED.random() + self.rng.random()), 0
        def make():
            return torch.utils.data.Subset(Noisy(), range(16))
    """)  # fmt: skip
    ways = [[], ["loader.num_workers=1", f"loader.start_method={method}"]]
    batches = (first_batch("data.datasets.val=null", *way, target="noisy.make") for way in ways)
    assert torch.equal(*(images for images, _ in batches))


def test_subsets_of_one_random_split_do_not_overlap():
    put_text("halves.py", """
        import own, torch
        def half(number):
            return torch.utils.data.random_split(own.Colours(), [0.5, 0.5])[number]
    """)  # fmt: skip
    halves = [own.datasets("halves.half", number=0), "data.datasets.val.number=1"]
    data = build_data(load_config(*halves))
    assert data.classes == own.NAMES
    assert sorted(n for part in data.splits.values() for n in part.dataset.indices) == [*range(24)]


def test_a_setting_that_nothing_reads_is_refused_if_it_bears_on_the_result():
    idle = ["augment.policy=rand", "augment.flip=both"]
    with pytest.raises(ValueError, match=r"augment\.flip, augment\.policy have no effect"):
        built(own.Colours(), *idle)
    assert built(own.Colours(), *idle, "data.as_is=[unread_settings]").classes == own.NAMES
    assert built(own.Colours("pil"), *idle, "data.cache=ram").classes == own.NAMES

    with pytest.raises(ValueError, match="crop_scale has no effect"):
        built(own.Colours(), "augment.crop_scale=0.5")
    with pytest.raises(ValueError, match="function has no effect"):
        build_data(load_config("data.function=own.faulty"))

    source = ["data.source=toy.open_points", "augment.flip=none"]
    assert build_data(load_config(*source)).classes == ["a", "b", "c"]
    with pytest.raises(ValueError, match=r"policy has no effect, since data\.source=toy"):
        build_data(load_config(*source, idle[0]))


@pytest.mark.slow
def test_the_torchvision_example():
    (raw := Path("data/FashionMNIST/raw")).mkdir(parents=True)
    labels = np.arange(40, dtype=np.uint8) % 2
    for part in ("train", "t10k"):
        images = (200 * labels).repeat(28 * 28) + np.random.randint(0, 9, 40 * 28 * 28, np.uint8)
        header = struct.pack(">4I", 0x803, 40, 28, 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2I", 0x801, 40)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    words = [*EXAMPLES, "experiment=fashion_mnist", "trainer.epochs=8", "optimizer.lr=0.003"]
    assert command("train", "run", *words).summary["val_accuracy"] == 1
    Image.new("L", (28, 28), 200).save("bright.png")
    command("predict", "out", "checkpoint=run", "data.root=bright.png")
    assert "bright.png,Trouser" in Path("out/predictions.csv").read_text()


@pytest.mark.slow
def test_the_parquet_example(photos, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=own.NAMES)}
    for split in ("train", "val"):
        files = sorted(photos.glob(f"{split}/*/*"))
        columns = {
            "image": [{"bytes": file.read_bytes(), "path": None} for file in files],
            "label": [file.parent.name for file in files],
        }
        table = datasets.Dataset.from_dict(columns, datasets.Features(features))
        table.to_parquet(f"{split}.parquet")
    words = [*EXAMPLES, "experiment=parquet", "folder=.", "model=densenet_small"]
    words += ["trainer.epochs=5", "optimizer.lr=0.003", "loader.balanced=true"]
    whole = command("train", "whole", *words)
    assert whole.summary["val_accuracy"] > 0.9
    assert "Skipping train sample" in whole.output and "loaded once" not in whole.output
    command("train", "cut", *words, "loader.num_workers=2", "trainer.stop_after=4", status=75)
    assert command("train", "cut", "resume=cut").weights == whole.weights
    scores = command("evaluate", "out", *words, "checkpoint=whole").json("evaluation.json")
    assert [row["class"] for row in scores["classes"]] == own.NAMES
    assert scores["accuracy"] == whole.summary["val_accuracy"]


def test_12_bit_pil_images_are_asked_about():
    scans = [(Image.fromarray(np.full((8, 8), 400 * n, np.uint16)), n % 2) for n in range(10)]
    with pytest.raises(ValueError, match=r"data.value_range=\[0,4095\]"):
        train(load_config(*own.QUICK), own.Net(2), {"train": scans})
