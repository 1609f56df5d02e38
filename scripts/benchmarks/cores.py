"""Whole commands that share the cores, and what sharing them costs a command that is alone."""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Options, finish, in_turn, ratio, start

RUNS = {
    "32 px": "trainer.max_steps=15",
    "224 px": "data=stream data.image_size=224 data.val_samples=16 loader.batch_size=16 "
    "trainer.max_steps=4",
}


def seconds(contender: str, overrides: str, scratch: Path) -> float:
    if contender == "spinning":
        os.environ["GOMP_SPINCOUNT"] = "300000"  # OpenMP's own default
    folder, began = Path(tempfile.mkdtemp(dir=scratch)), time.perf_counter()
    jobs = [start("train", overrides, folder / str(n)) for n in range(1 + (contender == "two"))]
    for number, status in enumerate([job.wait() for job in jobs]):
        if status:
            raise RuntimeError((folder / f"{number}.log").read_text())
    return time.perf_counter() - began


def run(options: Options) -> None:
    finish("train", "trainer.max_steps=1", options.scratch / "first")  # it generates the demo
    for name, overrides in RUNS.items():
        contenders = ["spinning", "one", "two"]
        times = in_turn(options.rounds, seconds, contenders, overrides, options.scratch)
        print(
            f"{name}: one takes {times['one'][0]:.0f} s, which is "
            f"{ratio(times['one'], times['spinning'])} its time with OpenMP's default. "
            f"Two at once take {ratio(times['two'], times['one'])} as long as one.",
            flush=True,
        )
