"""The fork guide's edits, and the parts that can be copied out."""

import re
import shutil

import pytest
import torch
from PIL import Image
from running import ROOT, Result, python, settings

PACKAGE = ROOT / "src/leanloop"


def apply_the_guides_edits(fork):
    """Returns how many lines each edit touches."""
    guide = (ROOT / "docs/forking.md").read_text()
    edits = re.findall(r"`(recipe/\w+\.py)`:\n\n```diff\n(.*?)```", guide, re.DOTALL)
    for name, diff in edits:
        file = fork / "src/leanloop" / name
        for hunk in diff.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(n[1:] for n in lines if n[0] != other) for other in "+-")
            assert file.read_text().count(old) == 1, old
            file.write_text(file.read_text().replace(old, new))
    return [len(re.findall(r"^[+-]", diff, re.MULTILINE)) for _, diff in edits]


@pytest.mark.slow
def test_the_guides_edits_work_and_resume_exactly(fork, photos, tmp_path):
    sizes = apply_the_guides_edits(fork)
    assert len(sizes) == 3 and max(sizes) < 15

    def train(name, *overrides, status=0):
        arguments = settings(photos, "optimizer.clip_norm=1", *overrides, f"run_dir={name}")
        return Result(tmp_path / name, python(fork / "train.py", *arguments, status=status))

    whole = train("whole", "trainer.report=true")
    assert all(row["z_loss"] > 0 for row in whole.rows("metrics.jsonl") if row["split"] == "train")
    pictures = sorted((whole.folder / "logged_images").iterdir())
    assert [file.stem for file in pictures] == ["test_000012", "val_000006", "val_000012"]
    red, _, blue = Image.open(pictures[1]).getpixel((10, 10))
    assert blue > 2 * red  # the first class

    train("cut", "trainer.stop_after=5", status=75)
    assert torch.load("cut/checkpoints/last.pt")["training"]["head_optimizer"]["state"]
    assert train("cut").weights == whole.weights
    plan = python("-m", "leanloop", "plan", *settings(photos), cwd=fork / "src")
    assert "It fits" in plan


ALONE = {
    "data/packed.py": """
from packed import PackedList
from torch.utils.data import DataLoader
if __name__ == "__main__":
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
@pytest.mark.parametrize("part", ALONE)
def test_a_part_works_alone_in_an_empty_project(part, tmp_path):
    source = PACKAGE / part
    (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / source.name)
    (tmp_path / "leanloop.py").write_text("raise ImportError('this project has no leanloop')")
    (tmp_path / "main.py").write_text(f"{ALONE[part]}\nprint('it works')")
    assert "it works" in python("main.py")
