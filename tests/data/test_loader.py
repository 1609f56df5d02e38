import logging
import os
import shutil
import sys
from contextlib import closing
from itertools import islice

import psutil
import pytest
import torch
from running import put_image, python, settings, snapshot

from leanloop import load_config, open_batches
from leanloop.data.order import one_pass
from leanloop.parts.data import open_loader
from leanloop.recipe.data import build_data
from leanloop.vision.images import folder


def images(root, split, *overrides):
    with open_batches(load_config(*settings(root, *overrides)), split) as batches:
        return torch.cat([batch[0] for batch in list(batches)])


@pytest.fixture
def own_photos(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "photos")


@pytest.fixture
def decoded(monkeypatch):
    """The files that this process decodes."""
    paths = []

    class Counted(folder.Picture):
        def __init__(self, path, *arguments):
            super().__init__(path, *arguments)
            paths.append(path)

    monkeypatch.setattr(folder, "Picture", Counted)
    return paths


def test_an_epoch_leaves_out_the_broken_file_and_ends_its_workers(photos, caplog):
    before = psutil.Process().children()
    with open_batches(load_config(*settings(photos)), "train") as batches:
        kept = list(batches)
    assert torch.cat([labels for _, labels in kept]).bincount().tolist() == [15, 15, 14]
    assert kept[0][0].shape[1:] == (3, 16, 16)
    assert not any(tensor.is_shared() for batch in kept for tensor in batch)
    assert len({batch[0].data_ptr() for batch in kept}) == len(kept)
    assert caplog.text.count("red/3.jpg") == 1
    assert psutil.Process().children() == before


def test_infinite_sampling_keeps_its_workers_and_replays_nothing(photos):
    with open_batches(load_config(*settings(photos, "loader.sampling=infinite"))) as batches:
        workers = psutil.Process().children()
        sums = [float(batch[0].sum()) for batch in islice(batches, 30)]
        assert psutil.Process().children() == workers
    assert len(set(sums)) == 30


def test_sample_code_runs_on_one_thread_without_workers(photos):
    torch.set_num_threads(2)
    try:
        alone = images(photos, "train", "loader.num_workers=0")
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert torch.equal(alone, images(photos, "train", "loader.num_workers=3"))


def test_too_many_broken_files_stop_it(own_photos):
    with pytest.raises(ValueError, match=r"red/3\.jpg.*data\.on_error"):
        images(own_photos, "train", "data.on_error=fail")
    for file in own_photos.glob("train/[bg]*/*.jpg"):
        file.write_bytes(b"")
    with pytest.raises(ValueError, match=r"data\.max_skipped"):
        images(own_photos, "train")


def test_a_run_of_broken_files_is_judged_by_the_whole_split(own_photos):
    for number in range(3):
        (own_photos / f"val/blue/{number}.jpg").write_bytes(b"")
    assert len(images(own_photos, "val", "loader.batch_size=2")) == 12


@pytest.mark.slow
def test_both_caches_hold_the_same_pixels(photos):
    ram = images(photos, "train", "data.cache=ram", "memory.preallocate=none")
    assert torch.equal(ram, images(photos, "train", "data.cache=disk", "data.cache_dir=cache"))
    assert (ram - images(photos, "train")).abs().mean() < 0.1
    assert torch.equal(images(photos, "val", "data.cache=ram"), images(photos, "val"))


def test_the_ram_cache_is_filled_once_for_all_workers(own_photos):
    cfg = load_config(*settings(own_photos, "data.cache=ram", "loader.num_workers=2"))
    with closing(open_loader(cfg, build_data(cfg))) as loader:

        def one_pass_of(split, size, batch_size):
            batches = loader.batches(split, one_pass(size, batch_size))
            return torch.cat([batch.data[0] for batch in batches if batch.size])

        first = one_pass_of("val", 15, 1), one_pass_of("train", 45, 1)
        shutil.rmtree(own_photos)
        assert torch.equal(one_pass_of("val", 15, 4), first[0])
        assert torch.equal(one_pass_of("train", 45, 4), first[1])


