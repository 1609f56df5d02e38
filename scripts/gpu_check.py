"""Test and measure leanloop on this machine's GPU: make gpu-check

It needs no network and no data. It measures the first visible card, which should be idle.
docs/gpu.md explains each figure.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jobs  # which puts this clone's src/ first
from benchmarks import device
from benchmarks.device import WAYS, Workload
from benchmarks.harness import MIB, fresh
from tabulate import tabulate

from leanloop.memory import gpu
from leanloop.memory.sizes import GIB
from leanloop.store.files import read_json, read_rows

SCRIPTS = Path(__file__).resolve().parent
SMALL = Workload("densenet_small", side=32, batch=32, timed_steps=1)


class Outcome(NamedTuple):
    passed: bool
    figures: Any
    lines: list[tuple[str, str]]  # for the table


class Checks:
    """In the order in which they run. Later ones use the peaks that `activations` measures."""

    NAMES = ("tests", "equality", "activations", "pinning", "shortage", "plan")

    def __init__(self, work: Workload, card: dict[str, Any], scratch: Path, select: str) -> None:
        self._work, self._card, self._scratch, self._select = work, card, scratch, select
        self._steps: dict[str, Any] = {}
        self._run = (
            f"data=stream model={work.model} model.pretrained=false data.image_size={work.side} "
            f"loader.batch_size={work.batch} data.val_samples={work.batch} trainer.device=cuda:0 "
            "trainer.max_steps=6 trainer.log_every=3 loader.num_workers=2 trainer.report=false"
        )

    def tests(self) -> Outcome:
        # Each test opens a context of its own, so a small card takes few at once.
        parallel = max(1, min(6, (os.cpu_count() or 1) // 2, self._card["free_bytes"] // (2 * GIB)))
        words = ["-m", "pytest", "-q", "--tb=short", f"-n={parallel}", "-m", "gpu", "tests/gpu"]
        command = [sys.executable, *words, "-k", self._select]
        done = subprocess.run(command, cwd=SCRIPTS.parent, capture_output=True, text=True)
        verdict = (done.stdout.strip() or done.stderr.strip()).splitlines()[-1]
        passed = done.returncode == 0 and "passed" in verdict
        return Outcome(passed, verdict if passed else done.stdout, [("GPU tests", verdict)])

    def equality(self) -> Outcome:
        errors = fresh(device.gradient_errors, self._work)
        exact, reduced = errors["float64"], errors["auto"]
        passed = max(exact.values()) < 1e-6 and max(reduced.values()) <= 2 * reduced["standard"]
        names = {"float64": "float64", "auto": self._card["precision"]}
        lines = [
            (f"Gradient error, {names[kind]}", ", ".join(f"{w} {each[w]:.1e}" for w in WAYS))
            for kind, each in errors.items()
        ]
        return Outcome(passed, errors, lines)

    def activations(self) -> Outcome:
        lines, passed = [], True
        for precision in dict.fromkeys((self._card["precision"], "fp32")):
            steps = self._steps[precision] = fresh(device.steps, self._work, precision)
            for way, step in steps.items():
                memory, duration = (step[key] / steps["standard"][key] for key in step)
                figures = f"{step['peak_bytes'] / MIB:,.0f} MiB, {1000 * step['seconds']:.0f} ms"
                if way != "standard":
                    figures += f" ({memory:.2f} and {duration:.2f} times standard's)"
                    passed = passed and memory < 1
                lines.append((f"A step, {precision}, {way}", figures))
        return Outcome(passed, self._steps, lines)

    def pinning(self) -> Outcome:
        before, after = (fresh(device.pinning_trap, wrong) for wrong in (True, False))
        speeds = fresh(device.copy_speeds)
        lines = [
            ("Pinning before the device is chosen", before),
            ("Pinning after it", after),
            ("Copying to it", ", ".join(f"{k} {v / GIB:.1f} GiB/s" for k, v in speeds.items())),
        ]
        return Outcome(True, {"before": before, "after": after, "bytes_per_second": speeds}, lines)

    def shortage(self) -> Outcome:
        """The limit has room for `standard`, until a planted task takes part of it."""
        standard, lean = (self._steps["fp32"][way]["peak_bytes"] for way in WAYS[:2])
        room, left = 2 * standard, (2 * standard + lean) // 3
        crowded = (
            f"{self._run} trainer.precision=fp32 model.activations=standard "
            f"memory.device_limit={room + gpu.CONTEXT} task.name=benchmarks.device.Crowded "
            f"+task.options.bytes={room - left}"
        )
        full = self._leanloop("train", f"{crowded} memory.fit=off", status=3) / "summary.json"
        message = read_json(full)["message"]
        fitted = read_json(self._leanloop("train", crowded) / "summary.json")["fitted"]
        lines = [
            ("A shortage, memory.fit=off", "exit status 3"),
            ("A shortage, memory.fit=safe", f"finished with {' '.join(fitted) or 'no change'}"),
        ]
        figures = {"message": message, "fitted": fitted}
        return Outcome(fitted == ["model.activations=lean"], figures, lines)

    def plan(self) -> Outcome:
        """The prediction leaves out cuDNN's workspaces, so it may be somewhat too low."""
        figures, lines = {}, []
        for way in WAYS[:2]:
            settings = f"{self._run} model.activations={way}"
            parts = read_json(self._leanloop("plan", settings) / "plan.json")["device"]
            log = self._leanloop("train", settings) / "memory.jsonl"
            rows = [row for row in read_rows(log) if row["stage"] == "train"]
            # The first row's peak includes cuDNN's search, which takes whatever is free.
            planned, measured = parts["peak_bytes"] - gpu.CONTEXT, rows[-1]["device"]["peak_bytes"]
            figures[way] = {"planned_bytes": planned, "measured_bytes": measured}
            sizes = f"{planned / MIB:,.0f} MiB planned, {measured / MIB:,.0f} measured"
            lines.append((f"plan, {way}", f"{sizes} ({planned / measured:.2f})"))
        ratios = [each["planned_bytes"] / each["measured_bytes"] for each in figures.values()]
        return Outcome(min(ratios) > 0.8, figures, lines)

    def _leanloop(self, verb: str, settings: str, status: int = 0) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        job = jobs.Job(verb, *settings.split(), f"run_dir={folder}")
        if job.wait() != status:
            raise RuntimeError(f"{verb} did not exit with {status}:\n{job.output}")
        return folder


