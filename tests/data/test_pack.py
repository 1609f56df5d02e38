"""`leanloop.pack`: what it packs, what it leaves, and what that saves."""

import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from running import put_image, python
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision import datasets, transforms

from leanloop import PackedList, pack


class Rows(Dataset):
    def __init__(self, rows, read=lambda self, index: self.rows[index]):
        self.rows, self.read = rows, read

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.read(self, index)


class Record:
    def __init__(self, content):
        self.content = content


def dicts(count=100):
    return [{"path": f"{n}.jpg", "boxes": [[n, 1.5]]} for n in range(count)]


def test_an_image_folder_keeps_its_samples():
    for number in range(70):
        put_image(Path(f"photos/{number % 2}/{number}.png"), (number, 0, 0))
    augment = transforms.Compose([transforms.ColorJitter(0.5), transforms.ToTensor()])
    plain, folder = (datasets.ImageFolder("photos", augment) for _ in range(2))
    before = torch.get_rng_state()
    assert pack(folder) is folder
    assert torch.equal(torch.get_rng_state(), before)
    assert type(folder.samples) is type(folder.targets) is PackedList
    assert folder.imgs is folder.samples and type(folder.classes) is list
    assert folder.samples == plain.samples and folder.targets == plain.targets
    expected = plain[7]
    torch.set_rng_state(before)
    torch.testing.assert_close(folder[7], expected, rtol=0, atol=0)


def test_lists_are_found_inside_wrappers(caplog):
    class Wrapper:
        def __init__(self, inner):
            self.parts, self.myself = {"inner": inner}, self

        def __len__(self):
            return len(self.parts["inner"])

        def __getitem__(self, index):
            return self.parts["inner"][index]

    names = np.array([f"name {n}" for n in range(100)], object)
    parts = [Rows(dicts()), Rows(names), Subset(dicts(200), list(range(0, 200, 2)))]
    whole = Wrapper(ConcatDataset(parts))
    expected = list(whole)
    assert list(pack(whole)) == expected
    held = parts[0].rows, parts[1].rows, parts[2].dataset, parts[2].indices
    assert {type(each) for each in held} == {PackedList}
    assert pack(whole) is whole and parts[0].rows is held[0]
    assert not caplog.text


def test_a_plain_list_is_packed_and_the_originals_are_freed():
    packed = pack(dicts())
    assert type(packed) is PackedList and packed == dicts()
    dataset = Rows([Record(n) for n in range(100)])
    dataset.alias, item = dataset.rows, weakref.ref(dataset.rows[5])
    assert pack(dataset)[5].content == 5
    assert item() is None


def caching(self, index):
    self.rows[index] = self.rows[index] or "decoded"
    return self.rows[index]


@pytest.mark.parametrize(
    ("rows", "read", "reason"),
    [
        ([None] * 100, caching, "cache"),
        ([""] * 100, caching, "writes to it"),
        (dicts(), lambda self, n: self.rows[n].setdefault("image", n), "writes to it"),
        ([*range(99), lambda: 0], lambda self, n: n, "pickle"),
        (list(torch.zeros(100, 3)), lambda self, n: n, "holds a Tensor"),
        ([np.zeros(10_000)] * 100, lambda self, n: n, "large"),
        (list(map(Record, [list(range(2000))] * 100)), lambda self, n: n, "share something"),
        (dicts(), lambda self, n: torch.tensor(type(self.rows) is list), "would change"),
        (dicts(), lambda self, n: (self.rows + self.rows)[n], "unsupported operand"),
    ],
)
def test_what_packing_would_harm_is_left_and_named(rows, read, reason, caplog):
    dataset = Rows(rows, read)
    dataset.labels = list(range(100))
    assert pack(dataset).rows is rows
    assert type(dataset.labels) is PackedList
    assert "leaves dataset.rows as it is" in caplog.text and reason in caplog.text


def test_a_file_that_a_sample_opens_is_not_left_open():
    def read(self, index):
        self.file = self.file or object()
        return self.rows[index]

    dataset = Rows(dicts(), read)
    dataset.file = None
    assert type(pack(dataset).rows) is PackedList and dataset.file is None


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and USS")
def test_a_worker_no_longer_copies_the_list():
    script = """
import psutil, torch, leanloop
class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [{"path": f"images/{n:020}.jpg", "label": n} for n in range(200_000)]
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        return self.rows[index]["path"]
def private(_=None):
    return psutil.Process().memory_full_info().uss
def measure(dataset):
    all(dataset.rows)  # a page of a file counts as private until a second process maps it
    loader = torch.utils.data.DataLoader(dataset, 1000, num_workers=1, collate_fn=private)
    sizes = list(loader)
    print(private() >> 20, sizes[-1] - sizes[0] >> 20)
dataset = Rows()
measure(dataset)
measure(leanloop.pack(dataset))
"""
    main, copied, main_packed, copied_packed = map(int, python("-c", script).split())
    assert copied > 20 and copied_packed < 5
    assert main_packed < main - 30
