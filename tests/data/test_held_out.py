"""A Dataset's held-out splits are apart from train, and the same whenever they are built."""

import random
import shutil
import time

import numpy as np
import own
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

import leanloop
from leanloop import recipe
from leanloop.cli.verbs import run_guarded
from leanloop.data.probes import contents, overlap
from leanloop.recipe.data import build_data

ORDERS = {
    "torch": lambda: torch.randperm(60).tolist(),
    "numpy": lambda: np.random.permutation(60),
    "python": lambda: random.sample(range(60), 60),
    "unseeded_numpy": lambda: np.random.default_rng().permutation(60),
    "unseeded_python": lambda: random.Random().sample(range(60), 60),
    "advancing": lambda: SHARED.permutation(60),
}
SHARED = np.random.default_rng(0)


def points(count, seed=0):
    inputs = np.random.default_rng(seed).random((count, 3, 8, 8), np.float32)
    return TensorDataset(torch.from_numpy(inputs), torch.arange(count) % 3)


class SplitsItself:
    classes = own.NAMES

    def __init__(self, part, way):
        order, self.all = ORDERS[way](), points(60)
        self.chosen = order[:45] if part == "train" else order[45:]

    def __len__(self):
        return len(self.chosen)

    def __getitem__(self, index):
        return self.all[self.chosen[index]]


def split_itself(way, *overrides):
    both = own.datasets(f"{__name__}.SplitsItself", part="train", way=way)
    return build_data(leanloop.load_config(both, "data.datasets.val.part=val", *overrides)).splits


@pytest.mark.parametrize("way", ["torch", "numpy", "python"])
def test_a_split_by_a_global_generator_holds(way):
    splits, again = split_itself(way), split_itself(way)
    assert sorted(n for each in splits.values() for n in each.dataset.chosen) == [*range(60)]
    assert splits["val"].contents() == again["val"].contents() != splits["train"].contents()


@pytest.mark.parametrize("way", ["unseeded_numpy", "unseeded_python", "advancing"])
def test_a_split_that_does_not_repeat_is_refused(way):
    with pytest.raises(ValueError, match=r"(?s)each time that it is built.*data.as_is=\[.?copies"):
        split_itself(way)
    assert len(split_itself(way, "data.as_is=[copies]")["val"]) == 15


def shared(train, val):
    return overlap(train, val, lambda sample: sample[0])


def test_training_samples_in_val_are_found(photos):
    whole = points(5000)
    assert shared(whole, points(100)).endswith("samples that were looked at")
    assert shared(Subset(whole, range(4001)), Subset(whole, range(4000, 5000))).startswith("1 of")
    assert shared(SplitsItself("train", "torch"), SplitsItself("val", "numpy"))
    cropped, plain = (ImageFolder(photos / "val", t) for t in (transforms.RandomCrop(9), None))
    assert shared(cropped, plain)
    assert shared(Subset(cropped, range(10)), Subset(plain, range(9, 15))) == "1 of its 6 samples"


def test_separate_splits_are_left_alone(photos):
    assert not shared(points(100), points(100, seed=1))
    assert not shared(*random_split(points(100), [80, 20]))
    assert not shared(*(Subset(points(100, seed), range(50)) for seed in (0, 1)))
    assert not shared(ImageFolder(photos / "train"), ImageFolder(photos / "val"))
    assert not shared(own.Colours(), own.Colours())  # every load makes a new sample
    assert not shared(own.Levels(), own.Levels())  # there are only eight different inputs


class ByIds:
    """It calls its transform without asking whether there is one."""

    def __init__(self, ids, folder=0, tf=np.copy, augments=False):
        self.ids, self.folder, self.tf, self.augments = ids, folder, tf, augments

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        image = np.random.default_rng([self.folder, self.ids[index]]).random((3, 4, 4))
        return self.tf(brighten(image) if self.augments else image), 0


def brighten(image):
    return image * random.uniform(0.9, 1.1)


