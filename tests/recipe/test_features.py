"""A frozen body's features, which are computed once."""

import shutil

import numpy as np
import pytest
import torch
import torchvision
from running import exhaustive, put_image, run_ranks, settings
from verbs import command, train

import leanloop
from leanloop.training.features import extracting
from leanloop.training.features.body import Body
from leanloop.training.features.standardising import Standardised
from leanloop.vision.images import folder

FROZEN = ("model.freeze=true", "model.dropout=0", "augment.color_jitter=0", "data.cache_dir=cache")
READABLE = 44 + 15 + 9


@pytest.fixture
def seen(monkeypatch):
    """How many images each call of the body got."""
    counts, call = [], Body.__call__
    monkeypatch.setattr(Body, "__call__", lambda b, x: counts.append(len(x)) or call(b, x))
    return counts


def test_each_image_is_seen_once_and_the_checkpoint_is_an_ordinary_one(photos, seen):
    run = train(photos, "run", *FROZEN)
    assert sum(seen) == READABLE and "no augmentation" in run.output
    assert "red/3.jpg" in (run.folder / "skipped.csv").read_text()
    scores = command("evaluate", "e", "checkpoint=run", "evaluate.split=val").json(
        "evaluation.json"
    )
    assert scores["accuracy"] == run.summary["val_accuracy"] > 0.9


@pytest.mark.parametrize("precision", ["fp32", exhaustive("bf16")])
def test_no_cache_buffer_or_stop_changes_the_weights(photos, seen, monkeypatch, precision):
    words = (*FROZEN, f"trainer.precision={precision}", "trainer.ema=0.9")
    fold = (*words, "data.folds=3", "data.fold=1")
    cold = train(photos, "cold", *fold, "data.cache_dir=other")
    train(photos, "fills", *words)
    seen.clear()
    monkeypatch.setattr(extracting, "MOST_HELD", 0)
    train(photos, "warm", *fold, "trainer.stop_after=3", "loader.num_workers=1", status=75)
    assert command("train", "warm", "resume=warm").weights == cold.weights
    assert not seen


@pytest.mark.parametrize("change", ["seed=1", "augment.eval_crop=0.5", "data.image_size=20"])
def test_other_weights_or_preprocessing_get_other_features(photos, seen, change):
    train(photos, "a", *FROZEN, "trainer.max_steps=1")
    train(photos, "b", *FROZEN, "trainer.max_steps=1", change)
    assert sum(seen) == 2 * READABLE


def test_a_changed_file_is_seen_again_and_a_damaged_cache_is_replaced(photos, seen, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    train(root, "a", *FROZEN)
    put_image(root / "train/red/0.jpg", seed=999)
    expected = train(root, "b", *FROZEN).weights
    assert sum(seen) == READABLE + 1
    next(tmp_path.glob("cache/features-*")).write_bytes(b"x" * 5000)
    assert train(root, "c", *FROZEN).weights == expected


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("model.cache_features=false", ""),
        ("augment.mixup=0.2", "since augment.mixup is set"),
        ("model=torchvision model.name=squeezenet1_1 data.image_size=32", "not just its head's"),
    ],
)
def test_the_body_runs_in_every_step_where_it_must(photos, seen, words, said):
    words = [*words.split(), "model.pretrained=false", "trainer.max_steps=1"]
    assert said in train(photos, "run", *FROZEN, *words).output and not seen


@pytest.mark.parametrize(
    ("task", "columns"),
    [("multilabel", "tags data.label_separator='|'"), ("regression", "[red,blue]")],
)
def test_every_task_learns_from_features(lamps, seen, task, columns):
    words = f"task={task} data.label_column={columns} trainer.epochs=8 optimizer.lr=0.01".split()
    assert train(lamps, "run", *FROZEN, *words).summary["best_metric"] > 0.8 and seen


@pytest.mark.slow
def test_ranks_share_the_pass(photos):
    words = settings(photos, *FROZEN, "loader.num_workers=0")
    ranks = run_ranks("train", *words, "loader.batch_size=4", "run_dir=run")
    alone = train(photos, "alone", *FROZEN)
    assert ranks.summary["val_loss"] == pytest.approx(alone.summary["val_loss"], rel=1e-2)


def test_the_head_trains_as_one_on_standardised_features_would():
    scale = torch.tensor([0.01, 1, 30])
    rows, labels = (torch.randn(64, 3) + 2) * scale, torch.randint(2, (64,))
    standard = (rows - rows.mean(0)) / rows.std(0, correction=0)
    outputs = []
    for inputs in (standard, rows):
        head = torch.nn.Linear(3, 2).apply(lambda m: [p.data.zero_() for p in m.parameters()])
        optimizer = torch.optim.AdamW(head.parameters(), 0.05)
        if inputs is rows:
            Standardised(head, extracting.Extracted(rows, np.ones(64, bool))).attach(optimizer)
        for _ in range(10):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(head(inputs), labels).backward()
            optimizer.step()
        outputs.append(head(inputs).detach())
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


def test_embeddings_need_weights_but_no_run(photos):
    reference = torchvision.models.resnet18().eval()
    torch.save(reference.state_dict(), "weights.pt")
    words = [f"data.root={photos}/test/red", "predict.save=embeddings", "data.image_size=28"]
    words += ["model=torchvision", "model.name=resnet18"]
    assert (
        "need weights"
        in command("predict", "no", *words, "model.pretrained=false", status=2).output
    )
    out = command("predict", "out", *words, "model.weights=weights.pt").folder
    assert (out / "predictions.csv").read_text().split() == ["path", "0.jpg", "1.jpg", "2.jpg"]
    prepare = torchvision.transforms._presets.ImageClassification(crop_size=28, resize_size=32)
    image = torchvision.datasets.folder.pil_loader(photos / "test/red/1.jpg")
    reference.fc = torch.nn.Identity()
    expected = reference(prepare(image)[None])[0].detach().numpy()
    np.testing.assert_allclose(np.load(out / "embeddings.npy")[1], expected, atol=0.03)


def test_the_quick_experiment_freezes_a_pretrained_body(photos):
    cfg = leanloop.load_config("experiment=quick", f"data.root={photos}")
    assert cfg.model.freeze and cfg.model.pretrained and cfg.data.shape == (224, 224)


def test_a_set_up_that_starts_again_does_not_index_again(photos, monkeypatch):
    readings, read, build = [], folder._read, leanloop.recipe.loop.build_optimizer

    def run_short_once(cfg, *parts):
        if cfg.data.storage == "list":
            raise MemoryError
        return build(cfg, *parts)

    monkeypatch.setattr(folder, "_read", lambda *given: readings.append(1) or read(*given))
    monkeypatch.setattr(leanloop.recipe.loop, "build_optimizer", run_short_once)
    run = train(photos, "run", "data.storage=list", "trainer.max_steps=1")
    assert run.summary["fitted"] == ["data.storage=mmap"] and len(readings) == 1
