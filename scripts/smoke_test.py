"""Take every toggle through a few real steps: make smoke-test

Words narrow it to the runs that hold one of them: make smoke-test ARGS="storage spawn"
"""

import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

from jobs import Job, weights_digest

BASE = "model=densenet_small trainer.max_steps=24 trainer.eval_every=24 optimizer.lr=0.01 "
BASE += "model.dropout=0.05 augment.color_jitter=0.2 loader.num_workers=2 trainer.report=false"
STAGES = {"start", "index", "model", "workers", "first_batch", "forward", "backward"}
STAGES |= {"optimizer_step", "train", "validation", "checkpoint", "end"}
LEARNED = 0.5  # guessing gets 0.25

# Toggles that do not bear on each other share a run, since a run's start takes most of its time.
SAME_RESULT = [
    "data.storage=numpy loader.num_workers=16 loader.prefetch_factor=1",
    "data.storage=tensor loader.start_method=spawn",
    "data.storage=list loader.pin_memory=true memory.preallocate=empty",
    "loader.num_workers=0 loader.pin_memory=false memory.preallocate=none",
    "loader.start_method=forkserver",
    "trainer.stop_after=7",
]
OWN_RESULT = [
    "data.cache=ram model.activations=checkpoint",
    "data.cache=disk model.activations=standard trainer.report=true",
    "loader.sampling=infinite",
    "data=stream augment.color_jitter=0",
]


def check(overrides: str, run_dir: Path, reference: Path | None) -> list[str]:
    """What is wrong with this run."""
    arguments = [*BASE.split(), *overrides.split(), f"run_dir={run_dir}"]
    arguments.append(f"data.cache_dir={run_dir.parent / 'cache'}")
    job = Job("train", *arguments)
    if job.wait() == 75 and "stop_after" in overrides:
        job = Job("train", *arguments)
    if job.wait():
        return [f"exit status {job.wait()}\n{job.output}"]
    problems = []
    summary = json.loads((run_dir / "summary.json").read_text())
    if summary["val_accuracy"] < LEARNED:
        problems.append(f"it did not learn: accuracy {summary['val_accuracy']:.0%}")
    rows = (run_dir / "memory.jsonl").read_text().splitlines()
    if missing := STAGES - {json.loads(row)["stage"] for row in rows}:
        problems.append(f"no memory row for {', '.join(sorted(missing))}")
    on_cpu = summary["hardware"]["device"] == "cpu"
    if reference and on_cpu and weights_digest(run_dir) != weights_digest(reference):
        problems.append("the weights differ from the defaults'")
    return problems


def main(words: list[str]) -> int:
    toggles = [t for t in SAME_RESULT + OWN_RESULT if not words or any(w in t for w in words)]
    if not toggles:
        sys.exit(f"No toggle holds {' or '.join(words)}. They are listed in {__file__}.")
    unavailable = {"forkserver"} - set(multiprocessing.get_all_start_methods())
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        reference = Path(scratch, "0")
        for number, overrides in enumerate(["", *toggles]):
            if any(method in overrides for method in unavailable):
                print(f"Not exercised: {overrides}, which this system lacks.")
                continue
            began = time.monotonic()
            problems = check(
                overrides,
                Path(scratch, str(number)),
                reference if overrides in SAME_RESULT else None,
            )
            verdict = "FAILED: " + "; ".join(problems) if problems else "ok"
            print(
                f"{overrides or 'the defaults':70}{time.monotonic() - began:5.1f} s  {verdict}",
                flush=True,
            )
            failed += bool(problems)
            if problems and not overrides:
                return 1
        device = json.loads((reference / "summary.json").read_text())["hardware"]["device"]
    if not device.startswith("cuda"):
        print("Not exercised: pinned memory and copies to a GPU, since there is no CUDA device.")
    if device != "cpu":
        print("Not exercised: bit-identical weights, which are promised on a CPU only.")
    print(f"{failed} failed." if failed else "The smoke test passed.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
