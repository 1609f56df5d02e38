"""Steps whose loss or gradient is not finite."""

import pytest
import torch
from verbs import train

TEN_STEPS = ["task.name=plants.GoesNonFinite", "trainer.max_steps=10", "trainer.eval_every=100"]
TEN_STEPS += ["trainer.log_every=100", "model._target_=own.Net", "model.dropout=0"]
TEN_STEPS += ["data.image_size=8"]


@pytest.fixture
def spoiled(photos, monkeypatch):
    def run(fault, steps, *overrides, status=0):
        monkeypatch.setenv("FAULT", fault)
        monkeypatch.setenv("BAD_STEPS", " ".join(map(str, steps)))
        return train(photos, "run", *TEN_STEPS, *overrides, status=status)

    return run


@pytest.mark.parametrize(
    ("fault", "precision"),
    [
        ("loss and gradient", "fp32"),
        ("loss", "fp32"),
        ("gradient", "fp32"),
        ("loss and gradient", "fp16"),
    ],
)
def test_a_streak_between_two_log_rows_stops_the_run(spoiled, fault, precision):
    run = spoiled(fault, range(2, 9), f"trainer.precision={precision}", status=1)
    assert (run.summary["status"], run.summary["skipped_steps"]) == ("diverged", 7)
    assert "7 steps in a row" in run.output
    assert not (run.folder / "checkpoints").exists()


def test_scattered_steps_are_skipped_counted_and_said(spoiled):
    run = spoiled("gradient", [2, 3, 4, 5, 7, 8])
    row = run.rows("metrics.jsonl")[0]
    assert (row["skipped_steps"], row["non_finite_steps"]) == (6, 4)
    assert (run.summary["status"], run.summary["skipped_steps"]) == ("finished", 6)
    assert "6 of 10 steps" in run.output
    state = torch.load("run/checkpoints/last.pt")["training"]["optimizer"]["state"]
    assert {int(moments["step"]) for moments in state.values()} == {4}


@pytest.mark.slow
def test_a_streak_is_counted_across_a_pause(spoiled):
    paused = spoiled("loss", [3, 4, 5], "trainer.stop_after=5", status=75)
    assert (paused.summary["skipped_steps"], paused.summary["findings"]) == (3, [])
    assert spoiled("loss", [1, 2], status=1).summary["skipped_steps"] == 5


def test_an_fp16_run_that_never_takes_a_step_has_not_finished(spoiled):
    run = spoiled("gradient", range(99), "trainer.precision=fp16", "trainer.max_steps=4", status=1)
    assert run.summary["status"] == "diverged"


def test_a_collapsing_loss_scale_stops_the_run(spoiled):
    longer = ["trainer.precision=fp16", "trainer.max_steps=99", "trainer.log_every=8"]
    run = spoiled("gradient", range(2, 99, 2), *longer, status=1)
    assert "loss scale" in run.summary["message"]
    assert run.summary["steps"] == 24


@pytest.mark.slow
@pytest.mark.parametrize("overflows", [1, 6])
def test_sgd_survives_overflows_in_its_first_steps(spoiled, overflows):
    sgd = ["trainer.precision=fp16", "optimizer.name=sgd"]
    spoiled("gradient", range(overflows + 1), *sgd, f"trainer.stop_after={overflows}", status=75)
    # A momentum buffer made by a skipped step would hold whatever was in that memory.
    assert not torch.load("run/checkpoints/last.pt")["training"]["optimizer"]["state"]
    run = spoiled("gradient", [], *sgd)
    assert (run.summary["status"], run.summary["skipped_steps"]) == ("finished", overflows)
