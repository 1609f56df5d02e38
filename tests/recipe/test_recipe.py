from itertools import chain

import pytest
import running
import torch
from running import STEPS, settings
from verbs import command, train

from leanloop import build_model, load_config
from leanloop.recipe.schedule import rate_factor

SHORT = "trainer.max_steps=4"
# The features of each group go together.
GROUPS = [
    [
        *("trainer.ema=0.9", "augment.policy=trivial augment.mixup=0.4", "schedule.name=linear"),
        "trainer.accumulate_steps=2 loader.batch_size=4 loader.sampling=infinite",
        *("optimizer.lr=auto optimizer.layer_decay=0.5", "optimizer.clip_norm=0.01"),
    ],
    ["loader.balanced=true", "optimizer.name=sgd", "trainer.precision=fp16"],
    ["trainer.precision=bf16"],
    ["model=timm model.name=test_resnet model.pretrained=false"],
]


@pytest.mark.slow
def test_each_feature_acts(photos):
    plain = train(photos, "plain", SHORT).weights
    for number, feature in enumerate(chain(*GROUPS)):
        assert train(photos, f"run{number}", SHORT, *feature.split()).weights != plain, feature


@pytest.mark.parametrize(
    "group", [GROUPS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in GROUPS[1:])]
)
def test_each_feature_resumes_exactly(photos, group):
    words = ["trainer.max_steps=8", *" ".join(group).split()]
    whole = train(photos, "whole", *words)
    train(photos, "cut", *words, "trainer.stop_after=5", status=75)
    assert command("train", "cut", "resume=cut").weights == whole.weights


@pytest.mark.slow
def test_recomputing_a_timm_model_changes_no_weight(photos):
    timm = ["model=timm", "model.name=test_resnet", "model.pretrained=false", "trainer.max_steps=2"]
    ways = ("standard", "checkpoint")
    runs = [train(photos, way, *timm, f"model.activations={way}") for way in ways]
    assert runs[1].summary["resolved"]["model.activations"] == "checkpoint"
    assert runs[0].weights == runs[1].weights


def test_a_frozen_backbone_keeps_its_weights_and_statistics(photos):
    run = train(photos, "run", "model.freeze=true", SHORT)
    before = build_model(load_config(*settings(photos)), 3).state_dict()
    after = torch.load(run.folder / "checkpoints/last.pt")["model"]
    assert {k for k in before if not torch.equal(before[k], after[k])} == {
        "classifier.weight",
        "classifier.bias",
    }


def test_early_stopping_finishes_and_stays_finished(photos):
    patient = ["trainer.epochs=50", "trainer.patience=2"]
    run = train(photos, "run", *patient)
    scores = [row["accuracy"] for row in run.rows("metrics.jsonl") if row["split"] == "val"]
    assert len(scores) == scores.index(max(scores)) + 3
    said = f"best.pt is from step {run.summary['best_step']}: val accuracy {max(scores):.4f}"
    assert (said in run.output) == (scores[-1] < max(scores))
    assert "has finished" in train(photos, "run", *patient).output


def test_tensorboard(photos):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(photos, "run", "logger=tensorboard")
    board = events.EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in board.Scalars("val/accuracy")] == [STEPS // 2, STEPS]


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["debug", "low_memory", "scratch", "trashnet"])
def test_presets_run(photos, preset):
    quick = [
        "model=densenet_small",
        "data.image_size=32",
        "trainer.max_steps=2",
        "data.on_error=skip",
    ]
    run = command(
        "train",
        "run",
        f"experiment={preset}",
        f"data.root={photos}",
        *quick,
        "trainer.report=false",
        "loader.num_workers=0",
    )
    assert run.summary["steps"] == 2


@pytest.mark.slow
def test_compile(photos):
    ends_on_one_sample = ["data.repeat_to=9", "trainer.max_steps=2"]
    run = running.train(photos, "run", "trainer.compile=true", *ends_on_one_sample)
    assert run.summary["resolved"]["model.activations"] == "standard"
    assert "features.conv0.weight" in torch.load(run.folder / "checkpoints/last.pt")["model"]


def test_the_schedule_rises_and_falls():
    cfg = load_config("schedule.warmup=0.2", "schedule.final_factor=0.1")
    assert [rate_factor(cfg, step, 10) for step in (0, 1, 2, 6, 10)] == pytest.approx(
        [0.5, 1, 1, 0.55, 0.1]
    )