def test_the_disk_cache_is_reused_and_repairs_itself(own_photos, tmp_path, decoded):
    def cached():
        decoded.clear()
        return images(
            own_photos, "val", "data.cache=disk", "data.cache_dir=cache", "loader.num_workers=0"
        )

    before, first = snapshot(own_photos), cached()
    assert torch.equal(cached(), first)
    assert not decoded
    assert snapshot(own_photos) == before

    changed = put_image(own_photos / "val/blue/0.jpg", (255, 255, 255))
    assert not torch.equal(cached()[0], first[0])
    assert decoded == [str(changed)]

    for file in (tmp_path / "cache").glob("*.bin"):  # as after a power cut
        with file.open("r+b") as torn:
            torn.seek(1000)
            torn.write(os.urandom(2000))
    assert torch.equal(cached()[1:], first[1:])

    put_image(own_photos / "val/blue/new.jpg")
    assert len(cached()) == 16
    assert len(list((tmp_path / "cache").glob("*.bin"))) == 3


def test_a_cache_is_refused_inside_the_data_or_over_budget(own_photos):
    with pytest.raises(ValueError, match=r"data\.cache_dir"):
        images(own_photos, "val", "data.cache=disk", f"data.cache_dir={own_photos}/cache")
    assert not (own_photos / "cache").exists()
    with pytest.raises(MemoryError, match=r"data\.cache=disk"):
        images(own_photos, "val", "data.cache=ram", "data.image_size=4000", "memory.limit=2GiB")


@pytest.mark.parametrize(("storage", "warned"), [("list", True), ("numpy", False), ("mmap", False)])
def test_a_costly_index_is_warned_of(photos, caplog, storage, warned):
    cfg = load_config(
        *settings(
            photos, f"data.storage={storage}", "data.repeat_to=100000", "loader.num_workers=6"
        )
    )
    with open_batches(cfg):
        assert ("data.storage=mmap" in caplog.text) == warned


@pytest.mark.parametrize("fails_at", [0, 3])
def test_failed_pinning_costs_one_line_and_no_batch(photos, monkeypatch, caplog, fails_at):
    calls = []

    def pin(tensor):
        calls.append(tensor)
        if len(calls) > fails_at:
            raise RuntimeError("CUDA error: out of memory\nand much advice")
        return tensor

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    cfg = load_config(*settings(photos, "loader.pin_memory=true"))
    with closing(open_loader(cfg, build_data(cfg), torch.device("cuda"))) as loader:
        indices = [n for batch in loader.batches("val", one_pass(15, 2)) for n in batch.indices]
    assert indices == list(range(15))
    assert len(calls) == fails_at + 1
    assert [r.levelno for r in caplog.records if "Pinning memory failed" in r.message] == [
        logging.WARNING
    ]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_pin_thread_is_reported_as_that(photos, monkeypatch):
    cfg = load_config(*settings(photos, "loader.pin_memory=true"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    with closing(open_loader(cfg, build_data(cfg), torch.device("cuda"))) as loader:
        monkeypatch.setattr(torch.Tensor, "pin_memory", sys.exit)
        with pytest.raises(Exception, match="The pin thread has died"):
            list(loader.batches("val", one_pass(15, 2)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and USS")
@pytest.mark.slow
def test_a_full_collection_beside_forked_workers_copies_no_pages():
    script = """
import gc, weakref, psutil
from leanloop.data.pool import WorkerPool
from leanloop.data.workers import WorkerSettings
class Cycle:
    def __init__(self):
        self.me = self
cycle, garbage = Cycle(), weakref.ref(Cycle())
later = weakref.ref(cycle)
pool = WorkerPool(range(4), WorkerSettings(1, 2, "fork"), 60).start()
assert list(pool.map(range(4))) == [0, 1, 2, 3]
before = psutil.Process().memory_full_info().uss
gc.collect()
print(psutil.Process().memory_full_info().uss - before)
assert garbage() is None
pool.close()
del cycle
gc.collect()
assert later() is None
"""
    assert int(python("-c", script)) < 5 * 2**20
