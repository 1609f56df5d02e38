"""The rows of memory.jsonl: making, appending and tabulating them."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tabulate import tabulate

from .measure import Usage
from .sizes import MIB
from .tree import Reading

Row = dict[str, Any]


def breakdown(reading: Reading) -> Row:
    def sizes(usage: Usage) -> dict[str, int]:
        return {f"{name}_bytes": size for name, size in usage._asdict().items()}

    return {
        "held_bytes": reading.held,
        "measure": reading.measure,
        "main": sizes(reading.main),
        "workers": {"count": reading.worker_count, **sizes(reading.workers)},
        "shared_bytes": reading.main.shared + reading.workers.shared,
    }


def held_parts(row: Row) -> dict[str, int]:
    """Three parts that add up to `held_bytes`. Pages shared by fork are split among their users."""
    own = {who: row[who]["held_bytes"] - row[who]["shared_bytes"] for who in ("main", "workers")}
    return own | {"shared": row["shared_bytes"]}


def added_parts(row: Row) -> dict[str, int]:
    """For display: pages shared by fork count as main's, so `workers` is what the workers add."""
    unshared = row["held_bytes"] - row["shared_bytes"]
    main = min(row["main"]["anonymous_bytes"], unshared)
    return {"main": main, "workers": unshared - main, "shared": row["shared_bytes"]}


def append_row(path: Path, row: Row) -> None:
    """One unbuffered write, so that a killed run keeps it and ranks do not interleave."""
    with path.open("ab", buffering=0) as file:
        if hasattr(os, "lockf"):
            with suppress(OSError):  # only a network file system needs it, and not all offer it
                os.lockf(file.fileno(), os.F_LOCK, 0)
        file.write(json.dumps(row).encode() + b"\n")


def device_peak(row: Row) -> int:
    """The most that tensors took on the device. MPS keeps no peak, so its reading stands in."""
    return int(row["device"].get("peak_bytes", row["device"].get("allocated_bytes", 0)))


def with_peaks_of(earlier: Row, row: Row) -> Row:
    """`row`, standing for an earlier one as well."""
    device = row["device"] and row["device"] | {"peak_bytes": max(map(device_peak, (earlier, row)))}
    return row | {"peak_bytes": max(row["peak_bytes"], earlier["peak_bytes"]), "device": device}


def add_to_stages(stages: dict[str, Row], row: Row) -> None:
    """Keep each stage's latest row, with the highest peaks of any of its rows."""
    stages[row["stage"]] = with_peaks_of(stages.get(row["stage"], row), row)


def stage_table(rows: Iterable[Row], style: str = "simple") -> str:
    stages: dict[str, Row] = {}
    for row in rows:
        add_to_stages(stages, row)
    lines, before = [], 0
    for stage, row in stages.items():
        held = row["held_bytes"]
        sizes = {"held": held, "change": held - before, "peak": row["peak_bytes"]}
        sizes |= added_parts(row) | {"reserved": row["main"]["reserved_bytes"]}
        if row["device"]:
            sizes |= {"device": row["device"]["allocated_bytes"], "device peak": device_peak(row)}
        lines.append({"stage (MiB)": stage} | {k: round(size / MIB) for k, size in sizes.items()})
        before = held
    return str(tabulate(lines, "keys", style, intfmt=","))
