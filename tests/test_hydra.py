"""The habits that people bring from other Hydra applications."""

import os
import subprocess
import sys
from pathlib import Path

import own
import pytest
import yaml
from running import (
    ROOT,
    Result,
    command,
    leanloop,
    put_text,
    python,
    run_ranks,
    snapshot,
)

from leanloop import load_config
from leanloop.config.overrides import in_run_dir

pytestmark = pytest.mark.slow


def read_yaml(path):
    return yaml.safe_load(Path(path).read_text())


def test_run_dir_own_keys_and_interpolations(tmp_path):
    put_text("more/paths/team.yaml", "out: ${hydra:runtime.output_dir}/${hydra:job.name}")
    words = own.settings("task.name=own.ReadsOwnKeys", "+tags=[a,b]", "+paths=team", "-cd", "more")
    habits = ["hydra.job.chdir=true", "+hydra.job.env_set.COLOUR=red", "hydra.job.name=job"]
    calls = "+hydra.callbacks.mine._target_=own.Calls"
    output = leanloop("train", *words, *habits, calls, "hydra.run.dir=my runs/${seed}")
    run = tmp_path / "my runs/0"
    assert f"Read: ['a', 'b'] {run}/job {run} red" in output
    assert output.count("Called: run start") == output.count("Called: job end COMPLETED") == 1
    assert read_yaml(run / "config.yaml")["tags"] == ["a", "b"]
    assert load_config(f"resume={run}").paths.out == f"{run}/job"

    resumed = load_config(
        f"resume={run}", "+note=${paths.out}", "trainer.max_steps=${trainer.log_every}"
    )
    assert (resumed.note, resumed.trainer.max_steps) == (f"{run}/job", 1)
    repeat = load_config("--config-path", f"{run}/.hydra", "run_dir=again")
    assert repeat.paths.out == f"{tmp_path}/again/job"

    output = leanloop("train", *words)  # whose folder is known only once it is claimed
    (new,) = (tmp_path / "outputs").iterdir()
    assert f"{new}/train {tmp_path} None" in output


def test_an_own_group_follows_a_run_into_the_folder_that_it_claims(tmp_path):
    cfg = load_config("+paths.out=${hydra:runtime.output_dir}/x")
    assert in_run_dir(cfg, tmp_path).paths.out == f"{tmp_path}/x"


def test_a_run_records_where_it_came_from(tmp_path):
    def git(*words):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *author, *words], text=True).strip()

    put_text("notes.txt", "one")
    git("init"), git("add", "."), git("commit", "-m", "Start")
    words = [*own.settings("+tags=[x]"), "run_dir=run"]
    shown = python(ROOT / "train.py", *words, "trainer.stop_after=2", status=75)
    run = Result(tmp_path / "run", "")
    assert run.summary["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": False}
    assert run.summary["command"].endswith("'+tags=[x]' run_dir=run trainer.stop_after=2")
    header, commit, *lines = (run.folder / "train.log").read_text().splitlines()
    assert (header, commit) == (f"$ {run.summary['command']}", f"# git {git('rev-parse', 'HEAD')}")
    assert "Colours are ready" in lines
    assert lines == [line for line in shown.splitlines() if line.strip() or line in lines]
    assert "+tags=[x]" in read_yaml("run/.hydra/overrides.yaml")
    assert read_yaml("run/.hydra/hydra.yaml")["hydra"]["runtime"]["output_dir"] == str(run.folder)

    before = snapshot(run.folder)
    for change in ("seed=1", "+model.width=5", "+data.datasets.train.length=30"):
        assert "cannot resume" in leanloop("train", *words, change, status=2)
    assert snapshot(run.folder) == before

    put_text("notes.txt", "two")
    leanloop("train", "resume=run")
    assert run.summary["git"]["dirty"]
    assert (run.folder / "train.log").read_text().count("Run directory") == 2
    again = command("train", "again", "--config-path", "run/.hydra", "trainer.stop_after=null")
    assert again.weights == run.weights


def test_what_would_go_unnoticed_is_refused():
    words = own.settings("schedule=onecycle", "+tags=[a]", "logger=null", "trainer.stop_after=1")
    for typo, meant in (("+trianer.epochs=3", "trainer"), ("+lr=1", "optimizer.lr")):
        assert f"mean {meant}?" in command("train", "run", *words, typo, status=2).output
    command("train", "run", *words, "+lr=1", "data.as_is=[unread_settings]", status=75)
    assert "cannot resume" in leanloop("train", "resume=run", "schedule=cosine", status=2)


