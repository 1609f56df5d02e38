"""The choice of changes, on footprints that are made up so that the right answer is known."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leanloop import load_config
from leanloop.memory.budget import MemoryBudget
from leanloop.training.fit import remedies
from leanloop.training.fit.footprint import Footprint

MIB, GIB = 2**20, 2**30
BASE = load_config("trainer.device=cpu", "loader.num_workers=8", "model.activations=standard")
BYTES_BY_MODE = {"standard": 4 * MIB, "checkpoint": 2 * MIB, "lean": MIB}


def footprint(limit=2 * GIB, available=100 * GIB, **parts):
    room = MemoryBudget(400 * MIB, limit, 100 * GIB, available)
    parts = {"sample": 1024, "activations": BYTES_BY_MODE.get, "training_state": 1} | parts
    return Footprint(room, 400 * MIB, 300 * MIB, {"train": 10**6}, {}, **parts)


@pytest.mark.parametrize(
    ("asked", "parts", "expected"),
    [
        ({}, {}, {}),
        ({"data.cache": "ram"}, {"cache": 5 * GIB}, {"data.cache": "disk"}),
        ({"data.storage": "list"}, {"index_copy": GIB}, {"data.storage": "mmap"}),
        ({"loader.start_method": "spawn"}, {}, {"loader.num_workers": 3}),
        ({"loader.batch_size": 512}, {}, {"model.activations": "lean"}),
        (
            {"loader.batch_size": 4096},
            {},
            {"model.activations": "lean", "loader.batch_size": 1024, "trainer.accumulate_steps": 4},
        ),
    ],
)
def test_only_what_relieves_the_large_part_is_changed(asked, parts, expected):
    # The small cache and the small index are left as they are.
    cfg = BASE.replace({"data.cache": "ram", "data.storage": "numpy"} | asked)
    parts = {"cache": MIB, "index": MIB} | parts
    assert remedies.fitting(cfg, footprint(**parts), may_split=True) == expected


def test_queued_batches_count_in_a_container():
    cfg = BASE.replace({"loader.prefetch_factor": 8, "model.activations": "lean"})
    parts = {"sample": MIB // 2}
    assert remedies.fitting(cfg, footprint(**parts), may_split=False) == {}
    tight = footprint(float("inf"), 768 * MIB + 900 * MIB, **parts)
    assert remedies.fitting(cfg, tight, may_split=False) == {"loader.prefetch_factor": 2}


def test_a_full_device_leaves_the_loader_alone():
    gpu = footprint(50 * GIB, device=torch.device("cuda"), device_room=GIB, cache=GIB)
    cfg = BASE.replace({"loader.batch_size": 512, "data.cache": "ram"})
    assert remedies.fitting(cfg, gpu, may_split=False) == {"model.activations": "lean"}


@given(st.integers(1, 600), st.integers(1, 4), st.integers(500, 3000), st.booleans())
def test_what_is_chosen_fits_and_keeps_the_global_batch(size, accumulate, limit, may_split):
    cfg = BASE.replace({"loader.batch_size": size, "trainer.accumulate_steps": accumulate})
    known = footprint(limit * MIB)
    changes = remedies.fitting(cfg, known, may_split)
    assert known.excess(cfg.replace(remedies.advice(cfg, known))) == (0, 0)
    if changes is not None:
        fitted = cfg.replace(changes)
        assert known.excess(fitted) == (0, 0)
        assert fitted.loader.batch_size * fitted.trainer.accumulate_steps == size * accumulate
        assert fitted.loader.batch_size >= (min(2, size) if may_split else size)


def test_a_workers_problem_is_not_told_to_halve_the_batch():
    assert remedies.next_leaner(BASE, "workers", 8) == [{"loader.num_workers": 4}]
    assert remedies.next_leaner(BASE, "workers", 1) == []


@pytest.mark.parametrize(
    ("device", "mode", "leaner"),
    [
        ("cuda", "standard", "lean"),
        ("cuda", "lean", "checkpoint"),
        ("cuda", "checkpoint", None),
        ("cpu", "checkpoint", "lean"),
        ("cpu", "lean", None),
    ],
)
def test_the_next_activation_mode(device, mode, leaner):
    cfg = BASE.replace({"trainer.device": device, "model.activations": mode})
    assert remedies.next_leaner(cfg, "device", 0)[0].get("model.activations") == leaner
