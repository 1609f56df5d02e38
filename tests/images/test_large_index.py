"""An index of many batches, on a fast disk and on a slow one."""

import hashlib
import os
import random
import threading
import time

import pytest

from leanloop import load_config
from leanloop.recipe.data import build_data

CFG = load_config("data.split_seed=3")


@pytest.fixture
def files(tmp_path):
    """Each path's size, in the order of the index."""
    sizes = {f"c{n // 100:02}/{n:04}{'é' * (n % 7 == 0)}.jpg": 8 * (n % 5) for n in range(1300)}
    rng = random.Random(0)
    for path, size in sizes.items():
        (tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / path).write_bytes(rng.randbytes(size))
    return sizes


def check_against_the_definitions(files):
    splits = build_data(CFG.replace({"data.root": "data"})).splits
    digests = {path: hashlib.blake2b(f"3/{path}".encode(), digest_size=8) for path in files}
    for name, source in splits.items():
        own = [
            p for p in files if (int(digests[p].hexdigest(), 16) < 2**64 / 10) == (name == "val")
        ]
        assert list(source.index) == [(path, int(path[1:3])) for path in own]
        text = "".join(f"{path}\0{path[:3]}\0{files[path]}\0" for path in own)
        assert source.fingerprint == hashlib.sha256(text.encode()).hexdigest()
    assert splits.keys() == {"train", "val"}


def test_the_split_and_the_fingerprints_do_not_depend_on_the_batches(files):
    check_against_the_definitions(files)


@pytest.mark.parametrize("call", ["stat", "scandir"])
def test_a_slow_share_is_asked_for_several_things_at_once(files, monkeypatch, call):
    real, waiting, most = getattr(os, call), set(), []

    def slow(path, **options):
        if "data/c" in str(path):
            waiting.add(threading.get_ident())
            time.sleep(0.002 if call == "stat" else 0.05)
            most.append(len(waiting))
            waiting.discard(threading.get_ident())
        return real(path, **options)

    monkeypatch.setattr(os, call, slow)
    check_against_the_definitions(files)
    assert max(most) > 3