@pytest.mark.parametrize("augmentation", [{"augments": True}, {"tf": brighten}])
def test_training_samples_are_found_through_augmentation(augmentation):
    train, val = random.sample(range(200), 160), random.sample(range(200), 40)
    assert shared(ByIds(train, **augmentation), ByIds(val)).endswith("that were looked at")


def test_shared_files_are_found_whatever_is_done_to_them(photos):
    class Blurs(ImageFolder):
        def __getitem__(self, index):
            return torch.rand(3, 8, 8), self.targets[index]

    assert shared(Blurs(photos / "val"), Blurs(photos / "val")) == "15 of its 15 samples"
    assert not shared(Blurs(photos / "val"), Blurs(photos / "test"))


def test_a_file_that_holds_samples_of_both_splits_is_left_alone(photos):
    train, val = ByIds(range(30)), ByIds(range(30, 60))
    train.shards = val.shards = [*photos.glob("val/red/*")] * 6
    assert not shared(train, val)


def test_a_large_split_is_searched():
    train, val = (ByIds(sorted(random.sample(range(9000), n))) for n in (7000, 900))
    assert "looked at" in shared(ConcatDataset([train]), val)


def test_equal_ids_in_different_folders_and_a_few_stray_copies_are_left_alone():
    assert not shared(ByIds(range(160), augments=True), ByIds(range(40), folder=1))
    assert not shared(ByIds(range(500)), ByIds(range(496, 700)))


def test_a_moved_folder_has_the_same_contents(photos):
    moved = shutil.copytree(photos / "val", "elsewhere")
    assert contents(ImageFolder(moved)) == contents(ImageFolder(photos / "val"))


class Augmented:
    def __init__(self, draw, seed=0):
        self.all, self.draw = points(40, seed), draw

    def __len__(self):
        return 40

    def __getitem__(self, index):
        image, label = self.all[index]
        return image + self.draw(), label


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: np.random.default_rng().random() < 0.1]
)
def test_contents_see_through_random_augmentation(draw):
    assert len({contents(Augmented(draw)) for _ in range(5)}) == 1
    assert contents(Augmented(draw)) != contents(Augmented(draw, seed=1))


def test_contents_leave_out_what_never_repeats_and_a_floats_last_bit():
    assert len({contents(Augmented(lambda: time.time_ns() % 9973)) for _ in range(3)}) == 1
    assert contents(Augmented(lambda: 1e-7)) == contents(Augmented(lambda: 0))
    assert len({contents([(Image.new("L", (4, 4), level), 0)]) for level in (1, 2)}) == 2


def test_a_script_that_splits_in_another_way_cannot_resume():
    def train(seed, *overrides):
        parts = random_split(points(30), [24, 6], torch.Generator().manual_seed(seed))
        cfg = leanloop.load_config(*own.QUICK, "data.num_classes=3", "run_dir=run", *overrides)
        return leanloop.train(cfg, own.Net(3), dict(zip(("train", "val"), parts, strict=True)))

    train(0, "trainer.stop_after=2")
    with pytest.raises(ValueError, match="other samples than before"):
        train(1)
    assert train(0).summary["status"] == "finished"


def test_evaluate_refuses_a_dataset_that_has_divided_itself_anew(monkeypatch):
    both = own.datasets(f"{__name__}.SplitsItself", part="train", way="python")
    settings = [
        *own.QUICK,
        both,
        "model._target_=own.Net",
        "data.datasets.val.part=val",
        "loader.num_workers=0",
    ]
    leanloop.train(leanloop.load_config(*settings, "run_dir=run"))
    run_guarded(
        "evaluate", leanloop.load_config(*settings, "checkpoint=run", "run_dir=same"), recipe
    )
    monkeypatch.setitem(ORDERS, "python", lambda: list(range(60)))
    with pytest.raises(ValueError, match="other samples than in the run"):
        run_guarded(
            "evaluate", leanloop.load_config(*settings, "checkpoint=run", "run_dir=other"), recipe
        )
