"""Real runs that do not fit as they are."""

import re
from pathlib import Path

import oversized
import pytest
import torch
from jobs import Job
from observer import MIB, large_photos, leaking, watched
from running import Result, command, exhaustive, free_port, run_ranks, settings, train

from leanloop.data.batch import Batch
from leanloop.run.tracing import PeakOfTensors, trace
from leanloop.training.fit.remedies import EVAL_BATCH

HUGE = ["data.image_size=128", "loader.batch_size=65536", "memory.limit=1GiB"]
UNFORESEEN = "task.name=plants.NeedsMoreThanPredicted"
# Without workers, whose growth might be taken for the cause.
GREEDY = ["task.name=plants.EvaluatesGreedily", "loader.num_workers=0"]


def advice(run):
    return run.summary["message"].partition("To make room, try ")[2].split()


@pytest.mark.slow
def test_fewer_workers_are_said_once_recorded_and_change_no_weight(photos, reference):
    greedy = ["loader.num_workers=16", "loader.start_method=spawn", "memory.limit=600MiB"]
    run = train(photos, "run", *greedy, "trainer.stop_after=3", status=75)
    assert run.summary["fitted"] == ["loader.num_workers=0"]
    assert len(re.findall(r"memory.fit: loader.num_workers=0 saves [\d,]+ MiB", run.output)) == 1

    roomy = ["memory.limit=auto", "loader.start_method=fork"]
    run = command("train", "run", "resume=run", *roomy)
    assert (run.summary["fitted"], run.summary["resolved"]["loader.num_workers"]) == ([], 16)
    assert run.weights == reference.weights


def test_a_cache_that_does_not_fit_moves_to_disk(photos):
    large = [
        "data.cache=ram",
        "data.cache_dir=cache",
        "data.image_size=16",
        "augment.eval_crop=0.006",
    ]
    run = train(photos, "run", *large, "memory.limit=1GiB", "trainer.max_steps=1")
    assert run.summary["fitted"] == ["data.cache=disk"]
    assert run.output.count("Data: ") == 1
    assert [row["stage"] for row in run.rows("memory.jsonl")].count("start") == 1


@pytest.mark.slow
def test_safe_refuses_at_once_and_its_advice_is_what_all_does(photos):
    refused = train(photos, "run", *HUGE, status=3)
    assert "workers" not in [row["stage"] for row in refused.rows("memory.jsonl")]
    split = dict(word.split("=") for word in advice(refused))
    assert int(split["loader.batch_size"]) * int(split["trainer.accumulate_steps"]) == 65536

    run = train(photos, "all", *HUGE, "memory.fit=all", "trainer.max_steps=1")
    assert run.summary["fitted"] == advice(refused)
    assert f"BatchNorm now sees {split['loader.batch_size']} samples" in run.output


@pytest.mark.slow
def test_an_unforeseen_shortage_starts_over_as_if_it_had_been_asked_for(photos):
    refused = train(photos, "refused", UNFORESEEN, status=3)
    assert advice(refused) == ["loader.batch_size=4", "trainer.accumulate_steps=2"]
    advised = train(photos, "advised", UNFORESEEN, *advice(refused))
    run = train(photos, "run", UNFORESEEN, "memory.fit=all")
    assert (run.summary["fitted"], run.weights) == (advice(refused), advised.weights)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["KeepsATable", "ReadsValuesAndDecays", "ComparesAllTriples"])
def test_tracing_ones_own_code_leaves_no_mark_and_refuses_nothing(photos, task):
    words = [f"task.name=plants.{task}", "data.image_size=128", "trainer.max_steps=2"]
    untraced = train(photos, "off", *words, "memory.fit=off")
    run = train(photos, "run", *words, "memory.limit=1GiB")
    assert "cannot be predicted" not in run.output
    assert (run.summary["fitted"], run.weights) == ([], untraced.weights)


def test_attention_is_traced_as_the_real_kernel_holds_it():
    model = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    example = Batch([torch.zeros(1, 400, 32)])

    def work(model, batch, device, dtype):
        model(batch[0]).sum().backward()

    batch = [torch.zeros(4, 400, 32)]
    with PeakOfTensors() as real:
        work(model, batch, None, None)
    assert 4 * trace(work, model, example, 4, torch.float32, lambda x: x) == pytest.approx(
        real.peak, rel=0.1
    )


