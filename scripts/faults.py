"""Kill runs at random moments; each must resume to the unbroken run's weights: make faults"""

import argparse
import random
import signal
import sys
import tempfile
import time
from itertools import cycle, islice, product
from pathlib import Path

from jobs import Job, weights_digest

SETTINGS = "model=densenet_small model.dropout=0.1 augment.color_jitter=0.2 data.cache=disk "
SETTINGS += "data.image_size=16 trainer.max_steps=24 trainer.eval_every=10 "
SETTINGS += "trainer.checkpoint_every=4 trainer.ema=0.9 "
SETTINGS += "loader.num_workers=2 trainer.device=cpu trainer.threads=1 trainer.report=false"
MOMENTS = ("any moment", "a save", "the cache's filling")


def start(folder: Path) -> Job:
    return Job(
        "train",
        *SETTINGS.split(),
        f"run_dir={folder / 'run'}",
        f"data.cache_dir={folder / 'cache'}",
    )


def kill_and_resume(
    folder: Path, moment: str, kill: signal.Signals, delay: float
) -> tuple[bool, str]:
    """Whether the signal found the run alive, and the final weights."""
    job = start(folder)
    if moment == "the cache's filling":  # which lasts as long as the first epoch
        job.wait_for(lambda: any(folder.glob("cache/*.bin")))
        time.sleep(delay / 3)
    else:
        job.wait_for((folder / "run").exists)
        time.sleep(delay)
    if moment == "a save":
        job.wait_for(lambda: any(folder.glob("run/checkpoints/*.partial")))
    job.signal(kill, group=True)
    if (status := job.wait()) not in (0, 75, -signal.SIGKILL):
        raise RuntimeError(f"{kill.name} ended the run with status {status}:\n{job.output}")
    again = start(folder)
    if again.wait():
        raise RuntimeError(f"The run did not resume:\n{again.output}")
    return status != 0, weights_digest(folder / "run")


def count_losses(scratch: Path, kills: int, seed: int) -> int:
    rng = random.Random(seed)
    unbroken = start(scratch / "unbroken")
    unbroken.wait_for((scratch / "unbroken/run").exists)
    began = time.monotonic()
    if unbroken.wait():
        raise RuntimeError(unbroken.output)
    seconds, expected = time.monotonic() - began, weights_digest(scratch / "unbroken/run")
    losses = 0
    for kill, moment in islice(cycle(product((signal.SIGKILL, signal.SIGTERM), MOMENTS)), kills):
        hit = False
        while not hit:  # a run that ended first proves nothing
            delay = rng.uniform(0, seconds)
            hit, weights = kill_and_resume(Path(tempfile.mkdtemp(dir=scratch)), moment, kill, delay)
        print(
            f"{kill.name} during {moment}: {'same' if weights == expected else 'DIFFERENT'}",
            flush=True,
        )
        losses += weights != expected
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        losses = count_losses(Path(scratch), options.kills, options.seed)
    print(f"{options.kills - losses} of {options.kills} ended on the unbroken run's weights.")
    return int(losses > 0)


if __name__ == "__main__":
    sys.exit(main())
