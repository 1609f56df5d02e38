import html
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from running import ROOT, leanloop, snapshot, train
from verbs import command

from leanloop.cli.run_names import take_run_names
from leanloop.cli.sweep.ledger import Entry, Ledger
from leanloop.run import plots, report_comparison
from leanloop.run.report_runs import MOST_POINTS, read_run
from leanloop.system.errors import UserError

STORED = ROOT / "tests/stored"


def make_run(folder, score=0.5, settings=(), without=(), version="v2", **summary):
    """A stored run, as if it had finished with these settings and this score."""
    ignored = shutil.ignore_patterns("checkpoints", *without)
    run = Path(shutil.copytree(STORED / version, folder, ignore=ignored))
    if settings:
        config = yaml.safe_load((run / "config.yaml").read_text())
        for key, value in settings.items():
            section, name = key.split(".")
            config[section][name] = value
        (run / "config.yaml").write_text(yaml.safe_dump(config))
    if "summary.json" not in without:
        ended = {"status": "finished", "message": None, "metric": "accuracy"}
        ended |= {"higher_is_better": True} | summary
        stored = json.loads((run / "summary.json").read_text())
        (run / "summary.json").write_text(
            json.dumps(stored | ended | {f"val_{ended['metric']}": score})
        )
    return run


def table(folder, heading):
    section = Path(folder, "report.html").read_text().split(f"<h2>{heading}")[1].split("<h2>")[0]
    rows = re.findall("<tr>(.*?)</tr>", section)
    return [[*map(html.unescape, re.findall("<t[hd]>(.*?)</t[hd]>", row))] for row in rows]


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of the time."""
    monkeypatch.setattr(report_comparison, "overlay", lambda *_: b"")


def test_a_sweep_gets_one_page_with_the_best_run_first():
    for job, (lr, score) in enumerate({0.1: 0.6, 0.01: 0.9, 0.001: 0.7}.items()):
        make_run(f"sweep/{job}", score, {"optimizer.lr": lr})
    Ledger(Path("sweep"), "1").write(Entry("1", 3, "", [], {}, "3", exit_status=2))
    before = snapshot(Path("sweep/0"))
    output = command("report", "sweep").output
    assert "The highest val accuracy is 0.9, from 1 (optimizer.lr=0.01)." in output
    assert re.search(r"\n1 +0.01 +finished +0.9 ", output)
    assert table("sweep", "Settings") == [
        *(["run", "optimizer.lr"], ["1", "0.01"], ["2", "0.001"], ["0", "0.1"])
    ]
    assert table("sweep", "Scores")[-1][:2] == ["3", "did not start"]
    page = Path("sweep/report.html").read_text()
    assert [source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:"] * 2
    assert snapshot(Path("sweep/0")) == before


def test_folds_are_averaged_and_no_single_fold_is_the_best(undrawn):
    for lr, scores in {0.1: (0.9, 0.3), 0.2: (0.7, 0.8)}.items():
        for fold, score in enumerate(scores):
            settings = {"optimizer.lr": lr, "data.folds": 2, "data.fold": fold}
            make_run(f"sweep/{lr}_{fold}", score, settings)
    assert "mean val accuracy is 0.75, from optimizer.lr=0.2." in command("report", "sweep").output
    assert table("sweep", "Folds")[2] == [
        *("optimizer.lr=0.1", "2 of 2", "val accuracy", "0.6", "0.4243", "0.3", "0.9")
    ]
    Path("sweep/0.1_1/summary.json").unlink()
    assert "none is named the best" in command("report", "sweep").output


@pytest.mark.parametrize(
    ("other", "are_alike"),
    [("optimizer.lr=0.01", True), ("data.split_seed=1", False)],
)
def test_only_runs_with_the_same_val_samples_have_a_best(other, are_alike, photos, undrawn):
    words = ["trainer.max_steps=1", "data.val_fraction=0.3"]
    train(photos / "train", "runs/a", *words)
    train(photos / "train", "runs/b", *words, other)
    assert ("The highest val accuracy" in command("report", "runs").output) == are_alike


@pytest.mark.parametrize("other", [{"val_samples": 99}, {"fingerprints": {"val": "b"}}])
def test_either_the_count_or_the_fingerprint_tells_val_sets_apart(other, undrawn):
    make_run("runs/a", fingerprints={"val": "a"})
    make_run("runs/b", **other)
    assert "not scored on the same samples" in command("report", "runs").output


def test_scores_are_ranked_by_their_own_direction_and_never_across_metrics(undrawn):
    for name, score in {"a": 3.0, "b": 2.0}.items():
        make_run(f"runs/{name}", score, metric="mae", higher_is_better=False)
    assert "The lowest val mae is 2, from b." in command("report", "runs").output
    make_run("runs/c")
    assert "none is named the best" in command("report", "runs").output
    assert [row[0] for row in table("runs", "Scores")] == ["run", "b", "a", "c"]


def test_every_kind_of_run_has_its_row():
    shutil.copytree(STORED / "v1", "runs/old/run")
    make_run("runs/killed/run", without=["summary.json"])
    make_run("runs/own", without=["config.yaml"], command="python mine.py")
    make_run("runs/failed", None, status="failed", message="It broke.", findings=3, steps="?")
    make_run("runs/edited").joinpath("config.yaml").write_text("trainer: {tensorboard: 1}")
    watched = make_run("runs/watched", without=["config.yaml", "metrics.jsonl"])
    (watched / "summary.json").write_text('{"status": "killed", "command": "sleep 9"}')
    command("report", "runs")
    rows = {row[0]: row[1:3] for row in table("runs", "Scores")}
    assert rows[str(Path("old/run"))] == ["interrupted", "0.4375"]
    assert rows[str(Path("killed/run"))] == ["killed or running", "0.4375"]
    assert (rows["own"], rows["watched"]) == (["finished", "0.5"], ["killed", "-"])
    page = Path("runs/report.html").read_text()
    assert all(text in page for text in ("python mine.py", "sleep 9", "It broke."))


def test_a_format_1_run_is_compared_by_what_it_did(undrawn):
    for version in ("v1", "v2"):
        shutil.copytree(STORED / version, f"runs/{version}")
    command("report", "runs")
    assert ["augment.eval_draft", "true", "false"] in table("runs", "Settings")


def test_text_stays_text_and_secrets_stay_masked(monkeypatch):
    monkeypatch.setenv("PLACE", "the-variables-value")
    options = {"api_key": "hunter2hunter2", "a": "${oc.env:PLACE}", "<b>": r"$\nocommand$"}
    make_run(r"runs/_$\x$ & co", settings={"model.options": options}, metric="<i>$^$")
    make_run("runs/b", message="<script> hunter2hunter2", without=["config.yaml"])
    make_run("runs/c", without=["config.yaml"], command="run --password swordfish99")
    make_run("runs/d", settings={"model._target_": "no.such.Module"})
    output = command("report", "runs").output
    page = Path("runs/report.html").read_text()
    for text in ("hunter2", "swordfish", "the-variables-value"):
        assert text not in page + output
    assert not re.search("<script|<i>|options.<b>", page)
    assert "${oc.env:PLACE}" in page


def test_no_one_elses_page_is_replaced(undrawn):
    make_run("runs/a")
    Path("runs/report.html").write_text("mine")
    assert "did not write" in command("report", "runs", status=2).output
    assert Path("runs/report.html").read_text() == "mine"


def test_a_long_log_is_thinned_but_its_best_score_is_found():
    run = make_run("run", without=["summary.json"])
    rows = ({"step": n, "split": "val", "loss": 1 + abs(n - 1234)} for n in range(5000))
    (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    compared = read_run(run, "run")
    assert compared.score == 1
    assert compared.learning["val loss"].shape[1] <= MOST_POINTS


def test_many_lines_have_few_colours(monkeypatch):
    monkeypatch.setattr(plots, "png", lambda drawing: drawing)
    lines = [plots.Line(f"_{n}", [{"loss": ([0, 1], [1, 1 + n])}]) for n in range(200)]
    drawing = plots.overlay(lines, ["loss"], "step")
    assert len(drawing.legends[0].texts) == len(plots.PALETTE)
    assert (len(drawing.axes[0].lines), drawing.axes[0].get_yscale()) == (200, "log")


@pytest.mark.parametrize(
    ("words", "names", "overrides"),
    [
        (["run_dir=a"], [], ["run_dir=a"]),
        (["run_dir=c,d"], [], ["run_dir=c,d"]),
        (["a"], ["a"], []),
        (["a", "lr=1", "c,d", "seed=1"], ["a", "lr=1", "c,d"], ["seed=1"]),
        (["a", "b", "run_dir=out"], ["a", "b"], ["run_dir=out"]),
        (["run_dir=a,b"], ["a", "b"], []),
        (["run_dir=[a, 'c,d']"], ["a", "c,d"], []),
        (["run_dir=[a]"], ["a"], []),
        (["run_dir=a", "run_dir=b"], ["a", "b"], []),
        (["run_dir=l*"], ["lr=1"], []),
    ],
)
def test_runs_are_named_as_one_would_type_them(words, names, overrides, tmp_path):
    for name in ("a", "b", "c,d", "lr=1"):
        Path(name).mkdir()
    assert take_run_names(words) == ([str(tmp_path / name) for name in names], overrides)


def test_a_name_that_does_not_exist_is_refused():
    with pytest.raises(UserError, match="typo does not exist"):
        take_run_names([".", "typo"])


@pytest.mark.slow
def test_loose_runs_get_a_new_folder_and_keep_their_own_reports():
    one, other = make_run("a (1), ${é}/run"), make_run("b/run")
    Path("notes.txt").touch()
    leanloop("report", str(one))
    own = (one / "report.html").read_text()
    assert "<h2>Throughput" in own
    leanloop("report", str(one), str(other), "notes.txt", "b")
    (out,) = Path("outputs").iterdir()
    assert [row[0] for row in table(out, "Scores")] == ["run", str(one), str(other)]
    assert "without run_dir=" in leanloop("report", f"run_dir={one}", str(other), status=2)
    assert (one / "report.html").read_text() == own
