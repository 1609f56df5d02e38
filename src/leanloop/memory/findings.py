"""Turning a history of readings into sentences: what grows, how fast, and what to change."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import TypedDict

from .rows import Row, held_parts
from .sizes import MIB, format_size
from .terms import term

WINDOWS = 5  # the history is cut into this many, and the first is warm-up
LEAST_SAMPLES = 2 * WINDOWS
LEAST_BYTES, LEAST_FILES = 12 * MIB, 30  # less growth than this is no finding
A_DAY = 24 * 60  # in minutes; how far to look ahead if the run's end is not known
A_LARGE_PART = 0.25  # of the held memory; so much growth is a finding under any limit

# part: (its name in a sentence, the likely fix)
PARTS = {
    "workers": (
        "The workers' private memory",
        "The usual causes are a cache in each worker, and a Python list that each one copies by "
        "reading it, which belongs in a leanloop.PackedList.",
    ),
    "main": (
        "The main process's memory",
        "The usual cause is something that keeps tensors or their graphs.",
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
    culprit: str | None  # the Python expression that holds the memory
    location: str | None  # its file and line


Forecast = Callable[[str, float], str]  # from a part and its growth in a minute, to a few words


def unnamed(kind: str, message: str) -> Finding:
    return Finding(kind=kind, message=message, culprit=None, location=None)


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
    if row["measure"] == "pss":
        # As workers copy pages, the main process's share of the others rises. That is no growth.
        main = row["main"]["anonymous_bytes"]
        parts |= {"main": main, "workers": parts["main"] + parts["workers"] - main}
    return parts | {
        "shared": max(0, parts["shared"] - row["cache_bytes"]),
        "open_files": row["open_files"],
        "device": row["device"].get("allocated_bytes", 0),
    }


def growth(
    history: Sequence[Sample],
    room: Mapping[str, int],
    held: int,
    cause: Callable[[str], str | None] = lambda part: None,
    horizon: float = A_DAY,
) -> list[Finding]:
    """A finding for each part that keeps rising. `room` is how much more each part may take."""
    findings = []
    for part, (name, fix) in PARTS.items():
        own = {"open_files": LEAST_FILES, "main": max(LEAST_BYTES, held // 50)}
        least = own.get(part, LEAST_BYTES)
        # A program frees its memory as it ends, so its last moments are also left out.
        ends = (len(history), len(history) * 9 // 10)
        rate = next(filter(None, (_rate(history[:end], part, least) for end in ends)), None)
        if rate and matters(
            rate, history[-1].seconds - history[0].seconds, room[part], held, horizon
        ):
            trend = f"grows by {amount_of(part, rate)} a minute"
            trend += f" and {ahead}" if (ahead := forecast(room, part, rate)) else ""
            findings.append(unnamed(f"{part}_growth", f"{name} {trend}. {cause(part) or fix}"))
    return findings


def matters(rate: float, seconds: float, room: int, held: int, horizon: float) -> bool:
    """Whether growth that has lasted so long is large, or may reach the limit within the horizon."""
    return rate * horizon > room or rate * seconds / 60 > A_LARGE_PART * held


def is_level(history: Sequence[Sample], part: str) -> bool:
    """Whether a part has neither risen further nor been freed."""
    if len(history) < LEAST_SAMPLES:
        return False
    floors = _floors(history, part)
    return abs(floors[-1] - floors[-2]) < 0.05 * (floors[-2] - history[0].parts[part])


def forecast(room: Mapping[str, int], part: str, rate: float) -> str:
    """Empty for a limit that has been passed."""
    return f"reaches the limit in {_duration(room[part] / rate)}" if room[part] > 0 else ""


def amount_of(part: str, size: float) -> str:
    return f"{size:,.0f} files" if part == "open_files" else format_size(size)


def _rate(history: Sequence[Sample], part: str, least: int) -> float | None:
    """In a minute, if the part has risen steadily."""
    if len(history) < LEAST_SAMPLES:
        return None
    floors = _floors(history, part)
    rise, gains = floors[-1] - floors[0], [b - a for a, b in pairwise(floors)]
    # The usual gain must be enough too, or one jump would make a harmless drift count.
    if min(rise, median(gains) * len(gains)) < least:
        return None
    # Warm-up and one-off jumps rise in some windows only, and what is settling rises ever less.
    if min(gains) < 0.15 * rise or all(b < 0.75 * a for a, b in pairwise(gains)):
        return None
    # The floors lag, so they still rise for a while after a cache has filled.
    if _floor_since(history, part, 0.95) - _floor_since(history, part, 0.75) < 0.02 * rise:
        return None
    first, last = (history[len(history) * n // WINDOWS] for n in (1, WINDOWS - 1))
    return rise / max(last.seconds - first.seconds, 1e-3) * 60


def _floors(history: Sequence[Sample], part: str) -> list[int]:
    """A step's activations come and go. A leak raises the floor under them."""
    edges = [len(history) * n // WINDOWS for n in range(1, WINDOWS + 1)]
    return [min(each.parts[part] for each in history[a:b]) for a, b in pairwise(edges)]


def _floor_since(history: Sequence[Sample], part: str, share: float) -> int:
    """Once that share of the history's time had passed."""
    start = history[0].seconds + share * (history[-1].seconds - history[0].seconds)
    return min(each.parts[part] for each in history if each.seconds >= start)


def starvation(waited: float, elapsed: float) -> list[Finding]:
    if waited < 1 or waited < 0.3 * elapsed:
        return []
    message = (
        f"The model waits for data {waited / elapsed:.0%} of the time. Raise {term('num_workers')}, "
        f"{term('cache the samples')}, or look for a slow transform."
    )
    return [unnamed("loader_starved", message)]


def _duration(minutes: float) -> str:
    if minutes < 2:
        return f"about {max(2, minutes * 60):.0f} seconds"
    return f"about {minutes:.0f} minutes" if minutes < 120 else f"about {minutes / 60:,.0f} hours"
