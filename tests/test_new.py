"""`leanloop new`, and the project that it writes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import torch
import yaml
from running import ROOT, command, leanloop, put_text, python, settings, snapshot, train

import leanloop as library
from leanloop.cli import new
from leanloop.cli.project import find_project

# It adds to the model and to the step, so that a verb which ran other code would show it.
EDITS = {
    "model.py": (
        "    return model\n",
        '    model.register_buffer("marks", nn.Linear(1, 1).bias.detach().zero_())\n'
        '    print("My model")\n    return model\n',
    ),
    "loop.py": ("        run.log(lr=", "        self.model.marks += 1\n        run.log(lr="),
    "tasks.py": (
        "    return getattr(task_class",
        '    print("My labels")\n    return getattr(task_class',
    ),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder is one inside it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert library.main(["new", "work/my-project"]) == 0
    monkeypatch.chdir(tmp_path / "work/my-project/tests")
    yield tmp_path / "work/my-project"
    for name in [name for name in sys.modules if name.startswith("my_project")]:
        del sys.modules[name]


def edit(project):
    for name, (old, changed) in EDITS.items():
        file = project / "src/my_project" / name
        assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, changed))


def edited_steps(run):
    return torch.load(Path(run, "checkpoints/last.pt"))["model"]["marks"].item()


def dependencies(project):
    return tomllib.loads(Path(project, "pyproject.toml").read_text())["project"]["dependencies"]


def shell(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


# What is written


def test_the_project_is_a_small_clean_copy_of_the_recipe(project):
    assert {file.name for file in project.iterdir()} == {
        *("train.py", "configs", "src", "tests", "scripts"),
        *("pyproject.toml", "Makefile", "README.md", ".gitignore"),
    }
    copied, ours = (
        {file.name: file.read_text() for file in folder.glob("*.py")}
        for folder in (project / "src/my_project", ROOT / "src/leanloop/recipe")
    )
    assert copied == ours
    assert sum(len(file.read_text().splitlines()) for file in project.rglob("*.py")) <= 900
    assert not any(b"{{" in content for content in snapshot(project).values())
    assert dependencies(project) == [f"leanloop @ {ROOT.as_uri()}"]
    python("-m", "ruff", "check", "--no-cache", cwd=project)
    python("-m", "ruff", "format", "--check", "--no-cache", cwd=project)


def test_it_fills_an_empty_folder_without_importing_torch():
    Path("mine").mkdir()
    output = python("-X", "importtime", "-m", "leanloop", "new", "mine")
    assert "| torch\n" not in output and "| hydra\n" not in output
    assert Path("mine/src/mine/loop.py").exists()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        *((name, f"such as my-{name}") for name in ("torch", "leanloop", "json", "train", "yaml")),
        ("class", "keyword"),
        ("3d", "Start with a letter"),
        ("größe", "use a to z"),
        ("full", "not an empty folder"),
        ("full/file", "not an empty folder"),
        ("full/file/below", "cannot be written"),
    ],
)
def test_a_bad_name_is_refused_and_leaves_nothing(name, said, tmp_path, capsys):
    put_text("full/file", "Mine")
    assert library.main(["new", name]) == 2
    assert said in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "full", tmp_path / "full/file"]
    assert Path("full/file").read_text() == "Mine"


@pytest.mark.parametrize("folder", ["empty", "empty/deep/mine"])
def test_a_write_that_fails_is_undone(folder, tmp_path):
    Path("empty").mkdir()
    files = {Path("a/b"): "", Path("c"): "", Path("c/under_a_file"): ""}
    with pytest.raises(ValueError, match="cannot be written"):
        new.write_all(tmp_path / folder, files)
    assert list(tmp_path.rglob("*")) == [tmp_path / "empty"]


# The address


def git(url):
    return {"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc", "requested_revision": "x"}}


@pytest.mark.parametrize(
    ("origin", "address"),
    [
        (git("https://me:s3cret@host.invalid/a.git"), "git+https://host.invalid/a.git@abc"),
        (git("https://s3cret@host.invalid/a?key=s3cret"), "git+https://host.invalid/a@abc"),
        (git("ssh://git:s3cret@host.invalid:22/a"), "git+ssh://git@host.invalid:22/a@abc"),
        (git("file:///a") | {"subdirectory": "b"}, "git+file:///a@abc#subdirectory=b"),
        ({"url": "https://host.invalid/a.whl?by=a@b&sig=s3cret"}, "https://host.invalid/a.whl"),
        ({"url": "file:///my%20clone", "dir_info": {}}, "file:///my%20clone"),
        (None, None),
    ],
)
def test_the_address_is_the_recorded_one_without_credentials(
    origin, address, tmp_path, monkeypatch, capsys
):
    put_text("site/leanloop-1.dist-info/METADATA", "Name: leanloop\nVersion: 1\n")
    if origin:
        put_text("site/leanloop-1.dist-info/direct_url.json", json.dumps(origin))
    monkeypatch.setattr(new, "_LIBRARY", tmp_path / "site/leanloop")
    status, shown = library.main(["new", "mine"]), capsys.readouterr()
    if origin:
        assert dependencies("mine") == [f"leanloop @ {address}"]
        assert "s3cret" not in shown.out
    else:
        assert status == 2 and "--leanloop" in shown.err and not Path("mine").exists()


def test_an_address_may_be_given_but_never_a_bare_name():
    assert library.main(["new", "by-address", "--leanloop", "leanloop"]) == 2
    assert (
        library.main(["new", "by-address", "--leanloop", "git+https://me:pw@host.invalid/a@v1"])
        == 0
    )
    assert dependencies("by-address") == ["leanloop @ git+https://host.invalid/a@v1"]
    assert library.main(["new", "by-path", "--leanloop", os.path.relpath(ROOT)]) == 0
    assert dependencies("by-path") == [f"leanloop @ {ROOT.as_uri()}"]


@pytest.mark.parametrize("has_leanloop", [True, False])
def test_make_creates_an_environment_only_if_the_active_one_lacks_leanloop(project, has_leanloop):
    put_text("bin/python3", f"#!/bin/sh\nexit {int(not has_leanloop)}\n")
    Path("bin/python3").chmod(0o755)
    path = f"{Path('bin').resolve()}:{os.environ['PATH']}"
    planned = shell("make", "--dry-run", "train", cwd=project, env={"PATH": path})
    assert ("-m venv" in planned) != has_leanloop
    assert ('bin/python3" train.py' if has_leanloop else '.venv/bin/python" train.py') in planned


# Its settings


def test_its_config_repeats_the_defaults(project, tmp_path, monkeypatch):
    inside = library.load_config()
    assert inside.origin.composed.hydra.runtime.config_sources[1].path == str(project / "configs")
    monkeypatch.chdir(tmp_path)
    assert inside.as_dict() == library.load_config().as_dict()


def test_presets_and_chosen_groups_win_over_its_config(project):
    def chosen(*words):
        cfg = library.load_config(*words)
        return cfg.loader.num_workers, cfg.model.name, cfg.schedule.name

    put_text(project / "configs/config.yaml", """
        defaults: [leanloop, _self_, override model: timm]
        loader: {num_workers: 5}
        model: {name: resnet34}
        schedule: {name: linear}
    """)  # fmt: skip
    put_text(project / "configs/experiment/mine.yaml", """
        # @package _global_
        defaults: [low_memory, override /schedule: cosine]
    """)  # fmt: skip
    assert library.load_config().model.builder == "timm"
    assert chosen() == (5, "resnet34", "linear")
    assert chosen("model=densenet_small", "schedule=cosine") == (5, "densenet_small", "cosine")
    assert chosen("experiment=low_memory") == (1, "resnet34", "linear")
    assert chosen("experiment=mine") == (1, "resnet34", "cosine")
    put_text(
        project / "configs/local/default.yaml", "# @package _global_\nloader: {num_workers: 3}"
    )
    assert chosen("experiment=low_memory")[0] == 3
    assert chosen("experiment=low_memory", "loader.num_workers=4")[0] == 4


def test_a_resumed_run_keeps_its_own_values(project):
    run = shutil.copytree(ROOT / "tests/stored/v2", "run")
    before = library.load_config(f"resume={run}").as_dict()
    put_text(project / "configs/config.yaml", """
        defaults: [leanloop, _self_]
        loader: {num_workers: 5, sampling: infinite}
    """)  # fmt: skip
    assert library.load_config(f"resume={run}").as_dict() == before
    assert library.load_config(f"resume={run}", "experiment=low_memory").loader.num_workers == 1


# Whose code runs


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[project]", "is no project"),
        ("[tool.leanloop]", "names no package"),
        ("[tool.leanloop", "cannot be read"),
        ('[tool.leanloop]\nrecipe = "my_projetc"', "no package my_projetc"),
    ],
)
def test_a_broken_project_never_falls_back_on_the_built_in_recipe(project, text, said):
    put_text(project / "pyproject.toml", text)
    with pytest.raises(ValueError, match=said):
        find_project("built_in", project).recipe()


def test_a_process_refuses_a_second_project_of_the_same_name(project, tmp_path):
    assert find_project("built_in").recipe().__name__ == "my_project"
    with pytest.raises(ValueError, match="another my_project"):
        find_project("built_in", shutil.copytree(project, tmp_path / "copy")).recipe()


def test_the_jobs_of_a_command_get_its_recipe_wherever_they_start(project):
    before = dict(os.environ)
    with find_project("built_in", ROOT).passed_on():
        assert find_project("built_in").package == "built_in"
    assert os.environ == before
    assert find_project("built_in").package == "my_project"


@pytest.mark.slow
def test_the_verbs_and_the_api_run_its_code(project, photos, tmp_path, monkeypatch):
    edit(project)
    paused = train(photos, "run", "trainer.stop_after=5", status=75)
    assert f"Project: my_project, in {project}\n" in paused.output
    run = paused.folder.resolve()
    leanloop("train", f"resume={run}")
    assert edited_steps(run) == 12

    saved, data = f"checkpoint={run}", f"data.root={photos / 'test'}"
    assert "My model" in command("plan", "plan", *settings(photos)).output
    assert "My labels" in command("check", "check", data).output
    assert "My model" in command("evaluate", "evaluate", saved).output
    assert "My model" in command("predict", "predict", saved, data).output
    assert "My model" in command("export", "export", saved, "export.onnx=false").output
    command("report", run)
    assert (run / "report.html").exists()
    assert "configs may change these" in leanloop("train", "--help")
    shown = yaml.safe_load(leanloop("train", "--cfg", "job", "experiment=smoke"))
    assert shown["trainer"]["max_steps"] == 8

    assert library.load_model(run).model.marks > 0
    cfg = library.load_config(*settings(photos, "trainer.max_steps=2", "loader.num_workers=0"))
    assert edited_steps(library.train(cfg).run_dir) == 2

    monkeypatch.chdir(tmp_path)
    assert "by the project my_project" in leanloop("train", f"resume={run}", status=2)
    with pytest.raises(ValueError, match="by the project my_project"):
        library.load_model(run)


@pytest.mark.slow
def test_a_sweeps_job_and_its_spawned_worker_run_its_code_from_elsewhere(project, photos, tmp_path):
    edit(project)
    put_text(project / "src/my_project/extra.py", """
        import multiprocessing, pathlib
        class Marked:
            def __call__(self, image):
                if multiprocessing.parent_process():
                    pathlib.Path("in_a_worker").touch()
                return image
    """)  # fmt: skip
    words = settings(photos, "trainer.max_steps=2", "loader.start_method=spawn", "run_dir=sweep")
    words.append("augment.transforms=[{_target_:my_project.extra.Marked}]")
    python(project / "train.py", "--multirun", *words, cwd=tmp_path)
    assert edited_steps(tmp_path / "sweep/0") == 2
    assert (tmp_path / "in_a_worker").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_compare_runs_its_code(project, photos):
    edit(project)
    command("compare", "out", *settings(photos, "compare.steps=2", "data.storage=list,mmap"))
    assert "My model" in Path("out/trial_2.log").read_text()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_its_smoke_test_fails_on_a_step_whose_state_is_not_saved(project):
    loop, old = project / "src/my_project/loop.py", "            scaler.step(optimizer)"
    counted = (
        '            self.calls = getattr(self, "calls", 0) + 1\n'
        '            optimizer.param_groups[0]["lr"] /= self.calls\n'
    )
    loop.write_text(loop.read_text().replace(old, counted + old))
    output = python(project / "scripts/smoke_test.py", status=1)
    assert re.findall(r"^(\S+) +FAILED", output, re.MULTILINE) == ["trainer.stop_after=3"]


# From an installed leanloop

OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def install_and_write_a_project(source, clone):
    """Returns the environment in which that leanloop, and no other, is active."""
    python("-m", "pip", "install", "-q", *OFFLINE, "--target", "site", source)
    shutil.rmtree(clone)
    inherited = {k: v for k, v in os.environ.items() if k not in ("MAKEFLAGS", "ARGS", "PYTHON")}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = inherited | {"PYTHONPATH": os.path.abspath("site"), "PATH": path}
    environment["PIP_NO_INDEX"] = "1"
    where = "import leanloop.config.composing as o; print(o.CONFIG_DIR)"
    assert python("-c", where, env=environment).startswith(os.path.abspath("site"))
    python("site/bin/leanloop", "new", "my-project", env=environment)
    edit(Path("my-project"))
    return environment


@pytest.mark.slow
def test_a_project_works_from_a_wheel(fork, photos):
    python("-m", "pip", "wheel", "-q", *OFFLINE, "-w", "dist", fork)
    wheel = next(Path.cwd().glob("dist/*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        assert "leanloop/py.typed" in archive.namelist()
        about = archive.read(f"leanloop-{library.__version__}.dist-info/METADATA").decode()
    required = re.findall(r"^Requires-Dist: ([\w-]+).*extra == 'dev'", about, re.MULTILINE)
    assert {"lightning", "transformers", "timm"} <= set(required)
    assert "Requires-Dist: leanloop" not in about

    environment = install_and_write_a_project(wheel, fork)
    assert dependencies("my-project") == [f"leanloop @ {wheel.as_uri()}"]
    assert Path("my-project/.gitignore").exists()
    words = settings(photos, "data.storage=numpy", "loader.num_workers=16", "trainer.report=true")
    words += ["trainer.stop_after=5", "run_dir=run"]
    paused = python("my-project/train.py", *words, status=75, env=environment)
    shell(*shlex.split(re.search(r"\S+ my-project/train.py resume=.*", paused)[0]), env=environment)
    assert edited_steps("run") == 12 and Path("run/report.html").exists()

    made = shell("make", "smoke-test", "test", cwd="my-project", env=environment)
    assert "The smoke test passed" in made and "2 passed" in made
    assert not Path("my-project/.venv").exists()


@pytest.mark.slow
def test_a_project_works_from_a_git_url(fork, photos):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "Fork"]):
        shell("git", *words, cwd=fork)
    commit = shell("git", "rev-parse", "HEAD", cwd=fork).strip()
    environment = install_and_write_a_project(f"git+{fork.as_uri()}", fork)
    assert dependencies("my-project") == [f"leanloop @ git+{fork.as_uri()}@{commit}"]
    words = settings(photos, "trainer.max_steps=2", "loader.num_workers=0", "run_dir=../run")
    python("../site/bin/leanloop", "train", *words, cwd="my-project", env=environment)
    assert edited_steps("run") == 2