def attempt(name: str, check: Callable[[], Outcome]) -> dict[str, Any]:
    """One check that fails must not cost the others' figures."""
    began = time.monotonic()
    try:
        outcome = check()
    except Exception as error:
        outcome = Outcome(False, f"{type(error).__name__}: {error}", [(name, "failed")])
    seconds = time.monotonic() - began
    verdict = "ok" if outcome.passed else f"FAILED\n{outcome.figures}"
    print(f"{name:12}{seconds:5.0f} s  {verdict}", flush=True)
    return outcome._asdict() | {"seconds": seconds}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-check.json"))
    parser.add_argument("--small", action="store_true", help="a tiny model, to try this script")
    parser.add_argument("-k", default="", help="run only the tests that match, as in pytest")
    arguments = parser.parse_args()
    if not gpu.api().is_available():
        sys.exit("torch sees no GPU here. make test-all runs the GPU code on a simulated one.")
    card = fresh(device.describe)
    batch = 64 if card["free_bytes"] > 20 * GIB else 16 if card["free_bytes"] > 5 * GIB else 8
    work = SMALL if arguments.small else Workload("densenet121", 224, batch, timed_steps=5)
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(work, card, Path(scratch), arguments.k)
        results = {name: attempt(name, getattr(checks, name)) for name in Checks.NAMES}

    lines = [line for result in results.values() for line in result.pop("lines")]
    heading = f"{work.model}, {work.side} px, batch {work.batch}"
    table = tabulate(lines, (heading, f"{card['gpu']}, torch {card['torch']}"), "github")
    passed = all(result["passed"] for result in results.values())
    record = {"passed": passed, **card, "workload": work._asdict(), "checks": results}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(record | {"table": table}, indent=2))
    print(f"\n{table}\n\nThe figures are in {arguments.out}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
