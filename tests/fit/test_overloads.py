"""The limit outside the training step."""

import re
import subprocess
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import overloads
import pytest
import torch
from PIL import Image
from running import exhaustive, python, settings, slow

import leanloop
from leanloop.data.pool import WorkerKilled, WorkerPool
from leanloop.data.workers import WorkerSettings
from leanloop.system.errors import OutOfMemory
from leanloop.system.signals import StopRequests
from leanloop.training.fit.decoding import sample_decoding
from leanloop.vision.images import cost, decode

ALWAYS = (
    *("array in a Dataset", "mapped file in a Dataset", "sample in a worker", "two ranks"),
    *("plan a model", "webp"),
)


@pytest.mark.parametrize(
    "name", [slow(name) if name in ALWAYS else exhaustive(name) for name in overloads.CASES]
)
def test_it_ends_by_itself_under_a_watchdog(tmp_path, name):
    case = overloads.CASES[name]
    run = overloads.attempt(case, tmp_path)
    assert run.status == case.status and re.search(case.said, run.output), run.output


@pytest.mark.parametrize(
    "name", ["a.jpg", "a.png", "a.webp", "b.webp", "a.gif", "a.bmp", "a.tif", "a.avif", "a.jp2"]
)
def test_a_header_is_checked_before_any_decoder_allocates(monkeypatch, name):
    Image.new("RGB", (300, 200)).save(name, lossless=name == "b.webp")
    assert decode.read_image(name).shape == (200, 300, 3)
    monkeypatch.setattr(cost, "SMALL", 0)
    monkeypatch.setattr(cost, "memory_left", lambda: 300 * 200 * 3)
    monkeypatch.setattr(Image.Image, "load", None)
    monkeypatch.setattr("PIL._webp.WebPAnimDecoder", None)
    with pytest.raises(MemoryError, match=f"{name}: 300x200 pixels take"):
        decode.read_image(name)


def test_decoding_in_two_threads_leaves_pillows_limits_as_they_were():
    Image.new("RGB", (8, 8)).save("a.png")
    before, opened, may_close = Image.MAX_IMAGE_PIXELS, threading.Event(), threading.Event()

    def outlast():
        with decode.open_with_pillow("a.png"):
            opened.set()
            may_close.wait()

    with decode.open_with_pillow("a.png"):
        (other := threading.Thread(target=outlast)).start()
        opened.wait()
    may_close.set()
    other.join()
    assert before and before == Image.MAX_IMAGE_PIXELS


class StartsAProgram(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        with subprocess.Popen(["sleep", "20"]) as program:
            program.terminate()
        return program.returncode


def test_a_program_that_a_worker_starts_can_be_terminated():
    assert next(iter(leanloop.DataLoader(StartsAProgram(), num_workers=1))).item() == -15


class RunsOut(torch.utils.data.Dataset):
    def __getitem__(self, request):
        if request == "slow":
            time.sleep(1)
            return request
        Path(request).touch()
        raise MemoryError


def test_a_worker_that_has_run_out_begins_no_queued_request():
    pool = WorkerPool(RunsOut(), WorkerSettings(2, 2, "fork"), timeout=60).start()
    with closing(pool), pytest.raises(WorkerKilled):
        list(pool.map(["slow", "first", "slow", "queued"]))
    assert Path("first").exists() and not Path("queued").exists()


def test_a_stop_for_memory_is_not_lost_in_a_finalizer():
    class Closing:
        def __del__(self):
            stop.abort(OutOfMemory("Full."))
            sum(range(10))

    with StopRequests().listening() as stop:
        Closing()
        with pytest.raises(OutOfMemory):
            stop.repeat_abort()
            sum(range(10))


@pytest.mark.slow
def test_looking_for_persistent_loaders_copies_no_pages_from_workers():
    script = """
import gc, os, time
from leanloop.memory.measure import read_process
from leanloop.run.torch_workers import _persistent
gc.disable()
if not (worker := os.fork()):
    time.sleep(60)
before = read_process(os.getpid())[0].private
_persistent()
print(read_process(os.getpid())[0].private - before)
os.kill(worker, 9)
"""
    assert int(python("-c", script)) < 5 * 2**20


@pytest.mark.slow
def test_no_bound_has_a_good_image_taken_for_a_damaged_one():
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    image = Image.fromarray(noise).resize((4000, 3000))
    image.save("a.tif", compression="tiff_lzw", strip_size=2**30)
    script = """
import os
from leanloop.memory import bounds
from leanloop.vision.images.decode import Picture
Picture("a.tif")
for room in range(40, 200, 10):
    bounds.Bound(os.getpid(), 1).allow(room * 2**20)
    try:
        print(Picture("a.tif").size[0])
    except MemoryError:
        print("refused")
"""
    assert set(python("-c", script).split()) == {"refused", "3000"}


@pytest.mark.slow
def test_a_run_from_python_leaves_no_bound_and_no_kept_blocks_behind(photos):
    words = settings(photos, "model.activations=standard", "trainer.max_steps=1", "run_dir=run")
    script = f"""
import os, resource, subprocess, numpy, leanloop
from leanloop.memory.measure import read_rss
from leanloop.recipe import loop
started, build = [], loop.build_optimizer
loop.build_optimizer = lambda *a: started.append(subprocess.Popen(["sleep", "60"])) or build(*a)
before = resource.getrlimit(resource.RLIMIT_DATA)
result = leanloop.train(leanloop.load_config(*{words}))
limits = [resource.prlimit(pid, resource.RLIMIT_DATA) for pid in (0, started[0].pid)]
started[0].kill()
assert result.summary["resolved"]["memory.keep_freed"] and limits == [before] * 2
held = read_rss(os.getpid()).anonymous
numpy.ones(300 * 2**20, "uint8")
assert read_rss(os.getpid()).anonymous - held < 100 * 2**20
"""
    python("-c", script)


def test_a_broken_file_that_is_met_after_a_shortage_is_no_shortage(photos):
    try:
        raise MemoryError
    except MemoryError:
        assert sample_decoding(str(photos), [["train/red/3.jpg"]], side=None).largest < 100
