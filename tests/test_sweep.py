"""Sweeps, with Hydra's real launchers and sweepers."""

import csv
import json
import os
import shutil
import signal
from pathlib import Path

import own
import pytest
import torch
import yaml
from jobs import Job
from running import exhaustive, leanloop, put_image, put_text, snapshot

pytestmark = pytest.mark.slow
LAUNCHERS = {
    "basic": [],
    "joblib": ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
    "submitit": ["hydra/launcher=submitit_local"],
}


def table(folder="sweep"):
    with open(f"{folder}/sweep.csv", newline="") as file:
        return list(csv.DictReader(file))


def sweep(*overrides, status=0):
    return leanloop("train", *own.settings(), "run_dir=sweep", *overrides, status=status)


@pytest.fixture
def forked_jobs(monkeypatch, tmp_path):
    """The basic launcher's jobs are forked, which saves each of them importing torch."""
    put_text("site/sitecustomize.py", """
        import multiprocessing, sys
        from leanloop import main
        from leanloop.cli.sweep import jobs

        def train(words):
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            sys.exit(main(words))

        def run_module(module, words):
            (job := multiprocessing.get_context("fork").Process(target=train, args=[words])).start()
            job.join()
            return job.exitcode

        jobs.run_module = run_module
    """)  # fmt: skip
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def test_each_job_gets_a_fresh_process():
    words = ["+model.width=8000,4", "trainer.max_steps=1", "hydra.mode=MULTIRUN"]
    sweep(*words, "hydra.sweep.dir=sweep", "hydra.sweep.subdir=width${model.width}")
    first, last = table()
    assert int(last["peak_bytes"]) < int(first["peak_bytes"])
    assert Path("sweep/width4/.hydra/config.yaml").exists()


FAILING = "+model.activation=relu,nothing"


def check_that_one_job_failed(output):
    good, bad = table()
    summary = json.loads(Path("sweep/0/summary.json").read_text())
    assert (good["overrides"], good["status"]) == ("'+model.activation=relu", "finished")
    assert float(good["metric"]) == summary["val_accuracy"]
    assert int(good["peak_bytes"]) == summary["peak_bytes"]
    assert (bad["status"], bad["exit_status"], bad["metric"]) == ("failed", "2", "")
    assert "The best is job 0" in output


@pytest.mark.parametrize("launcher", [exhaustive("joblib"), "submitit"])
def test_a_launchers_jobs_report_back(launcher):
    check_that_one_job_failed(sweep("-m", *LAUNCHERS[launcher], FAILING, status=2))


def test_a_failed_job_fails_the_sweep_and_a_repeat_skips_the_rest(forked_jobs):
    check_that_one_job_failed(sweep("-m", FAILING, status=2))
    before = Path("sweep/0/train.log").read_text()
    sweep("-m", "+model.activation=tanh,relu")
    assert [Path(row["run_dir"]).name for row in table()] == ["0_2", "0"]
    assert Path("sweep/0/train.log").read_text() == before


@pytest.mark.parametrize("launcher", ["basic", exhaustive("joblib")])
def test_a_signal_saves_the_running_jobs_and_a_repeat_resumes_them(launcher, request):
    words = [*own.settings(), "-m", *LAUNCHERS[launcher], "seed=1,2,3", "run_dir=sweep"]
    job = Job("train", *words, "trainer.max_steps=100000", "trainer.eval_every=100000")
    assert job.wait_for(lambda: Path("sweep/0/metrics.jsonl").exists())
    assert job.wait_for(lambda: Path("sweep/0/metrics.jsonl").stat().st_size)
    job.signal(signal.SIGTERM)
    assert job.wait() == 75, job.output
    assert table()[0]["status"] == "interrupted"
    assert not Path("sweep/2/train.log").exists()
    assert Path("sweep/0/checkpoints/last.pt").exists()

    steps = json.loads(Path("sweep/0/summary.json").read_text())["steps"]
    request.getfixturevalue("forked_jobs")
    output = sweep("-m", "seed=1,1", "trainer.eval_every=100000", f"trainer.max_steps={steps + 1}")
    assert f"Resuming at step {steps:,}" in output


