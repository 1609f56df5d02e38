"""What a fork's own task can do."""

import own
import pytest
import torch
import toy
from running import run_ranks
from verbs import command, train

from leanloop import load_config
from leanloop.recipe.tasks import build_task

TEMPERED = [*toy.SETTINGS, "task.name=toy.Tempered"]


def temperature(folder, name="last.pt"):
    return torch.load(f"{folder}/checkpoints/{name}")["training"]["task"]["temperature"]


@pytest.mark.slow
def test_two_views_of_a_batch_stay_apart(photos):
    two_views = ["task.name=plants.TwoViews", "trainer.max_steps=3"]
    runs = [
        train(photos, way, *two_views, f"memory.preallocate={way}") for way in ("zeros", "none")
    ]
    assert runs[0].weights == runs[1].weights


def test_mixup_takes_a_model_with_more_outputs_than_classes():
    words = own.settings("+model.num_classes=5", "augment.mixup=0.4", "task.class_weights=[1,2,3]")
    assert command("train", "run", *words).summary["status"] == "finished"


def test_the_lowest_perplexity_is_the_best_for_the_checkpoint_patience_and_a_plateau():
    words = ["task.name=toy.Perplexed", "task.metric=perplexity", "trainer.patience=1"]
    run = command("train", "run", *toy.SETTINGS, *words, "schedule=plateau", "optimizer.lr=0.01")
    seen = [row["perplexity"] for row in run.rows("metrics.jsonl") if row["split"] == "val"]
    assert len(seen) == 3 and seen == sorted(seen, reverse=True)
    assert (run.summary["best_metric"], run.summary["higher_is_better"]) == (seen[-1], False)
    assert torch.load("run/checkpoints/best.pt")["step"] == 9


def test_a_task_keeps_its_own_smoothing_and_refuses_what_it_cannot_see():
    def built(*overrides):
        cfg = load_config("data.root=.", "task._target_=toy.Smoothed", *overrides)
        return build_task(cfg, ["a", "b"], None, torch.device("cpu"))

    assert built().smoothing == 0.3
    assert built("task.label_smoothing=0.2").smoothing == 0.2
    with pytest.raises(ValueError, match="class_weights has no effect"):
        built("task.class_weights=balanced")


def test_a_tasks_parameters_are_trained_saved_and_resumed():
    whole = command("train", "whole", *TEMPERED)
    command("train", "cut", *TEMPERED, "trainer.stop_after=4", status=75)
    assert temperature("cut") != temperature("whole")
    assert command("train", "cut", *TEMPERED).weights == whole.weights
    assert temperature("cut") == temperature("whole")


def test_the_test_scores_the_best_weights_with_the_task_as_it_was_then():
    summary = command("train", "run", *TEMPERED, "task.name=toy.BestAtFirst").summary
    assert temperature("run", "best.pt") != temperature("run")
    assert summary["test_loss"] == summary["val_loss"]  # the two splits hold the same points


@pytest.mark.slow
def test_ranks_share_a_tasks_parameters():
    sgd = [*TEMPERED, "optimizer.name=sgd", "loader.batch_size=4"]
    command("train", "alone", *sgd, "trainer.accumulate_steps=2")
    run_ranks("train", *sgd, "run_dir=run")
    torch.testing.assert_close(temperature("run"), temperature("alone"), atol=1e-10, rtol=0)


def test_the_other_entries_of_a_loss_are_logged_as_means_over_samples():
    halves = ["loader.batch_size=4", "trainer.accumulate_steps=2"]
    run = command("train", "run", *toy.SETTINGS, "task.name=toy.Penalised", *halves)
    rows = [row for row in run.rows("metrics.jsonl") if row["split"] == "train"]
    assert [row["label"] for row in rows] == pytest.approx([toy.LABELS.double().mean().item()] * 3)
    assert all(row["one"] == 1 and row["loss"] > 0.1 * row["penalty"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("returns", "said"), [("no loss", '"loss"'), ("a vector", "labels"), ("a taken name", "step")]
)
def test_a_loss_that_cannot_be_logged_gets_a_short_error(monkeypatch, returns, said):
    monkeypatch.setenv("RETURNS", returns)
    run = command("train", "run", *toy.SETTINGS, "task.name=toy.Returns", status=2)
    assert said in run.summary["message"]


def test_the_logged_rate_is_the_optimizers(photos):
    run = train(photos, "run", "model.freeze=true", "trainer.max_steps=4")
    groups = torch.load("run/checkpoints/last.pt")["training"]["optimizer"]["param_groups"]
    rates = [row["lr"] for row in run.rows("metrics.jsonl") if row["split"] == "train"]
    assert rates == pytest.approx([0.004, 0.001])  # only the head trains, at twice optimizer.lr
    assert rates[-1] == groups[0]["lr"]


@pytest.mark.slow
def test_a_tasks_statistics_survive_a_nan_and_a_lone_sample(monkeypatch):
    centred = [*toy.SETTINGS, "task.name=toy.Centred", "loader.batch_size=7"]
    whole = command("train", "whole", *centred)
    command("train", "cut", *centred, "trainer.stop_after=5", status=75)
    cut = command("train", "cut", *centred)
    assert (cut.weights, cut.summary["val_loss"]) == (whole.weights, whole.summary["val_loss"])
    monkeypatch.setenv("NAN_AT", "2")
    assert command("train", "nan", *centred).summary["skipped_steps"] == 1


def test_a_tasks_state_must_fit_the_checkpoint():
    late = [*toy.SETTINGS, "task.name=toy.GrowsLate"]
    command("train", "run", *late, "trainer.stop_after=4", status=75)
    assert "task does not fit" in command("train", "run", *late, status=2).output


def test_a_source_may_name_its_classes_with_numpy():
    command("train", "run", *toy.SETTINGS, "data.source=toy.open_with_numpy_names")
    assert torch.load("run/checkpoints/last.pt")["classes"] == ["a", "b", "c"]
