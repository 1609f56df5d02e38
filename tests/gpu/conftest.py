import json
import os
from pathlib import Path

import pytest
import torch

from leanloop.memory import gpu

STARTUP = Path(__file__).with_name("startup")


@pytest.fixture(autouse=True)
def forbid_syncs(monkeypatch):
    """In every process that a test starts. See startup/sync_free_steps.py."""
    monkeypatch.setenv("PYTHONPATH", f"{STARTUP}{os.pathsep}{os.environ['PYTHONPATH']}")
    monkeypatch.setenv("FORBID_SYNCS", "1")


@pytest.fixture
def simulate(monkeypatch):
    """Gives later processes a simulated GPU. The arguments are those of `simulated_gpu.Card`."""
    if torch.__version__ < "2.10":
        pytest.skip("the simulated GPU needs torch 2.10")
    return lambda **card: monkeypatch.setenv("SIMULATED_GPU", json.dumps(card))


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    if request.param == "simulated":
        request.getfixturevalue("simulate")()
    elif not gpu.api().is_available():
        pytest.skip("no CUDA")
