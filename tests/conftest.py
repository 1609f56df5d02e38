import os
import random
import shutil
import signal
from pathlib import Path

# Before torch is imported. Two processes whose threads spin for the same cores crawl.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"WANDB_MODE": "offline", "HF_DATASETS_OFFLINE": "1"}
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
).rstrip(os.pathsep)
# Under nohup or in the background these are ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

import numpy as np
import pytest
import torch
from hypothesis import settings
from running import ROOT, make_lamps, make_photos, train

from leanloop.system.processes import importing

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def seeded():
    """Otherwise a test's random weights would depend on the tests that ran before it."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes: 45 to train on, of which one is broken; 15 val; 9 test."""
    return make_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def lamps(tmp_path_factory):
    return make_lamps(tmp_path_factory.mktemp("lamps"))


@pytest.fixture(scope="session")
def reference(photos, tmp_path_factory):
    """An unbroken run. Copy it before changing it."""
    return train(photos, tmp_path_factory.mktemp("reference"), "trainer.report=true")


@pytest.fixture
def fork(tmp_path):
    """A copy of the project."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "outputs", "build", "local")
    return shutil.copytree(ROOT, tmp_path / "fork", ignore=ignored)
