"""What the lists and arrays in a Dataset tell about its splits, and about changes to its data."""

import random
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from leanloop.data.probes import contents, overlap


def picture(*key):
    return np.random.default_rng(key).random((3, 16, 16), np.float32)


class ByIds:
    def __init__(self, ids, folder=0, augments=False):
        self.ids, self.folder, self.augments = ids, folder, augments

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        number = int(self.ids[index])
        image = picture(self.folder, number) + 2 * picture(9, number % 10)
        if self.augments:
            image = image[..., :: random.choice([1, -1])] * random.uniform(0.9, 1.1)
        return image, number % 10


def shared(train, val):
    return overlap(train, val, lambda sample: sample[0])


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda ids: [*map(str, ids)]])
def test_shared_ids_are_found_through_augmentation(form):
    train, val = random.sample(range(200), 160), random.sample(range(200), 40)
    found = shared(ByIds(form(train), augments=True), ByIds(form(val)))
    assert found == f"{len({*train} & {*val})} of its 40 samples"


def test_shared_files_are_found_whatever_is_done_to_them(photos):
    class Blurs(ImageFolder):
        def __getitem__(self, index):
            return torch.rand(3, 8, 8), self.targets[index]

    assert shared(Blurs(photos / "val"), Blurs(photos / "val")) == "15 of its 15 samples"
    assert not shared(Blurs(photos / "val"), Blurs(photos / "test"))


def test_a_tables_column_may_hold_the_ids():
    class ByTable:
        def __init__(self, ids, augments):
            self.table = pytest.importorskip("pandas").DataFrame({"kind": "a", "id": ids})
            self.augments = augments

        def __len__(self):
            return len(self.table)

        def __getitem__(self, index):
            return ByIds(self.table["id"], augments=self.augments)[index]

    assert shared(ByTable(range(90), True), ByTable(range(80, 99), False)) == "10 of its 19 samples"


def test_a_large_split_is_searched_without_ids():
    train, val = (ByIds(sorted(random.sample(range(9000), n))) for n in (7000, 900))
    assert "looked at" in shared(ConcatDataset([train]), val)


@pytest.mark.parametrize(
    "ids", [range, lambda n: [*range(0, 3 * n, 3)], lambda n: [*map(str, range(n))]]
)
def test_equal_ids_in_different_folders_are_left_alone(ids):
    assert not shared(ByIds(ids(160), augments=True), ByIds(ids(40), folder=1))


def test_a_few_stray_copies_are_left_alone():
    assert not shared(ConcatDataset([ByIds(range(500))]), ByIds(range(496, 700)))


class Holds:
    """Its samples do not show its column, so only the column's digest can tell a change."""

    def __init__(self, column):
        self.column = column

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return picture(index), 0


@pytest.mark.parametrize(
    "make",
    [
        list,
        np.array,
        lambda numbers: [(f"a/{n}.png", label) for n, label in enumerate(numbers)],
        lambda numbers: [n / 7 for n in numbers],
        lambda numbers: {"label": np.array(numbers).astype(str)},
        lambda numbers: [picture(n) for n in numbers],
        lambda numbers: torch.from_numpy(np.stack([picture(n) for n in numbers])),
        lambda numbers: pytest.importorskip("pandas").DataFrame({"a": "x", "label": numbers}),
    ],
)
def test_one_changed_row_changes_the_contents(make):
    before, after = [*range(200)], [*range(107), 0, *range(108, 200)]
    assert contents(Holds(make(before))) == contents(Holds(make(before)))
    assert contents(Holds(make(before))) != contents(Holds(make(after)))


def test_a_wrapped_datasets_columns_count():
    labels = torch.zeros(200)
    dataset = Subset(ConcatDataset([TensorDataset(torch.rand(200, 4), labels)]), range(150))
    before = contents(dataset)
    labels[107] = 1
    assert contents(dataset) != before


def test_a_moved_folder_has_the_same_contents(photos):
    moved = shutil.copytree(photos / "val", "elsewhere")
    assert contents(ImageFolder(moved)) == contents(ImageFolder(photos / "val"))


class Caches:
    def __init__(self):
        self.labels, self.samples, self.loads = [0] * 200, [None] * 200, np.zeros(200)
        self.images, self.has_image = np.empty((200, 3, 16, 16), np.float32), [False] * 200

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.loads[index] += 1
        if not self.has_image[index]:
            self.images[index], self.has_image[index] = picture(index), True
        if self.samples[index] is None:
            self.samples[index] = self.images[index], self.labels[index]
        return self.samples[index]


def test_caches_do_not_count_and_are_not_spoilt():
    used, relabelled = Caches(), Caches()
    before, relabelled.labels[107] = contents(used), 1
    assert [used[n][1] for n in range(200)] == used.labels
    assert contents(used) == before == contents(Caches()) != contents(relabelled)


def test_a_huge_array_is_not_read_whole():
    dataset = Holds(np.broadcast_to(np.float32(1), (200, 10**9)))
    tracemalloc.start()
    contents(dataset)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23
