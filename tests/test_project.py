"""The template as a whole: its layers, its manual, and forking it."""

import ast
import json
import os
import re
import shutil
import subprocess
import zipfile

import pytest
from running import ROOT, command, python, settings

import leanloop
from leanloop.config import settings as schema

PACKAGE = ROOT / "src" / "leanloop"
MAY_IMPORT = {
    "memory": set(),
    "data": {"memory"},
    "images": {"memory", "data"},
    "models": {"memory"},
    "run": {"memory", "data"},
    "recipe": {"memory", "data", "images", "models", "run"},
    "fit": {"memory", "data", "images", "models", "run", "recipe"},
    "tools": {"memory", "data", "images", "models", "run", "recipe", "fit"},
}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_down(layer):
    imported = {
        node.module.split(".")[1]
        for file in (PACKAGE / layer).glob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom)
        and not node.level
        and node.module.startswith("leanloop.")
    } - {layer}
    assert imported & {*MAY_IMPORT, "cli"} <= MAY_IMPORT[layer]
    assert layer != "memory" or not imported


def test_every_public_name_exists():
    assert all(callable(getattr(leanloop, name)) for name in leanloop.__all__)


def test_the_settings_page_matches_the_schema(tmp_path):
    page = (ROOT / "docs/settings.md").read_text()
    rows = re.findall(r"^\| `([\w.]+)` \| `(.*?)`.*?\| (fixed|free) \|", page, re.MULTILINE)
    expected = [
        (key, json.dumps(value).strip('"'), "fixed" if fixed else "free")
        for key, value, fixed in schema(leanloop.load_config(f"data.root={tmp_path}"))
    ]
    assert rows == [(k, "null" if k == "data.root" else v, f) for k, v, f in expected]


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.slow
def test_the_segmentation_example_learns_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    example = ["--config-dir", "examples", "experiment=segmentation", "trainer.device=cpu"]
    whole = command("train", tmp_path / "whole", *example)
    assert whole.summary["val_iou"] > 0.8
    command("train", tmp_path / "cut", *example, "trainer.stop_after=5", status=75)
    assert command("train", tmp_path / "cut", *example).weights == whole.weights
    assert "resumed at step 5" in (tmp_path / "cut/report.html").read_text()

    out, checkpoint = tmp_path / "out", f"checkpoint={whole.folder}"
    assert "for classifiers" in command("evaluate", out, checkpoint, status=2).output
    about = command("export", out, *example, checkpoint, "export.onnx=false").json("model.json")
    assert "densenet" not in str(about)
    assert "resize" not in str(about)


@pytest.mark.slow
def test_a_fork_without_its_optional_parts_trains(fork, photos):
    for folder in ("tools", "fit", "memory/leaks"):
        shutil.rmtree(fork / "src/leanloop" / folder)
        (fork / "src/leanloop" / folder / "__pycache__").mkdir(parents=True)  # as git rm leaves it
    python(fork / "train.py", *settings(photos, "trainer.report=true", "run_dir=run"))
    assert os.path.exists("run/checkpoints/best.pt")
    assert not os.path.exists("run/report.html")


@pytest.mark.slow
def test_a_renamed_fork_passes_its_smoke_test(fork):
    assert "already" in python(fork / "scripts/rename.py", "torch", status=1)
    subprocess.run(["make", "rename", "NAME=my_longer_project"], cwd=fork, check=True)
    for words in ("check --fix --select I", "format", "check"):  # as make format and make lint do
        python("-m", "ruff", *words.split(), ".", cwd=fork)
    texts = [f for f in fork.rglob("*") if f.suffix in (".py", ".md", ".toml", ".yaml", ".jinja")]
    assert not [file for file in texts if re.search(r"\bleanloop\b", file.read_text())]
    by_name = ["start_method", "stream", "report"]  # these find a module or a file by its name
    assert "The smoke test passed" in python(fork / "scripts/smoke_test.py", *by_name)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains_with_its_configs(fork, photos, tmp_path, origin):
    pip = ["-m", "pip", "-q"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if origin == "wheel":
        python(*pip, "wheel", *offline, "-w", "dist", fork)
        source = next(tmp_path.glob("dist/*.whl"))
        assert "leanloop/py.typed" in zipfile.ZipFile(source).namelist()
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init"], ["add", "."], [*author, "commit", "-m", "Fork"]):
            subprocess.run(["git", *words], cwd=fork, check=True, capture_output=True)
        source = f"git+{fork.as_uri()}"
    python(*pip, "install", *offline, "--target", "site", source)
    shutil.rmtree(fork)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = python("-c", "import leanloop.composing as o; print(o.CONFIG_DIR)", env=environment)
    assert where.startswith(str(tmp_path / "site"))
    arguments = settings(photos, "trainer.report=true", "run_dir=run")
    python("site/bin/leanloop", "train", *arguments, env=environment)
    assert (tmp_path / "run/report.html").exists()


@pytest.mark.parametrize(
    ("before", "now", "requeued"),
    [
        (None, "interrupted", True),
        (None, "finished", False),
        (None, "out_of_memory", False),
        ("interrupted", None, False),
    ],
)
def test_the_slurm_script_requeues_only_an_interrupted_run(tmp_path, before, now, requeued):
    def summary(status):
        return f"echo '{json.dumps({'status': status})}' > summary.json" if status else "true"

    for name, script in {
        "srun": f'echo "$@" > started; sleep 0.05; {summary(now)}',
        "scontrol": 'echo "$@" >> calls',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    subprocess.run(summary(before), shell=True, check=True)
    cluster = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n", "SLURM_NNODES": "1", "RUN_DIR": "."}
    cluster["SLURM_CPUS_PER_TASK"] = "12"
    environment = os.environ | cluster | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["bash", ROOT / "scripts/slurm.sh"], env=environment, check=True)
    assert ("requeue 7" in (tmp_path / "calls").read_text()) == requeued
    started = (tmp_path / "started").read_text()
    assert started.startswith("--cpus-per-task=12 torchrun ")
    assert ":20007 " in started and "--signals-to-handle" not in started
