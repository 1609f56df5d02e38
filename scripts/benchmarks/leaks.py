"""`leanloop watch`: what it names, what it costs a healthy script, and what one census takes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import MIB, Options, fresh, proc_bytes, ratio

LOOP = [sys.executable, str(Path(__file__).parents[1] / "leaky_loops.py")]


def watched(name: str, folder: Path) -> list[str]:
    return [sys.executable, "-m", "leanloop", "watch", f"run_dir={folder}", "--", *LOOP, name]


def seconds(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def one_census() -> tuple[float, int]:
    """Beside DenseNet-121 and a list of ten million tuples."""
    from contextlib import closing

    import torchvision

    from leanloop.memory.leaks import roots
    from leanloop.memory.leaks.census import Census
    from leanloop.memory.leaks.threads import paused
    from leanloop.memory.measure import reset_high_water_mark

    _model, _samples = torchvision.models.densenet121(), [(str(n), n) for n in range(10**7)]
    reset_high_water_mark(os.getpid())
    before, began = proc_bytes("self", "status", "VmHWM"), time.perf_counter()
    with paused(), closing(Census(roots.own_roots())) as census:
        census.take()
    return time.perf_counter() - began, proc_bytes("self", "status", "VmHWM") - before


def costs(options: Options) -> None:
    pause, added = fresh(one_census)
    print(f"One census: {pause:.2f} s and {added / MIB:.1f} MiB", flush=True)
    pairs = [
        (seconds(watched("busy", options.scratch / "busy")), seconds([*LOOP, "busy"]))
        for _ in range(options.rounds)
    ]
    print(f"A healthy script of {pairs[0][1]:.0f} s, watched: {ratio(*zip(*pairs, strict=True))}")


def run(options: Options) -> None:
    from leaky_loops import LOOPS

    costs(options)
    for name, (_, right) in LOOPS.items():
        seconds(watched(name, options.scratch / name))
        findings = json.loads((options.scratch / name / "summary.json").read_text())["findings"]
        print(f"{name}: expected {right!r}, found {[f['culprit'] for f in findings]}", flush=True)
