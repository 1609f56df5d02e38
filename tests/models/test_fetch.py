"""Where pretrained weights come from. Both addresses are servers of the test's own."""

import os
import socket
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import torchvision
from running import python
from safetensors.torch import save_file

from leanloop import build_model, load_config
from leanloop.vision.models import zoo

FILE = "densenet121-a639ec97.pth"


@pytest.fixture(scope="module")
def state():
    state = torchvision.models.densenet121().state_dict()
    state["features.norm5.bias"].fill_(7)
    return state


@pytest.fixture(autouse=True)
def empty_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def served(monkeypatch, tmp_path):
    """The folder that torchvision's address leads to. Hugging Face is offline in every test."""
    (folder := tmp_path / "served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/{FILE}"
        monkeypatch.setattr(zoo, "_torchvision_url", lambda name: url)
        yield folder
        server.shutdown()


def is_pretrained():
    return build_model(load_config("data.root=."), 6).features.norm5.bias[0] == 7


def save_as_torchvision_did(state, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    old = {key.replace(".norm1.", ".norm.1."): value for key, value in state.items()}
    torch.save(old, path, _use_new_zipfile_serialization=False)


def test_from_hugging_faces_cache(state, served):
    repository = Path("hub/models--timm--densenet121.tv_in1k")
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    (repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    save_file(state, repository / "snapshots" / ("0" * 40) / "model.safetensors")
    assert is_pretrained()


def test_from_torchs_cache(state, served):
    save_as_torchvision_did(state, Path("torch/hub/checkpoints", FILE))
    assert is_pretrained()


def test_from_torchvisions_address_once_it_gives_a_whole_file(state, served):
    with pytest.raises(ValueError, match=r"Hugging Face .* or http.*404.*model\.weights"):
        is_pretrained()
    (served / FILE).write_text("<html>Please log in</html>")
    with pytest.raises(ValueError, match="no whole file"):
        is_pretrained()
    save_as_torchvision_did(state, served / FILE)
    assert is_pretrained()
    assert Path("torch/hub/checkpoints", FILE).exists()


def test_the_address_is_torchvisions_own():
    assert zoo._torchvision_url("densenet121").endswith(f"/{FILE}")


@pytest.mark.slow
def test_a_run_that_gets_no_answer_says_only_that(photos):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        script = (
            "import sys, leanloop; from leanloop.vision.models import fetch, zoo; "
            f"fetch.PATIENCE_SECONDS, zoo._torchvision_url = 1, lambda name: '{address}/{FILE}'; "
            "sys.exit(leanloop.main())"
        )
        hub = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": "hub"}
        words = ("train", f"data.root={photos}", "run_dir=run")
        output = python("-c", script, *words, status=2, env=os.environ | hub)
    assert output.count("no answer") == 2
    assert "model.pretrained=false" in output
    assert "stage" not in output
    assert not Path("run/report.html").exists()


def test_timms_weights_that_are_only_at_an_address(served, monkeypatch):
    timm, name = pytest.importorskip("timm"), "legacy_seresnet18"
    source = replace(timm.get_pretrained_cfg(name), hf_hub_id=None, url=zoo._torchvision_url(name))
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda name: source)
    state = timm.create_model(name).state_dict()
    state["layer0.bn1.bias"].fill_(7)
    torch.save(state, served / FILE)
    cfg = load_config("data.root=.", "model=timm", f"model.name={name}")
    assert build_model(cfg, 6).layer0.bn1.bias[0] == 7


def test_a_lack_of_memory_is_taken_neither_for_damage_nor_for_a_failed_download(
    served, monkeypatch
):
    def fail(*arguments, **options):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8")

    torch.save({}, served / FILE)
    monkeypatch.setattr(torch, "load", fail)
    with pytest.raises(MemoryError):
        is_pretrained()
    assert Path("torch/hub/checkpoints", FILE).exists()
