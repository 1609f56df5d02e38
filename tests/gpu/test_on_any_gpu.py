"""Each of these runs on the simulated GPU, and with `make gpu-test` on a real one."""

import csv
import shutil

import numpy as np
import pytest
import torch
from running import LAMPS, STEPS, command, exhaustive, python, settings, train
from safetensors.torch import load_file

pytestmark = pytest.mark.usefixtures("any_gpu")
GPU = "trainer.device=cuda"
slow = pytest.mark.slow


def last_weights(run):
    return torch.load(run.folder / "checkpoints/last.pt", weights_only=True)["model"]


@pytest.mark.parametrize(
    "options",
    [
        "trainer.precision=auto trainer.ema=0.9 augment.mixup=0.2 optimizer.clip_norm=1",
        *(
            pytest.param(options, marks=slow)
            for options in (
                "trainer.precision=fp16 model.activations=lean optimizer=sgd optimizer.lr=0.02",
                "trainer.precision=fp16 model.activations=checkpoint optimizer.clip_norm=1 "
                "trainer.accumulate_steps=2 loader.batch_size=4 loader.balanced=true",
                "trainer.precision=auto model.activations=lean loader.num_workers=0 "
                "optimizer._target_=torch.optim.Adam schedule=plateau trainer.checkpoint_every=3",
                "model.channels_last=false data.cache=ram schedule=onecycle",
                "model._target_=own.Net model.dropout=0 data.image_size=8 trainer.precision=auto",
            )
        ),
    ],
)
@pytest.mark.slow
def test_each_option_learns_without_waiting_for_the_device(photos, options):
    run = train(photos, "run", GPU, "trainer.epochs=4", "trainer.log_every=6", *options.split())
    assert run.summary["val_accuracy"] > 0.6
    assert run.summary["resolved"]["loader.pin_memory"]
    device = run.rows("memory.jsonl")[-1]["device"]
    assert min(device[f"{name}_bytes"] for name in ("allocated", "reserved", "peak", "pinned")) > 0


@slow
@pytest.mark.parametrize("name", ["adagrad", exhaustive("rmsprop")])
def test_an_optimizer_that_cannot_be_fused_here_takes_over_from_the_cpu(photos, monkeypatch, name):
    monkeypatch.delenv("FORBID_SYNCS")  # the host has to decide whether to skip each step
    train(photos, "run", f"optimizer.name={name}", "trainer.stop_after=2", status=75)
    run = command("train", "run", "resume=run", GPU)
    saved = torch.load(run.folder / "checkpoints/last.pt", weights_only=True)["training"]
    assert run.summary["steps"] == STEPS
    assert not any(group.get("fused") for group in saved["optimizer"]["param_groups"])


@slow
def test_a_step_that_is_not_finite_is_skipped_on_the_device(photos):
    run = train(photos, "run", GPU, "task.name=plants.SeesOneNan")
    assert run.summary["skipped_steps"] == 1
    assert all(tensor.isfinite().all() for tensor in last_weights(run).values())


@slow
@pytest.mark.parametrize("precision", [exhaustive("fp32"), "fp16"])
def test_a_deterministic_run_resumes_on_the_same_bits(photos, precision):
    options = [GPU, "trainer.deterministic=true", f"trainer.precision={precision}"]
    whole = train(photos, "whole", *options)
    train(photos, "cut", *options, "trainer.stop_after=5", status=75)
    assert command("train", "cut", "resume=cut", "loader.num_workers=0").weights == whole.weights


@slow
def test_a_gpu_run_resumes_on_the_cpu(photos):
    train(photos, "run", GPU, "trainer.precision=fp16", "trainer.stop_after=5", status=75)
    on_cpu = command("train", "run", "resume=run", "trainer.device=cpu", "trainer.precision=fp32")
    assert on_cpu.summary["steps"] == STEPS


@slow
def test_another_models_recomputed_blocks_draw_the_same_dropout(photos):
    model = ["model=torchvision", "model.name=squeezenet1_1", "model.pretrained=false"]
    options = [GPU, *model, "data.image_size=32", "trainer.max_steps=2", "model.dropout=0.5"]
    options += ["optimizer=sgd", "trainer.deterministic=true"]
    standard, recomputed = (
        last_weights(train(photos, way, *options, f"model.activations={way}"))
        for way in ("standard", "checkpoint")
    )
    torch.testing.assert_close(standard, recomputed)


@slow
def test_a_frozen_body_stays_as_it_was(photos, reference):
    start = reference.folder / "checkpoints/last.pt"
    run = train(photos, "run", GPU, "model.freeze=true", f"model.weights={start}")
    before, after = last_weights(reference), last_weights(run)
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {"classifier.weight", "classifier.bias"}


@slow
def test_the_other_verbs_agree_with_the_cpu(photos, reference):
    shutil.copy(reference.folder / "checkpoints/best.pt", ".")  # evaluate would add to the run

    def outputs(device):
        common = ["checkpoint=best.pt", f"trainer.device={device}"]
        common += ["trainer.precision=fp32", "loader.num_workers=1"]
        scores = command("evaluate", device, *common).json("evaluation.json")
        out = command("predict", device, *common, f"data.root={photos}", "predict.save=embeddings")
        command("export", device, *common, "export.onnx=false")
        with (out.folder / "predictions.csv").open(newline="") as file:
            labels = [row["label"] for row in csv.DictReader(file)]
        weights = load_file(out.folder / "model.safetensors")
        return (scores["confusion"], labels), (np.load(out.folder / "embeddings.npy"), weights)

    (labels, numbers), (expected_labels, expected_numbers) = outputs("cuda"), outputs("cpu")
    assert labels == expected_labels
    torch.testing.assert_close(numbers, expected_numbers, atol=1e-2, rtol=1e-2)  # TF32 is coarse


@slow
def test_the_plan_reads_the_card(photos):
    device = command("plan", "plan", *settings(photos, GPU)).json("plan.json")["device"]
    assert device["parts"]["context"] < device["peak_bytes"] < device["limit_bytes"]
    assert device["largest_batch"]["lean"] > device["largest_batch"]["standard"] > 8


@slow
def test_a_cpu_run_leaves_the_gpu_alone(photos):
    script = f"""
import leanloop, torch
from leanloop.memory import gpu
leanloop.train(leanloop.load_config(*{settings(photos, "run_dir=run")!r}))
assert not gpu.api().is_initialized()
"""
    python("-c", script)


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        [*LAMPS["multilabel"], "task.class_weights=balanced"],
        [*LAMPS["regression"], "data.channels=1"],
        [
            "data.label_column=tags",
            "data.as_is=[joined_labels]",
            "task.class_weights=balanced",
            "task.metric=auroc",
        ],
    ],
)
def test_the_other_tasks_do_not_wait_for_the_device_either(lamps, task):
    run = train(lamps, "run", "trainer.device=cuda", "trainer.max_steps=4", *task)
    evaluation = command("evaluate", "out", "checkpoint=run", "trainer.device=cpu")
    best = evaluation.json("evaluation.json")[run.summary["metric"]]
    assert best == pytest.approx(run.summary["best_metric"], abs=0.05)