def test_the_log_has_no_bars_and_spares_the_shells_own(tmp_path):
    put_text("bars.py", """
        import own, tqdm
        def build():
            list(tqdm.tqdm(range(3), "A bar"))
            return own.Colours()
    """)  # fmt: skip
    run = command("train", "run", *own.settings(target="bars.build"))
    assert "A bar" in run.output
    assert "A bar" not in (run.folder / "train.log").read_text()

    (tmp_path / "other").mkdir()
    with open("other/train.log", "w") as file:
        words = [sys.executable, ROOT / "train.py", *own.settings(), "run_dir=other"]
        subprocess.run(words, stdout=file, check=True)
    assert Path("other/train.log").read_text().count("Run directory") == 1


def test_ranks_share_one_folder_and_one_record(tmp_path):
    words = own.settings("hydra.run.dir=runs/${now:%H-%M-%S-%f}", "logger=tensorboard")
    run_ranks("train", *words)
    (run,) = (tmp_path / "runs").iterdir()
    assert (run / "train.log").read_text().count("Run directory") == 1
    assert (run / ".hydra/config.yaml").exists()
    assert len(list((run / "tensorboard").iterdir())) == 1


def test_a_primary_config_of_ones_own():
    put_text("conf/mine.yaml", "defaults: [leanloop, _self_]\nseed: 7")
    put_text("conf/config.yaml", "defaults: [leanloop, {override optimizer: sgd}, _self_]")
    put_text("conf/bare.yaml", "seed: 7")
    assert load_config("--config-path", "conf").optimizer.name == "sgd"
    flags = ["--config-path", "conf", "--config-name", "mine"]
    run = command("train", "run", *flags, *own.settings())
    assert read_yaml(run.folder / "config.yaml")["seed"] == 7
    assert "It fits" in command("plan", "plan", *flags, *own.settings()).output
    for more in ([], ["trainer.epochs=1"]):
        assert "defaults: [lean" in leanloop("train", "-cp", "conf", "-cn", "bare", *more, status=2)
    assert "nothing" in leanloop("train", "--config-name", "nothing", status=2)


def test_the_flags_that_only_print(tmp_path):
    assert "model/timm" in leanloop("train", "model=timm", "--info", "defaults")
    assert "Config search path" in leanloop("train", "--info")
    assert "--shell-completion" in leanloop("train", "--hydra-help")
    assert "schedule: constant, cosine" in leanloop("train", "--help")
    hydra = yaml.safe_load(leanloop("train", "run_dir=x", "--cfg", "hydra", "--resolve"))
    assert hydra["hydra"]["run"]["dir"] == str(tmp_path / "x")
    assert {"hydra", "data"} <= set(yaml.safe_load(leanloop("train", "--cfg", "all")))
    sweeper = leanloop("train", "hparams_search=optuna", "--cfg", "hydra", "-p", "hydra.sweeper")
    assert "n_trials: 20" in sweeper
    chosen = leanloop(
        "train", "optimizer=sgd", "schedule=linear", "--cfg", "job", "-p", "optimizer"
    )
    assert yaml.safe_load(chosen)["name"] == "sgd"
    assert "seed: 4" in leanloop("train", "-m", "seed=4,5", "--cfg", "job")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("program", "line", "offered"),
    [
        ("python train.py", "python train.py loader.num_w", ["loader.num_workers="]),
        ("leanloop", "leanloop train optimizer=adam", ["optimizer=adam", "optimizer=adamw"]),
        ("leanloop", "leanloop ex", ["export"]),
    ],
)
def test_completion_in_a_real_shell(program, line, offered):
    script = f"""
        eval "$({program} -sc install=bash)"
        COMP_LINE='{line}' COMP_CWORD={line.count(" ")}
        hydra_bash_completion
        echo "${{COMPREPLY[@]}}"
    """
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    words = subprocess.check_output(["bash", "-c", script], cwd=ROOT, env=os.environ | path)
    assert words.decode().split() == offered


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("train hydra.sweep.dir=x", "hydra.sweep.dir has no effect in a single run"),
        ("train hydra/launcher=joblib", "hydra/launcher has no effect"),
        ("train -m hydra.run.dir=x", "hydra.run.dir has no effect in a sweep"),
        ("train hydra.runtime.cwd=x", "hydra.runtime.cwd has no effect"),
        ("train hydra.job.chdri=true", "no setting hydra.job.chdri"),
        ("train hydra.run.dir=x run_dir=y", "different folders"),
        ("train -m hydra.sweep.dir=x run_dir=y", "different folders"),
        ("train schedule=3", "Name a choice"),
        ("plan hydra.job.chdir=true", "hydra.job.chdir has no effect on plan"),
        ("plan hydra.mode=MULTIRUN", "goes with train"),
        ("train +trainer.epoch=3", "Did you mean trainer.epochs?"),
        ("train +optimizer.nesterov=true", "no setting optimizer.nesterov"),
    ],
)
def test_what_cannot_work_is_refused_by_name(words, said, tmp_path):
    output = leanloop(*words.split(), status=2)
    assert said in output and output.count("\n") == 1
    assert not list(tmp_path.iterdir())
