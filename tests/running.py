"""Small data sets, and real runs on them."""

import json
import socket
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from jobs import Job, weights_digest
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
# What `auto` comes to depends on the machine, and so would every number that a test compares.
EXACT = ["trainer.device=cpu", "trainer.precision=fp32"]
SMALL = [
    *("model=densenet_small", "data.image_size=16", "loader.batch_size=8", "loader.num_workers=1"),
    *(*EXACT, "trainer.report=false", "trainer.epochs=2"),
    *(
        "model.dropout=0.1",
        "augment.color_jitter=0.2",
        "optimizer.lr=0.002",
        "optimizer.head_lr_factor=2",
        "trainer.log_every=2",
    ),
]
STEPS = 12  # of a run with SMALL on the photos


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    """A further case of a test, which only make test-all runs."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.exhaustive])


def put_image(path, colour=(120, 120, 120), seed=0, size=(24, 32)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).normal(colour, 20, (*size, 3)).clip(0, 255)
    Image.fromarray(pixels.astype(np.uint8)).save(path, "PNG" if path.suffix == ".png" else "JPEG")
    return path


def put_files(root, *names):
    for seed, name in enumerate(names):
        put_image(root / name, seed=seed)
    return root


def make_photos(root):
    seeds = iter(range(1000))
    for split, count in (("train", 15), ("val", 5), ("test", 3)):
        for name, colour in COLOURS.items():
            for number in range(count):
                put_image(root / split / name / f"{number}.jpg", colour, next(seeds))
    (root / "train/red/3.jpg").write_text("<html>Not found</html>")
    return root


def make_lamps(root):
    """Pictures whose red and blue each shine or not. A table has that, and how bright they are."""
    rng, lines = np.random.default_rng(0), ["file;tags;red;blue;patient"]
    for n in range(120):
        red, blue = rng.uniform(20, 90, 2) + 140 * rng.integers(0, 2, 2)
        put_image(root / f"images/{n}.png", (red, 120, blue), n)
        tags = "|".join(name for name, level in (("red", red), ("blue", blue)) if level > 125)
        amount = "" if n % 10 == 3 else f"{blue / 1000:.4f}".replace(".", ",")
        lines.append(f"{n}.png;{tags};{5000 + 10 * red:.0f};{amount};p{n // 3}")
    put_text(root / "lamps.csv", "\n".join(lines))
    return root


LAMPS = {
    "multilabel": ["task=multilabel", "data.label_column=tags", "data.label_separator=|"],
    "regression": ["task=regression", "data.label_column=[red,blue]"],
}


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass
class Result:
    folder: Path
    output: str

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    def rows(self, name):
        return read_rows(self.folder / name)

    @property
    def summary(self):
        return self.json("summary.json")

    @property
    def weights(self):
        return weights_digest(self.folder)


def leanloop(*words, status=0):
    job = Job(*words)
    assert job.wait() == status, job.output
    assert "Traceback" not in job.output or status == 1, job.output
    return job.output


def command(verb, folder, *overrides, status=0):
    words = [*EXACT, *overrides] if verb in ("evaluate", "predict") else overrides
    return Result(Path(folder), leanloop(verb, *words, f"run_dir={folder}", status=status))


def train(root, folder, *overrides, **options):
    return command("train", folder, *settings(root, *overrides), **options)


def settings(root, *overrides):
    return [*SMALL, *([f"data.root={root}"] if root else []), *overrides]


def python(*arguments, status=0, prefix=(), **options):
    """A fresh interpreter, for when memory figures or start-up matter."""
    done = subprocess.run(
        [*prefix, sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        **options,
    )
    assert status is None or done.returncode == status, done.stdout
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_ranks(*words, ranks=2, script=None):
    """With the variables that torchrun would set. They start at once, unlike those of `launch`."""
    shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    variables = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
    return [
        Job(*words, script=script, env={name: str(value) for name, value in each.items()})
        for each in variables
    ]


def finish_ranks(jobs, status=0):
    statuses, output = [job.wait() for job in jobs], "".join(job.output for job in jobs)
    assert status is None or statuses == [status] * len(jobs), output
    return Result(Path("run").absolute(), output)


def run_ranks(*words, status=0, **options):
    return finish_ranks(start_ranks(*words, **options), status)


def launch(arguments, ranks=2, options=(), port=None, log="log"):
    """train.py under torchrun."""
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        *options,
    ]
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    with open(log, "w") as output:
        return subprocess.Popen(
            [*torchrun, *address, ROOT / "train.py", *arguments], stdout=output, stderr=output
        )


def finish(job, folder="run", succeeds=True):
    try:
        status = job.wait(300)
    finally:
        job.terminate()
    assert (status == 0) == succeeds, Path("log").read_text()
    return Result(Path(folder), Path("log").read_text())


def on_small_disk(folder, size):
    """A command prefix that mounts a tmpfs of this size on `folder`, for that command alone."""
    import pytest

    script = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", script, str(folder)]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a mount namespace")
    return prefix


def put_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text).lstrip())


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
