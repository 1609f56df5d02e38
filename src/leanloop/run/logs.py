"""Reading back memory.jsonl and metrics.jsonl, whose rows someone may have edited or cut."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from leanloop.memory.rows import Row
from leanloop.store.files import read_rows

_NUMBER = int | float
_SIZES = dict.fromkeys(("held_bytes", "shared_bytes"), _NUMBER)
_MEMORY = {
    **_SIZES,
    **dict.fromkeys(("step", "rank", "time", "peak_bytes", "limit_bytes", "cache_bytes"), _NUMBER),
    "open_files": _NUMBER,
    "stage": str,
    "measure": str,
    "main": _SIZES | {"anonymous_bytes": _NUMBER, "reserved_bytes": _NUMBER},
    "workers": _SIZES,
    "device": dict,
}
_DEVICE = dict.fromkeys(("allocated_bytes", "reserved_bytes", "limit_bytes"), _NUMBER)
_FINDING = {"kind": str, "message": str, "culprit": object}
_METRICS = {"step": _NUMBER, "split": str}


def memory_rows(path: Path) -> Iterator[Row]:
    """A row that lacks a field which is read is passed over, since any stand-in would mislead."""
    for row in read_rows(path):
        if not _has(row, _MEMORY) or (row["device"] and not _has(row["device"], _DEVICE)):
            continue
        if all(_has(finding, _FINDING) for finding in row.get("findings") or ()):
            yield row


def metrics_rows(path: Path) -> Iterator[Row]:
    """Those that can be placed on a plot. Every other field is optional."""
    return (row for row in read_rows(path) if _has(row, _METRICS))


def _has(value: Any, shape: Any) -> bool:
    if not isinstance(shape, dict):
        return isinstance(value, shape)
    return isinstance(value, dict) and all(k in value and _has(value[k], shape[k]) for k in shape)
