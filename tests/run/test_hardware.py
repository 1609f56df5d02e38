"""Choosing the device and its settings. The hardware that is absent is mocked."""

import os
import warnings
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from running import put_text
from torch import nn

from leanloop import build_model, load_config
from leanloop.data import workers
from leanloop.memory import gpu
from leanloop.parts import devices
from leanloop.parts.hardware import set_up_hardware
from leanloop.parts.model import choose_activations
from leanloop.parts.scaler import GradScaler
from leanloop.recipe.optimizer import build_optimizer
from leanloop.run import world

TODAYS_KERNELS = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def cards(monkeypatch):
    """Gives torch.cuda cards of these capabilities."""

    def plug_in(*capabilities, kernels=TODAYS_KERNELS):
        answers = {
            "is_available": lambda: bool(capabilities),
            "device_count": lambda: len(capabilities),
            "set_device": lambda index: None,
            "get_arch_list": lambda: kernels,
            "get_device_name": lambda index: "Card",
            "get_device_capability": lambda device: capabilities[getattr(device, "index", device)],
            "get_device_properties": lambda index: SimpleNamespace(uuid=f"id{index}"),
            "is_bf16_supported": lambda including_emulation: capabilities[-1] >= (8, 0),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)

    return plug_in


@pytest.fixture
def nvidia_smi(monkeypatch, tmp_path):
    def answer(text):
        put_text(tmp_path / "nvidia-smi", f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return answer


settings = cache(load_config)


def set_up(*overrides):
    with ExitStack() as undo:
        return set_up_hardware(settings(*overrides), undo=undo)


@pytest.mark.parametrize(
    ("card", "precision"),
    [((5, 2), "fp32"), ((6, 1), "fp32"), ((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 9), "bf16")],
)
def test_auto_precision_is_what_the_card_has(cards, card, precision):
    cards(card, kernels=["compute_50"])
    assert set_up().precision == precision


@pytest.mark.parametrize("card", [(7, 0), (6, 1), (11, 0)])
def test_a_card_without_kernels_is_named(cards, card):
    cards(card)
    with pytest.raises(
        ValueError, match=f"no kernels for the Card, which is sm_{card[0]}.*install"
    ):
        set_up()


def test_auto_takes_the_emptiest_card_that_has_kernels(cards, nvidia_smi):
    cards((7, 0), (8, 9), (13, 0), (9, 0))
    nvidia_smi("GPU-id0, 900\nGPU-id1, 20\nGPU-id2, 100\nGPU-id3, 30")
    assert set_up().device == torch.device("cuda:2")


@pytest.mark.parametrize(
    ("cuda", "driver", "said"),
    [
        ("13.0", "550.54.15", "V100 (driver 550.54.15) is unused, because its driver is too old"),
        (None, "580.1", "this torch has no CUDA"),
        ("12.6", "580.1", "Check the driver"),
    ],
)
def test_an_unused_gpu_is_named(cards, nvidia_smi, monkeypatch, caplog, cuda, driver, said):
    cards()
    nvidia_smi(f"V100, {driver}")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert set_up().device.type == "cpu"
    assert said in caplog.text
    with pytest.raises(ValueError) as refusal:
        set_up("trainer.device=cuda")
    assert said in str(refusal.value)
    caplog.clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    set_up()
    assert not caplog.text


def test_torchs_own_complaint_is_enough(monkeypatch, caplog):
    complaint = "CUDA initialization: The NVIDIA driver on your system is too old (found 11040)."
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(complaint, stacklevel=1))
    set_up()
    assert "Update the driver" in caplog.text


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_kernels_are_a_setting_and_are_put_back(cards, monkeypatch, deterministic):
    def state():
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark

    cards((8, 0))
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    with ExitStack() as undo:
        set_up_hardware(load_config(f"trainer.deterministic={deterministic}"), undo=undo)
        assert state() == (deterministic, not deterministic)
    assert state() == (False, False)