def test_a_job_is_known_by_what_it_learns(forked_jobs, monkeypatch):
    def folders(*overrides):
        own_keys = ["+lot=${oc.env:LOT}", "+note=${now:%f}_${hydra:job.num}"]
        sweep("-m", *own_keys, "+password=first", *overrides)
        return [Path(row["run_dir"]).name for row in table()]

    monkeypatch.setenv("LOT", "1")
    assert folders() == folders("trainer.epochs=3", "password=rotated") == ["0"]
    assert folders("trainer.epochs=3", "optimizer.lr=0.1") == ["0_2"]
    assert folders("trainer.epochs=3", "loader.num_workers=0,1") == ["0", "1"]
    monkeypatch.setenv("LOT", "2")
    assert folders("trainer.epochs=3") == ["0_3"]
    assert folders("trainer.epochs=1") == ["0_4"]


def test_jobs_that_differ_in_a_secret_each_keep_their_own_run(forked_jobs):
    def folders(values):
        sweep("-m", f"+db.password={values}", "trainer.max_steps=1")
        return [Path(row["run_dir"]).name for row in table()]

    assert folders("a,b,a") == ["0", "1", "0"]
    assert folders("b,a") == ["1", "0"]


def test_other_initial_weights_or_validations_make_another_job(forked_jobs):
    def folder(*overrides):
        sweep("-m", "model.weights=start.pt", "trainer.max_steps=1", *overrides)
        return Path(table()[0]["run_dir"]).name

    torch.save(own.Net(3).state_dict(), "start.pt")
    assert folder() == folder("trainer.log_every=5") == "0"
    torch.save(own.Net(3).state_dict(), "start.pt")
    assert folder() == "0_2"
    assert folder("trainer.eval_every=1") == "0_3"
    assert folder("trainer.patience=1") == "0_4"


def test_a_repeat_on_changed_data_trains_afresh_and_keeps_the_old_runs(forked_jobs, photos):
    root = shutil.copytree(photos, Path("photos"))
    words = [*own.QUICK, f"data.root={root}", "model._target_=own.Net", "trainer.max_steps=1"]

    def folders():
        leanloop("train", "-m", *words, "run_dir=sweep")
        return [(Path(row["run_dir"]).name, row["status"]) for row in table()]

    assert folders() == [("0", "finished")]
    before = snapshot(Path("sweep/0"))
    put_image(root / "val/red/new.jpg")
    assert folders() == folders() == [("0_2", "finished")]
    assert json.loads(Path("sweep/0_2/summary.json").read_text())["val_samples"] == 16
    assert snapshot(Path("sweep/0")) == before
    shutil.rmtree("sweep/0_2/checkpoints")
    assert folders() == [("0_3", "finished")]


def test_optuna_goes_on_after_a_failed_trial(forked_jobs):
    search = ["hydra.sweeper.n_trials=4", "+model.activation=choice(relu,nothing)"]
    sweep("hparams_search=optuna", *search, status=2)
    rows = table()
    assert len(rows) == 4 and {row["status"] for row in rows} == {"finished", "failed"}
    assert all("optimizer.lr=" in row["overrides"] for row in rows)
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert best["best_value"] == max(float(row["metric"] or 0) for row in rows)
    finished = sum(row["status"] == "finished" for row in rows)
    assert sweep("hparams_search=optuna", *search, status=2).count("has finished.") == finished


def test_optuna_without_the_preset(forked_jobs):
    words = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "hydra.sweeper.n_jobs=1"]
    words.append("optimizer.lr=interval(0.01,0.1)")
    assert "hydra.sweeper.direction=maximize" in sweep(*words, "hydra.sweeper.n_trials=3", status=2)
    assert len(table()) == 1
    assert "Traceback" not in sweep(*words, "+model.activation=nothing", status=2)


def test_the_slurm_preset_submits_and_reports(tmp_path, monkeypatch):
    """The scheduler is absent, so these two run the job on this machine."""
    put_text("bin/srun", """
        #!/bin/bash
        while [[ $1 == --* ]]; do [[ $1 == --unbuffered ]] || shift; shift; done
        exec "$@"
    """)  # fmt: skip
    put_text("bin/sbatch", """
        #!/bin/bash
        cp "$1" submitted
        SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 bash submitted > job.log 2>&1 &
        echo Submitted batch job 7
    """)  # fmt: skip
    for program in Path("bin").iterdir():
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    sweep("cluster=slurm")
    assert "--gpus-per-node=1" in Path("submitted").read_text()
    assert [row["status"] for row in table()] == ["finished"]
