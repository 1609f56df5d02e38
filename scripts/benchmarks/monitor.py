"""The memory log against an outside observer, and what the sampling costs."""

import json
import time

from benchmarks.harness import MIB, Options, start, tree_held
from leanloop.store.files import read_rows

RUNS = (
    "data.image_size=128 trainer.max_steps=12 trainer.log_every=1",
    "data.storage=numpy loader.num_workers=16 trainer.max_steps=120",
)


def run(options: Options) -> None:
    for number, overrides in enumerate(RUNS):
        run_dir = options.scratch / str(number)
        job, seen = start("train", overrides, run_dir), []
        while job.poll() is None:
            seen.append((tree_held(job.pid), time.time()))
            time.sleep(0.05 if number == 0 else 1)
        summary = json.loads((run_dir / "summary.json").read_text())
        rows = list(read_rows(run_dir / "memory.jsonl"))
        row = next(row for row in rows if row["stage"] == "checkpoint")
        nearest = min(seen, key=lambda sample: abs(sample[1] - row["time"]))[0]
        peak, share = summary["peak_bytes"], summary["sampling_seconds"] / summary["seconds"]
        print(overrides)
        print(f"  peak {peak / MIB:,.0f} MiB, observer {max(seen)[0] / MIB:,.0f}")
        print(f"  held {row['held_bytes'] / MIB:,.0f} MiB, observer {nearest / MIB:,.0f}")
        print(f"  sampling took {share:.1%} of all {summary['seconds']:.0f} s")
        if later := [r for r in rows if r["stage"] == "train" and r["time"] > row["time"]]:
            spent, elapsed = (later[-1][key] - row[key] for key in ("sampling_seconds", "time"))
            print(f"  and {spent / elapsed:.1%} once every stage had had its reading", flush=True)
