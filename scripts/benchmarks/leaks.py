"""`leanloop watch`: what it names, what it costs a healthy script, and what one look takes.

If memray is installed, it runs on the same scripts.
"""

import json
import linecache
import subprocess
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import MIB, Options, fresh, in_turn, proc_bytes, ratio

LOOP = [sys.executable, str(Path(__file__).parents[1] / "leaky_loops.py")]


def watched(name: str, folder: Path) -> list[str]:
    return [sys.executable, "-m", "leanloop", "watch", f"run_dir={folder}", "--", *LOOP, name]


def seconds(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def seconds_of(tool: str, commands: dict[str, list[str]]) -> float:
    return seconds(commands[tool])


def one_look() -> tuple[float, int]:
    """The pause and the pages copied, beside DenseNet-121 and a list of ten million tuples."""
    import torchvision

    from leanloop.memory.probe.look import Request, look
    from leanloop.memory.probe.roots import MODULES
    from leanloop.memory.probe.snapshot import in_snapshot

    def copied() -> int:
        look(Request(), 2**30)
        return proc_bytes("self", "smaps_rollup", "Private_Dirty")

    _model, _samples = torchvision.models.densenet121(), [(str(n), n) for n in range(10**7)]
    MODULES.update()
    began = time.perf_counter()
    size, _ = in_snapshot(copied)
    return time.perf_counter() - began, size


def under_memray(name: str, folder: Path) -> list[str]:
    record = [sys.executable, "-m", "memray", "run", "-qf", "--follow-fork"]
    return [*record, "-o", str(folder / "memray.bin"), *LOOP[1:], name]


def largest_allocation_site(folder: Path) -> str:
    """The line of the script under which memray saw the most at a peak, apart from imports."""
    from memray import FileReader

    sizes = Counter[str]()
    for file in folder.glob("memray.bin*"):
        for record in FileReader(file).get_high_watermark_allocation_records():
            own = [frame for frame in record.stack_trace() if frame[1] == LOOP[1]]
            if own and not any("importlib" in frame[1] for frame in record.stack_trace()):
                sizes[f"{own[0][0]}: {linecache.getline(*own[0][1:]).strip()}"] += record.size
    return ", ".join(f"{line} ({size / MIB:.0f} MiB)" for line, size in sizes.most_common(1))


def costs(options: Options) -> None:
    pause, added = fresh(one_look)
    print(f"One look: {pause:.2f} s and {added / MIB:.1f} MiB", flush=True)
    commands = {"plain": [*LOOP, "busy"], "watch": watched("busy", options.scratch / "busy")}
    if find_spec("memray"):
        commands["memray"] = under_memray("busy", options.scratch)
    times = in_turn(options.rounds, seconds_of, list(commands), commands)
    plain = times.pop("plain")
    for tool, each in times.items():
        print(
            f"A healthy script of {plain[0]:.0f} s under {tool}: {ratio(each, plain)}", flush=True
        )


def names(options: Options) -> None:
    from leaky_loops import LOOPS

    for name, (_, right) in LOOPS.items():
        folder = options.scratch / name
        seconds(watched(name, folder))
        findings = json.loads((folder / "summary.json").read_text())["findings"]
        print(f"{name}: expected {right!r}, found {[f['culprit'] for f in findings]}", flush=True)
        if right is not None and find_spec("memray"):
            seconds(under_memray(name, folder))
            print(f"    memray: {largest_allocation_site(folder)}", flush=True)


def run(options: Options) -> None:
    costs(options)
    names(options)