def test_a_cpu_step_never_asks_a_visible_gpu(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("This opens a context.")

    monkeypatch.setattr(torch.cuda, "is_available", refuse)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", refuse)
    model, scaler = nn.Linear(2, 2), GradScaler(set_up("trainer.device=cpu"))
    optimizer = build_optimizer(load_config(), model, None)
    scaler.scale(model(torch.ones(2)).sum()).backward()
    scaler.step(optimizer)
    assert optimizer.state


@pytest.mark.parametrize(
    ("make", "overrides", "fused"),
    [
        (lambda: nn.Embedding(3, 2), [], True),
        (lambda: nn.Linear(3, 2, dtype=torch.complex64), [], False),
        (lambda: nn.Embedding(3, 2), ["+optimizer.options.foreach=true"], False),
        (lambda: nn.Embedding(3, 2, sparse=True), ["optimizer=sgd"], False),
    ],
)
def test_a_step_is_fused_only_where_torch_can(make, overrides, fused):
    cfg, model = load_config("optimizer.weight_decay=0", *overrides), make()
    optimizer, before = build_optimizer(cfg, model, None), model.weight.clone()
    scaler = GradScaler(set_up("trainer.device=cpu"))
    sample = torch.tensor([1]) if isinstance(model, nn.Embedding) else model.weight.detach()
    scaler.scale(model(sample).sum().real).backward()
    scaler.step(optimizer)
    assert bool(optimizer.defaults["fused"]) == fused
    assert not model.weight.equal(before)


@pytest.mark.parametrize("device", ["auto", "mps"])
def test_nothing_is_channels_last_on_mps(monkeypatch, device):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    cfg = load_config(f"trainer.device={device}", "model=densenet_small", "model.activations=lean")
    assert all(parameter.is_contiguous() for parameter in build_model(cfg, 2).parameters())
    assert choose_activations(cfg) == "checkpoint"


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_nccl_is_asked_for_only_where_it_exists(cards, monkeypatch, has_nccl, backend):
    calls = []
    cards((8, 0), (8, 0))
    monkeypatch.setattr(world, "keep_gloo_off_loopback", lambda meeting: None)
    for name, value in {"WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    for name, answer in {
        "is_nccl_available": lambda: has_nccl,
        "rendezvous": lambda *_, **__: iter([(torch.distributed.HashStore(), 0, 2)]),
        "init_process_group": lambda backend, **_: calls.append(backend),
        "destroy_process_group": lambda: calls.append("left"),
    }.items():
        monkeypatch.setattr(torch.distributed, name, answer)
    with pytest.raises(KeyError), world.process_group(on_gpu=True):
        raise KeyError
    assert calls == [backend] + ["left"] * (not has_nccl)


@pytest.mark.parametrize(
    ("text", "is_shortage"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("NCCL error in: ProcessGroupNCCL.cpp\nLast error:\nCuda failure 2 'out of memory'", True),
        ("FIND was unable to find an engine to execute this computation", False),
        ("MPS backend out of memory (MPS allocated: 9.02 GB)", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes", False),
        ("CUDA error: device-side assert triggered", False),
    ],
)
def test_the_ways_in_which_a_full_device_is_reported(text, is_shortage):
    assert gpu.is_shortage(RuntimeError(text)) == is_shortage


def test_runs_that_start_together_spread_over_the_cards(cards, nvidia_smi, monkeypatch, tmp_path):
    cards((8, 0), (8, 0), (8, 0))
    nvidia_smi("GPU-id0, 900\nGPU-id1, 1000\nGPU-id2, 20")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def start():
        monkeypatch.setattr(devices, "_claim", claim := ExitStack())  # as in another process
        return claim, set_up().device.index

    claims, chosen = zip(*(start() for _ in range(4)), strict=True)
    assert chosen == (1, 0, 1, 0)  # a card that someone else has filled is no better for being idle
    claims[1].close()
    assert start()[1] == 0
    assert set_up().device.index == 0  # a process does not count its own earlier run


@pytest.mark.parametrize(
    ("backend", "free_mib", "count"),
    [("gloo", 64, 2), ("cpu:gloo,cuda:nccl", 64, 0), ("nccl", 90, 2)],
)
def test_nccls_share_of_shared_memory_is_left_free(monkeypatch, caplog, backend, free_mib, count):
    monkeypatch.setattr(workers, "free_shared_memory", lambda: free_mib * 2**20)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: backend)
    wanted = workers.WorkerSettings(2, 2, "spawn")
    chosen = workers.choose_workers(wanted, 2**20, ranks=2)
    assert (chosen.count, chosen == wanted) == (count, backend == "gloo")
    assert ("--shm-size=111m" in caplog.text) == (backend != "gloo")
