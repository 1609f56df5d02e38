"""A simulated GPU that is too small, and how its memory shows in each output."""

import csv
import json
import pickle
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from running import command, exhaustive, put_text, python, settings, train

from leanloop.memory import gpu

MIB = 2**20
# On the device, a step takes about 23 MiB with standard activations, and 12 with lean ones.
LARGE = ["trainer.device=cuda", "data.image_size=64", "loader.batch_size=16", "trainer.max_steps=2"]
STANDARD, TIGHT = "model.activations=standard", 18
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "fails_in", ["cublas", *(pytest.param(way, marks=slow) for way in ("allocator", "cudnn"))]
)
def test_a_full_gpu_says_who_holds_it(photos, simulate, fails_in):
    simulate(free_mib=TIGHT, others_mib=3000, fails_in=fails_in)
    run = train(photos, "run", *LARGE, STANDARD, "memory.fit=off", status=3)
    message = run.summary["message"]
    assert run.summary["status"] == "out_of_memory"
    assert message.startswith("The GPU ran out of memory at step 0, stage forward.")
    assert 12 < float(re.search(r"This process holds ([\d.]+) MiB", message)[1]) <= TIGHT
    assert "other processes and CUDA itself hold 3,600 MiB" in message
    assert "host" not in message and "num_workers" not in message
    assert message.endswith("try model.activations=lean")


@slow
def test_a_refusal_before_the_first_step_names_the_other_processes_too(photos, simulate):
    simulate(free_mib=0.5, others_mib=7000)
    assert "CUDA itself hold 7,600 MiB" in train(photos, "run", *LARGE, status=3).output


@slow
def test_a_gpu_too_full_to_start_on_is_not_blamed_on_the_settings(photos, simulate):
    simulate(fails_in="context")
    output = train(photos, "run", *LARGE, status=3).output
    assert "CUDA cannot start" in output and "starts over" not in output


@slow
@pytest.mark.parametrize(
    ("verb", "card"),
    [
        ("evaluate", {"grabbed_mib": 4096}),
        ("predict", {"fails_in": "context"}),
        exhaustive("evaluate", {"fails_in": "context"}),
        exhaustive("predict", {"grabbed_mib": 4096}),
    ],
)
def test_the_other_verbs_exit_with_3(photos, reference, simulate, verb, card):
    simulate(**{"fails_in": "cublas"} | card)
    words = [f"checkpoint={reference.folder}", f"data.root={photos}", "trainer.device=cuda"]
    output = command(verb, "out", *words, status=3).output
    assert "The GPU ran out of memory" in output
    assert ("try loader.batch_size=16" in output) == ("grabbed_mib" in card)


@slow
@pytest.mark.parametrize(
    ("card", "way", "fit"),
    [
        ({}, "standard", "safe"),
        ({"free_mib": TIGHT}, "lean", "off"),
        ({"free_mib": 100 + TIGHT, "grabbed_mib": 100}, "lean", "off"),
        exhaustive({}, "standard", "off"),
        exhaustive({"free_mib": TIGHT}, "lean", "safe"),
        exhaustive({"free_mib": 100 + TIGHT, "grabbed_mib": 100}, "lean", "safe"),
    ],
)
def test_auto_is_lean_only_where_standard_would_not_fit(photos, simulate, card, way, fit):
    simulate(**card)
    run = train(photos, "run", *LARGE, f"memory.fit={fit}")
    assert (run.summary["resolved"]["model.activations"], run.summary["fitted"]) == (way, [])
    assert run.output.count("auto takes lean") == (way == "lean")
    assert "activations: auto" in (run.folder / "config.yaml").read_text()


@slow
def test_an_unforeseen_shortage_moves_to_each_leaner_setting_in_turn(photos, simulate):
    simulate(free_mib=110, grabbed_mib=100, fails_in="runtime")
    run = train(photos, "run", *LARGE, STANDARD, "memory.fit=all")
    assert run.output.count("so the run starts over") == 1  # and then the prediction knows better
    expected = ["model.activations=lean", "loader.batch_size=8", "trainer.accumulate_steps=2"]
    assert run.summary["fitted"] == expected


@slow
def test_device_limit_holds_a_run_to_the_size_that_was_planned_for(photos, simulate):
    simulate()
    limit = f"memory.device_limit={gpu.CONTEXT + TIGHT * MIB}"
    stopped = train(photos, "off", *LARGE, STANDARD, limit, "memory.fit=off", status=3)
    assert "memory.device_limit leaves it 18" in stopped.output
    planned = command("plan", "plan", *settings(photos, *LARGE, limit)).json("plan.json")["device"]
    run = train(photos, "run", *LARGE, limit)
    assert planned["activations"] == run.summary["resolved"]["model.activations"] == "lean"
    measured = run.summary["device_peak_bytes"]
    assert planned["peak_bytes"] - gpu.CONTEXT == pytest.approx(measured, rel=0.1)