@pytest.mark.slow
def test_all_ranks_fit_alike(photos, monkeypatch):
    words = settings(photos, *HUGE, "memory.limit=1500MiB", "memory.fit=all", "trainer.max_steps=1")
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    group |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    ranks = []
    for rank in range(2):
        for name, value in (group | {"RANK": rank, "LOCAL_RANK": rank}).items():
            monkeypatch.setenv(name, str(value))
        ranks.append(Job("train", *words, "run_dir=run"))
    statuses = [each.wait() for each in ranks]
    run = Result(Path("run"), "".join(each.output for each in ranks))
    assert (statuses, run.summary["ranks"]) == ([0, 0], 2), run.output
    lines = re.findall(r"memory.fit: (loader.batch_size=\d+)", run.output)
    assert lines == [run.summary["fitted"][-2]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "fit"), [(0, "off"), (2, "safe"), exhaustive(3, "safe"), exhaustive(4, "off")]
)
def test_an_oversized_run_or_its_advice_finishes_under_a_watchdog(tmp_path, seed, fit):
    words, limit = oversized.oversized(seed, tmp_path)
    runs = oversized.trial(words.replace("max_steps=200", "max_steps=20"), limit, fit, tmp_path)
    assert [run.status for run in runs] == ([3, 0] if fit == "off" else [0]), runs[-1].output
    assert runs[-1].summary["peak_bytes"] == pytest.approx(runs[-1].peak, rel=0.1)


@pytest.mark.slow
def test_leaking_workers_are_replaced_and_the_weights_are_the_same(photos, tmp_path):
    def words(leak):
        return settings(photos, leaking(leak), "loader.num_workers=2", "trainer.epochs=6")

    leaky = watched("train", words(2), tmp_path / "leaky", 700)
    healthy = command("train", "healthy", *words(0))
    assert leaky.status == 0, leaky.output
    assert "workers_growth" in [finding["kind"] for finding in leaky.summary["findings"]]
    weights = (
        torch.load(each.folder / "checkpoints/last.pt")["model"] for each in (leaky, healthy)
    )
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    stopped = watched("train", [*words(2), "memory.fit=off"], tmp_path / "off", 700)
    assert (stopped.status, stopped.advice) == (3, ["loader.num_workers=1", "memory.fit=safe"])


@pytest.mark.slow
def test_large_images_that_the_sample_missed_cost_workers(tmp_path):
    root = large_photos(tmp_path / "photos", 24, 6000, "bmp")
    hidden = ["data.source=plants.open_unsampled", f"data.root={root}", "loader.batch_size=2"]
    words = settings(None, *hidden, "model.pretrained=false", "loader.num_workers=8")
    run = watched("train", [*words, "trainer.epochs=1"], tmp_path / "run", 800)
    assert run.status == 0, run.output
    assert run.summary["fitted"] in (["loader.num_workers=2"], ["loader.num_workers=1"])


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["evaluate", exhaustive("predict"), exhaustive("check")])
def test_the_other_verbs_keep_to_the_limit(reference, tmp_path, verb):
    root = large_photos(tmp_path / "photos", 48 if verb == "check" else 12, 6000, "bmp")
    for old, new in (("a", "red"), ("b", "blue")):
        (root / old).rename(root / new)
    words = [f"checkpoint={reference.folder}", f"data.root={root}", "loader.num_workers=8"]
    words += ["loader.batch_size=2"]
    run = watched(verb, words, tmp_path / "out", 700)
    assert run.status == 0, run.output
    assert "memory.fit uses" in run.output
    assert run.peak < 700 * MIB


@pytest.mark.slow
def test_when_only_evaluation_falls_short_only_its_batch_is_lowered(photos, reference, monkeypatch):
    monkeypatch.setenv("FITTING", "3")
    words = [*GREEDY, "memory.fit=all", "trainer.stop_after=6"]
    paused = train(photos, "run", *words, status=75)
    assert (paused.summary["fitted"], paused.summary["steps"]) == ([f"{EVAL_BATCH}=2"], 6)
    assert "Resuming at step 6" in paused.output
    run = command("train", "run", "resume=run", "memory.fit=safe")
    assert run.weights == reference.weights
    for name in ("val_samples", "val_accuracy", "test_samples", "test_accuracy"):
        assert run.summary[name] == reference.summary[name]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, exhaustive(2)])
def test_a_run_that_may_not_lower_that_batch_saves_and_names_it(photos, monkeypatch, ranks):
    monkeypatch.setenv("FITTING", "4")
    fit = "memory.fit=off" if ranks == 1 else "memory.fit=safe"
    words = settings(photos, *GREEDY, "trainer.max_steps=1", fit)
    stopped = run_ranks("train", *words, "run_dir=run", ranks=ranks, status=3)
    assert advice(stopped) == [f"{EVAL_BATCH}=4"]
    run = run_ranks("train", "resume=run", *advice(stopped), ranks=ranks)
    assert "Resuming at step 1" in run.output
    assert (run.summary["val_samples"], run.summary["fitted"]) == (15, [])
