"""Several cards, the threads that meet them, and a card that runs behind the host."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from jobs import Job
from running import put_text, train

from leanloop import MemoryMonitor
from leanloop.data.batch import Batch
from leanloop.data.pinning import Pinner
from leanloop.memory import gpu, waits
from leanloop.run import meter
from leanloop.run.loggers import Loggers
from leanloop.run.world import World

MIB = 2**20


@pytest.fixture
def cuda(monkeypatch):
    """In this process, the simulated `torch.cuda` without its tensors. Card 1 is in use."""
    simulation = runpy.run_path(str(Path(__file__).with_name("startup") / "simulated_gpu.py"))
    cuda = simulation["Cuda"](simulation["Card"](count=2))
    for name in ("api", "_backend"):
        monkeypatch.setattr(gpu, name, lambda: cuda)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: cuda.pin(tensor))
    cuda.set_device(1)
    cuda.home, cuda.reserved = 1, MIB
    return cuda


def on_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_new_thread_starts_on_card_0(cuda):
    on_a_thread(torch.ones(1).pin_memory)
    assert cuda.contexts == {0, 1}


def test_reading_and_pinning_on_a_thread_stay_on_the_card_in_use(cuda):
    assert on_a_thread(gpu.current) == 1
    assert on_a_thread(lambda: gpu.read(1))["reserved_bytes"] == MIB  # as the monitor does
    assert len(on_a_thread(gpu.cards)) == 1  # as the probe does
    pinner = Pinner(torch.device("cuda:1"))
    on_a_thread(lambda: pinner(Batch(torch.ones(1))))
    assert pinner.works
    assert cuda.contexts == {1}


def test_a_logger_is_called_on_the_card_in_use(cuda):
    seen = []
    logger = SimpleNamespace(log_metrics=lambda *_: seen.append(cuda.current_device()))
    loggers = Loggers({"mine": lambda: logger}, {})
    loggers.send("log_metrics", {}, 1)
    loggers.close("finished")
    assert seen == [1]


@pytest.mark.slow
def test_a_run_on_the_second_card_opens_no_context_on_the_first(photos, simulate):
    simulate(count=2, contexts_file="contexts")
    run = train(photos, "run", "trainer.device=cuda:1", "trainer.max_steps=2")
    assert run.summary["resolved"]["loader.pin_memory"] and run.summary["device_peak_bytes"]
    assert Path("contexts").read_text() == "1 MainThread\n"


@pytest.mark.parametrize(("is_integrated", "room_mib"), [(False, 100), (True, 3000)])
def test_the_page_cache_is_free_to_a_card_with_unified_memory(
    cuda, monkeypatch, is_integrated, room_mib
):
    cuda.card.is_integrated, cuda.free, cuda.reserved = is_integrated, 100 * MIB, 0
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=3000 * MIB))
    assert gpu.room(1) == room_mib * MIB
    assert f"and {room_mib:,} MiB of" in gpu.holders()


@pytest.mark.parametrize(("work", "idle"), [(5, 0), (1, 3)])
def test_data_wait_is_the_time_in_which_the_card_is_idle(cuda, monkeypatch, work, idle):
    """Each batch takes the host 3 s to load and 1 s to launch, and the card `work` seconds."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    cuda.clock = clock.monotonic
    monkeypatch.setattr(waits, "monotonic", clock.monotonic)
    monkeypatch.setattr(meter, "time", clock)

    def loader():
        for _ in range(11):
            clock.now += 3
            yield

    monitor = MemoryMonitor(probe=False)
    row = meter.Meter(monitor, World())
    cuda.set_sync_debug_mode(2)
    for _ in monitor.timed(loader()):
        cuda.busy_until = max(cuda.busy_until, clock.now) + work
        clock.now += 1
    clock.now = max(clock.now, cuda.busy_until)  # as reading the loss would
    assert row.read()["data_wait"] == pytest.approx(10 * idle / clock.now)
    assert ("loader_starved" in [each["kind"] for each in monitor.findings]) == bool(idle)
    assert cuda.contexts == {1}


@pytest.mark.slow
def test_ones_own_model_is_traced_after_a_backward_on_the_device(simulate):
    simulate(autograd_thread=True)
    script = """
        import threading, torch
        from leanloop.data.batch import Batch
        from leanloop.run.tracing import activation_bytes, trace

        def work(model, batch, device, dtype):
            marks.append(device)
            model(batch[0]).sum().backward()

        def measure():
            return trace(work, model, Batch([torch.ones(1, 64)]), 1024, torch.float32, abs)

        model, marks, threads = torch.nn.Sequential(*[torch.nn.Tanh()] * 30), [], []
        model.insert(0, torch.nn.Linear(64, 64))
        weight = torch.ones(1, device="simulated", requires_grad=True)
        weight.register_hook(lambda grad: threads.append(threading.current_thread()))
        weight.sum().backward()
        assert threads != [threading.main_thread()]
        forked = activation_bytes(measure, 2**32)
        assert not marks
        assert 0.9 < forked / measure() <= 1
    """
    put_text("script.py", script)
    job = Job(script="script.py")
    assert job.wait() == 0, job.output
