"""A run under an observer that kills it at its limit, as a container does. And heavy data."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jobs  # noqa: F401  (puts this clone's src/ first)
import numpy as np
import psutil
from benchmarks.harness import MIB, tree_held
from PIL import Image


@dataclass
class Watched:
    folder: Path
    status: int | None  # None if the watchdog killed it
    peak: int  # as the observer saw it
    output: str

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def advice(self) -> list[str]:
        found = re.findall(r"To make room, try (.*)", self.output)
        return found[-1].split() if found else []


def watched(
    verb: str, overrides: list[str], folder: Path, limit: int | None = None, ranks: int = 0
) -> Watched:
    """`limit` is in MiB, and is passed on as memory.limit. With `ranks`, torchrun starts it."""
    folder = folder.absolute()
    words = [*overrides, f"run_dir={folder}", *([f"memory.limit={limit}MiB"] if limit else [])]
    path = os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]])
    peak, log = 0, folder.with_suffix(".log")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*launcher, f"--nproc-per-node={ranks}"] if ranks else []
    with log.open("w") as file:
        job = subprocess.Popen(
            [sys.executable, *launcher, "-m", "leanloop", verb, *words],
            stdout=file,
            stderr=file,
            # Compute threads that spin while they wait would crawl beside a busy observer.
            env=os.environ | {"PYTHONPATH": path, "OMP_WAIT_POLICY": "PASSIVE"},
            cwd=folder.parent,
            start_new_session=True,
        )
    try:
        while job.poll() is None:
            peak = max(peak, tree_held(job.pid))
            if limit and peak > limit * MIB:
                return Watched(folder, None, peak, log.read_text())
            time.sleep(0.02)
    finally:
        if job.poll() is None:
            for rank in psutil.Process(job.pid).children():  # torchrun gives each a group
                with suppress(psutil.Error):
                    rank.kill()
            os.killpg(job.pid, signal.SIGKILL)
            job.wait()
    return Watched(folder, job.returncode, peak, log.read_text())


def large_photos(root: Path, count: int, width: int, suffix: str = "png", small: int = 0) -> Path:
    """Two classes of `count` files that are `width` wide, and `small` ordinary ones, in all."""
    pixels = np.random.default_rng(0).integers(0, 256, (30, 45, 3), np.uint8)
    for kind, many, across in (("large", count, width), ("small", small, 96)):
        first = None
        for number in range(many):
            path = root / "ab"[number % 2] / f"{kind}_{number}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if first:
                path.hardlink_to(first)
            else:
                image = Image.fromarray(pixels).resize((across, across * 2 // 3))
                image.save(first := path, compress_level=1)
    return root


class Leak:
    """A transform that keeps this much for each sample, in whichever process loads it."""

    def __init__(self, mib: float) -> None:
        self._size = int(mib * MIB)
        self._kept: list[bytes] = []

    def __call__(self, image: Any) -> Any:
        self._kept.append(b"x" * self._size)
        return image


def leaking(mib: float) -> str:
    return f"augment.transforms=[{{_target_:observer.Leak,mib:{mib}}}]"
