"""Turning a history of readings into sentences: what grows, how fast, and what to change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypedDict

from .rows import Row, held_parts
from .sizes import MIB, format_size

WINDOWS = 5  # the history is cut into this many, and the first is warm-up
LEAST_SAMPLES = 2 * WINDOWS
LEAST_BYTES = 12 * MIB

# part: (its name in a sentence, the likely fix)
PARTS = {
    "workers": (
        "The workers' private memory",
        "Reading a Python list or dict makes each worker copy it (copy-on-read): use "
        "data.storage=mmap or leanloop.PackedList, and keep nothing between samples.",
    ),
    "main": (
        "The main process's memory",
        "Something keeps tensors or their graphs, such as a history of losses: store loss.item().",
    ),
    "shared": (
        "Shared memory",
        "Batches from the workers are being kept: drop them, or clone() the part you need.",
    ),
    "open_files": (
        "The number of open files",
        "Each kept batch from a worker holds a file open: clone() what you keep, and close files.",
    ),
    "device": (
        "The device's allocated memory",
        "Something keeps tensors or their graphs on the device: store loss.item() or tensor.cpu().",
    ),
}


class Finding(TypedDict):
    kind: str
    message: str


@dataclass(frozen=True)
class Sample:
    seconds: float
    parts: dict[str, int]

    def merged(self, later: "Sample") -> "Sample":
        """Keeps each part's minimum, since growth is judged by the minimum."""
        floors = {name: min(size, later.parts[name]) for name, size in self.parts.items()}
        return Sample(self.seconds, floors)


def parts_of(row: Row) -> dict[str, int]:
    """What is watched for growth. A cache filling to its announced size is not growth."""
    parts = held_parts(row)
    return parts | {
        "shared": max(0, parts["shared"] - row["cache_bytes"]),
        "open_files": row["open_files"],
        "device": row["device"].get("allocated_bytes", 0),
    }


def growth(history: Sequence[Sample], room: Mapping[str, int], held: int) -> list[Finding]:
    """A finding for each part that keeps rising. `room` is how much more each part may take."""
    if len(history) < LEAST_SAMPLES:
        return []
    edges = [len(history) * n // WINDOWS for n in range(1, WINDOWS + 1)]
    windows = [history[start:stop] for start, stop in pairwise(edges)]
    seconds = max(windows[-1][0].seconds - windows[0][0].seconds, 1e-3)
    findings: list[Finding] = []
    for part, (name, fix) in PARTS.items():
        # A step's activations come and go. A leak raises the floor under them.
        floors = [min(sample.parts[part] for sample in window) for window in windows]
        rise = floors[-1] - floors[0]
        least = {"open_files": 30, "main": max(LEAST_BYTES, held // 50)}.get(part, LEAST_BYTES)
        # Warm-up and one-off jumps rise in some windows only. Copy-on-read slows as it nears a
        # full copy, so it may be less even.
        evenness = 0.05 if part == "workers" else 0.15
        if rise < least or min(b - a for a, b in pairwise(floors)) < evenness * rise:
            continue
        rate = rise / seconds * 60
        amount = f"{rate:,.0f}" if part == "open_files" else format_size(rate)
        left = _duration(max(0, room[part]) / rate)
        message = f"{name} grows by {amount} a minute and reaches the limit in {left}. {fix}"
        findings.append({"kind": f"{part}_growth", "message": message})
    return findings


def starvation(waited: float, elapsed: float) -> list[Finding]:
    if waited < 1 or waited < 0.3 * elapsed:
        return []
    message = (
        f"The model waits for data {waited / elapsed:.0%} of the time. Raise loader.num_workers, "
        "set data.cache=ram or data.cache=disk, or look for a slow transform."
    )
    return [{"kind": "loader_starved", "message": message}]


def _duration(minutes: float) -> str:
    if minutes < 2:
        return f"about {minutes * 60:.0f} seconds"
    return f"about {minutes:.0f} minutes" if minutes < 120 else f"about {minutes / 60:,.0f} hours"
