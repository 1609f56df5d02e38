"""The template as a whole: its layers, its manual and its scripts."""

import ast
import json
import os
import re
import subprocess

import pytest
from running import ROOT, command

import leanloop
from leanloop.config.schema import settings as schema

PACKAGE = ROOT / "src" / "leanloop"
# Each folder imports only from those before it.
LAYERS = [
    *("memory", "system", "store", "data", "run", "trackers", "callbacks"),
    *("config", "vision", "parts", "training", "cli", "recipe"),
]


def imports(*files):
    """Each module with a name that is taken from it, also inside a function."""
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((node.module, alias.name) for alias in node.names)


def test_the_root_holds_only_the_entry_points():
    folders = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
    assert folders <= set(LAYERS)
    assert {file.stem for file in PACKAGE.glob("*.py")} == {"__init__", "__main__", "api"}
    naming = {file.name for file in PACKAGE.rglob("*.py") if "leanloop.recipe" in file.read_text()}
    assert naming == {"__main__.py", "api.py"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    used = set(imports(*(PACKAGE / layer).rglob("*.py")))
    modules = {module for module, _ in used}
    ours = {module.split(".")[1] for module in modules if module.startswith("leanloop.")}
    assert ours <= set(LAYERS[: LAYERS.index(layer) + 1])
    if layer != "recipe":  # the root's names come from any layer
        assert {name for module, name in used if module == "leanloop"} <= {"__version__"}
    if LAYERS.index(layer) < LAYERS.index("config"):
        assert not {module.split(".")[0] for module in modules} & {"hydra", "omegaconf"}


def test_the_recipe_takes_few_names_from_the_library():
    used = {each for each in imports(*PACKAGE.glob("recipe/*.py")) if "leanloop" in each[0]}
    assert len(used) <= 30
    assert len({module for module, _ in used}) <= 6


def test_the_guide_describes_all_that_the_recipe_uses():
    guide = (ROOT / "docs/forking.md").read_text()
    reference = guide.split("\n## What the recipe uses")[1].split("\n## ")[0]
    files = list(PACKAGE.glob("recipe/*.py"))
    used = {name for each in imports(*files) if "leanloop" in each[0] for name in each}
    for file in files:
        used |= set(re.findall(r"\brun(?:\.\w+)+", file.read_text()))
    assert {"create_model", "leanloop.parts", "run.world.no_sync"} <= used
    assert used - set(re.findall(r"`(?:with )?([\w.]+)", reference)) == set()
    assert re.findall(r"^\| `(\w+)/` \|", guide, re.MULTILINE) == LAYERS[::-1]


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


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"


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
