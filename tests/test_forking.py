"""The guide's edits, in a new project, and the parts that can be copied out."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from running import ROOT, free_port, python, settings, train

import leanloop

PACKAGE = ROOT / "src/leanloop"


@pytest.fixture
def recipe(monkeypatch):
    """The package of a new project, which is the working folder."""
    assert leanloop.main(["new", "mine"]) == 0
    monkeypatch.chdir("mine")
    return Path("src/mine")


def replace(file, old, new):
    assert file.read_text().count(old) == 1, old
    file.write_text(file.read_text().replace(old, new))


def apply_the_guides_edits(recipe):
    """Returns how many lines each edit touches."""
    guide = (ROOT / "docs/forking.md").read_text()
    edits = re.findall(r"`(\w+\.py)`:\n\n```diff\n(.*?)```", guide, re.DOTALL)
    for name, diff in edits:
        for hunk in diff.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(n[1:] for n in lines if n[0] != other) for other in "+-")
            replace(recipe / name, old, new)
    return [len(re.findall(r"^[+-]", diff, re.MULTILINE)) for _, diff in edits]


@pytest.mark.slow
def test_the_guides_edits_work_and_resume_exactly(recipe, photos):
    sizes = apply_the_guides_edits(recipe)
    assert len(sizes) == 3 and max(sizes) < 15

    clipped = "optimizer.clip_norm=1"
    whole = train(photos, "whole", clipped, "trainer.report=true")
    assert all(row["z_loss"] > 0 for row in whole.rows("metrics.jsonl") if row["split"] == "train")
    pictures = sorted((whole.folder / "logged_images").iterdir())
    assert [file.stem for file in pictures] == ["test_000012", "val_000006", "val_000012"]
    red, _, blue = Image.open(pictures[1]).getpixel((10, 10))
    assert blue > 2 * red  # the first class

    train(photos, "cut", clipped, "trainer.stop_after=5", status=75)
    assert torch.load("cut/checkpoints/last.pt")["training"]["head_optimizer"]["state"]
    assert train(photos, "cut", clipped).weights == whole.weights


@pytest.mark.slow
@pytest.mark.parametrize("is_found", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_two_ranks_train_a_model_with_an_unused_parameter(recipe, photos, is_found):
    spare = "    model.spare = nn.Parameter(nn.Linear(1, 1).bias.detach().zero_())\n"
    replace(recipe / "model.py", "    return model\n", f"{spare}    return model\n")
    replace(recipe / "loop.py", "unused_parameters=False", f"unused_parameters={is_found}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    words = settings(photos, "loader.num_workers=0", "trainer.epochs=1", "run_dir=run")
    done = subprocess.run(
        [*torchrun, "train.py", *words], capture_output=True, text=True, timeout=600
    )
    assert done.stdout.count("Project: mine") == 1
    if is_found:
        assert done.returncode == 0, done.stderr
        saved = torch.load("run/checkpoints/last.pt")
        assert saved["step"] == 3 and saved["model"]["spare"] == 0
    else:
        assert done.returncode and "find_unused_parameters=True" in done.stderr


ALONE = {
    "data/packed.py": """
from packed import PackedList
from torch.utils.data import DataLoader
items = PackedList("abc")
assert list(DataLoader(items, None, num_workers=1, multiprocessing_context="spawn")) == [*"abc"]
""",
    "data/sampler.py": """
from itertools import islice
from sampler import InfiniteSampler
assert sorted(islice(InfiniteSampler(50, seed=3), 50)) == list(range(50))
""",
    "vision/models/lean.py": """
import torch, torchvision
from lean import lean_block
features = torchvision.models.DenseNet(4, (3,), 8).double().features
x = torch.randn(2, 8, 5, 5, dtype=torch.float64, requires_grad=True)
ours = lean_block(x, features.denseblock1, features.norm5, pool=False)
theirs = features.norm5(features.denseblock1(x))
torch.testing.assert_close(*(torch.autograd.grad(y.pow(3).sum(), x) for y in (ours, theirs)))
""",
    "memory": """
from memory.buffers import allocate
from memory.monitor import MemoryMonitor
with MemoryMonitor("memory.jsonl") as monitor:
    before = monitor.mark("start")["held_bytes"]
    kept = allocate(2**24)
    assert monitor.mark("allocated")["held_bytes"] - before > 60 * 2**20
assert "allocated" in monitor.table()
""",
}


@pytest.mark.slow
def test_the_parts_work_in_a_project_without_leanloop(tmp_path):
    for source in (PACKAGE / part for part in ALONE):
        (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / source.name)
    (tmp_path / "leanloop.py").write_text("raise ImportError('this project has no leanloop')")
    assert "they work" in python("-c", "".join(ALONE.values()) + "print('they work')")
