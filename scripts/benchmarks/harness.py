"""Fresh processes, paired ratios, and a measure of memory that does not use leanloop's own."""

import json
import multiprocessing
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
MIB = 2**20


@dataclass
class Options:
    data: Path | None
    rounds: int
    scratch: Path


def fresh(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def in_turn(
    rounds: int, function: Callable[..., T], names: Sequence[str], *arguments: Any
) -> dict[str, list[T]]:
    """Machines drift, so the contenders take turns and only figures of one round are compared."""
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[:: -1 if number % 2 else 1]:
            results[name].append(fresh(function, name, *arguments))
    return results


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def proc_bytes(pid: int | str, file: str, *fields: str) -> int:
    with suppress(OSError):
        lines = (line.split() for line in Path(f"/proc/{pid}/{file}").read_text().splitlines())
        return sum(int(words[1]) * 1024 for words in lines if words[0][:-1] in fields)
    return 0


def tree_held(pid: int | None = None) -> int:
    """0 if a process has ended meanwhile, since the later ones would count its pages again."""
    with suppress(psutil.Error):
        tree = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        alive = [each.pid for each in tree if proc_bytes(each.pid, "status", "VmRSS")]
        held = sum(proc_bytes(each, "smaps_rollup", "Pss_Anon", "Pss_Shmem") for each in alive)
        return held if all(proc_bytes(each, "status", "VmRSS") for each in alive) else 0
    return 0


def private_anonymous(pid: int) -> int:
    """Written pages of private mappings that no other process shares."""
    total, is_private = 0, False
    for words in map(str.split, Path(f"/proc/{pid}/smaps").read_text().splitlines()):
        if not words[0].endswith(":"):
            is_private = words[1].endswith("p")
        elif words[0] == "Private_Dirty:" and is_private:
            total += int(words[1]) * 1024
    return total


def start(verb: str, overrides: str, run_dir: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "leanloop", verb, *overrides.split(), f"run_dir={run_dir}"]
    with run_dir.with_suffix(".log").open("a") as log:
        return subprocess.Popen([*command, "trainer.report=false"], stdout=log, stderr=log)


def finish(verb: str, overrides: str, run_dir: Path, file: str = "summary.json") -> Any:
    if start(verb, overrides, run_dir).wait():
        raise RuntimeError(run_dir.with_suffix(".log").read_text())
    return json.loads((run_dir / file).read_text())


def describe_hardware() -> str:
    import torch

    from leanloop import load_config
    from leanloop.parts.hardware import set_up_hardware

    hardware = set_up_hardware(load_config())
    about = hardware.describe()
    return (
        f"{about['cpu']}, {about['cores']} cores, {about['memory_bytes'] / 2**30:.0f} GiB, "
        f"GPU: {about['gpu']}, auto precision: {hardware.precision}; "
        f"torch {torch.__version__}, Python {sys.version.split()[0]}"
    )