@slow
def test_the_stage_table_and_the_report_show_the_devices_peaks(photos, simulate):
    simulate()
    run = train(photos, "run", *LARGE, "trainer.report=true")
    peaks = {row["stage"]: row["device"]["peak_bytes"] for row in run.rows("memory.jsonl")}
    assert peaks["buffers"] < peaks["validation"] < peaks["backward"] / 2
    assert peaks["train"] == run.summary["device_peak_bytes"]
    assert "device peak" in run.output
    assert re.search(rf"^backward .* {round(peaks['backward'] / MIB)}$", run.output, re.MULTILINE)
    assert "device&#39;s memory over time" in (run.folder / "report.html").read_text()


@slow
def test_compare_measures_the_device(photos, simulate):
    simulate()
    ways = ["model.activations=standard,lean", "trainer.max_steps=1"]
    result = command("compare", "out", *settings(photos, *LARGE, *ways))
    with (result.folder / "compare.csv").open(newline="") as file:
        standard, lean = (int(row["device_bytes"]) for row in csv.DictReader(file))
    assert 0 < lean < 0.7 * standard
    assert "device peak MiB" in result.output


@slow
def test_a_run_that_fell_short_in_backward_resumes_on_a_larger_card(photos, simulate):
    simulate()
    whole = train(photos, "whole", *LARGE, STANDARD)
    train(photos, "cut", *LARGE, STANDARD, "trainer.stop_after=1", status=75)
    simulate(grabbed_mib=4096, grabbed_at="convolution_backward")
    stopped = command("train", "cut", "resume=cut", "memory.fit=off", status=3)
    assert "stage backward" in stopped.output
    simulate()
    assert command("train", "cut", "resume=cut").weights == whole.weights


@slow
def test_a_leak_on_the_device_is_named(simulate):
    simulate()
    script = """if True:
        import time, torch, leanloop
        outputs = []
        with leanloop.MemoryMonitor() as monitor:
            for step in range(100):
                outputs.append(torch.ones(2**17, device=DEVICE))
                monitor.mark("train", step)
                time.sleep(0.05)
        print(*(f"{f['kind']} {f['message']}" for f in monitor.findings), sep="\\n")
    """
    said = python("-c", script.replace("DEVICE", "torch.accelerator.current_accelerator()"))
    assert re.search(r"^device_growth outputs .* Move what you keep to the CPU", said, re.M)


FILLING = """
    import contextlib, torch, leanloop
    def validate(device):
        outputs = []
        while True:
            outputs.append(torch.ones(2**18, device=device))
    with {}:
        device = torch.accelerator.current_accelerator()
        bank = torch.ones(2**21, device=device)
        validate(device)
"""


@slow
@pytest.mark.parametrize("is_watched", [False, True])
def test_a_full_gpu_names_its_variables_and_leaves_the_allocators_snapshot(simulate, is_watched):
    simulate(free_mib=40)
    context = "contextlib.nullcontext()" if is_watched else "leanloop.Run('out', report=False)"
    put_text("script.py", FILLING.format(context))
    watch = ["-m", "leanloop", "watch", "run_dir=out", "trainer.report=false", "--", sys.executable]
    said = python(*watch * is_watched, "script.py", status=1 if is_watched else 3)
    holders = json.loads(Path("out/summary.json").read_text())["device_holders"]
    found = [(each["expression"], each["bytes"] / MIB) for each in holders]
    assert found == [("outputs", 32), ("bank", 8)]
    assert "outputs (32 MiB, a list of 32 OnDevices; script.py:3)" in said
    snapshot = pickle.loads(Path("out/gpu_snapshot.pickle").read_bytes())
    assert sum(segment["total_size"] for segment in snapshot["segments"]) == 40 * MIB


def test_every_card_that_the_process_uses_is_read(monkeypatch):
    sizes = [0, 5, 7]
    backend = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 3,
        device=nullcontext,
        get_device_properties=lambda index: SimpleNamespace(total_memory=100),
        get_per_process_memory_fraction=lambda index: 1 / index,  # the idle card is not asked
        **dict.fromkeys(
            ("memory_allocated", "memory_reserved", "max_memory_allocated"), sizes.__getitem__
        ),
    )
    monkeypatch.setattr(gpu, "_backend", lambda: backend)
    assert [(card["allocated_bytes"], card["limit_bytes"]) for card in gpu.cards()] == [
        (5, 100),
        (7, 50),
    ]


@slow
def test_a_validation_too_large_for_the_card_leaves_the_training_alone(
    photos, simulate, monkeypatch
):
    simulate(free_mib=100)
    monkeypatch.setenv("FITTING", "7")
    run = train(photos, "run", *LARGE, "task.name=plants.EvaluatesGreedily")
    assert run.summary["fitted"] == ["loader.max_eval_batch_size=7"]  # half of the 15 samples
    assert run.summary["resolved"]["model.activations"] == "standard"
    assert "Resuming at step 2" in run.output
