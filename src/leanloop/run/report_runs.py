"""What a comparison keeps of each run: so little that hundreds of runs fit in memory."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from leanloop.memory.rows import Row, device_peak
from leanloop.memory.sizes import MIB
from leanloop.run.directions import is_higher_better
from leanloop.run.logs import metrics_rows
from leanloop.run.report import NOT_SCORES, read_settings, running_seconds, thinned
from leanloop.store.files import read_json
from leanloop.store.upgrade import upgrade_config_file
from leanloop.system.masking import masked_command, scrubbed
from leanloop.system.nested import leaves

MOST_POINTS, MOST_CURVES = 300, 12  # of a curve, and of a run
_NOT_SETTINGS = ("run_dir", "resume", "format_version")
_TASKS_METRICS = ("accuracy", "map", "r2", "loss")  # for a run that has not said which is its own

Curves = dict[str, np.ndarray[Any, Any]]  # by title, each with a row of x and a row of y


@dataclass
class ComparedRun:
    name: str
    status: str
    settings: dict[str, str]  # by dotted keys; empty for `Run` and `watch`, which store none
    command: str
    notes: list[str]  # why it stopped, and its findings
    metric: str | None  # which picks best.pt
    higher_is_better: bool | None
    scores: dict[str, float]  # of the best weights, as in "val loss"
    scored_on: dict[str, str]  # as much as the run tells of its val samples
    steps: float | None
    seconds: float | None
    peak_bytes: float | None
    started: float
    learning: Curves
    memory: Curves

    @property
    def score(self) -> float | None:
        return self.scores.get(f"val {self.metric}")

    @property
    def ranking(self) -> tuple[str, str, bool | None]:
        """Only runs that agree in this can be put in order by their scores."""
        return self.settings.get("task.name", ""), self.metric or "", self.higher_is_better


def read_run(folder: Path, name: str) -> ComparedRun:
    """From whatever the run has left, which may be nothing."""
    settings = _settings(folder)  # first, so that `scrubbed` knows their secrets
    summary = read_json(folder / "summary.json")
    memory = list(thinned(folder / "memory.jsonl", "stage", MOST_POINTS))
    metrics = list(thinned(folder / "metrics.jsonl", "split", MOST_POINTS))
    metric, is_higher = _metric(summary, settings, metrics)
    scores = dict(_scores(summary))
    if metric and not scores:
        scores = dict(_scores(_best_logged(folder, metric, is_higher)))
    seconds = running_seconds(memory) if memory else []
    logged_peak = max((row["peak_bytes"] for row in memory), default=None)
    logged_steps = max((row["step"] for row in metrics), default=None)
    return ComparedRun(
        name=scrubbed(name),
        status=str(summary.get("status", "killed or running" if memory else "did not start")),
        settings=settings,
        command=masked_command([str(summary.get("command") or "")])[0],
        notes=_notes(summary),
        metric=metric,
        higher_is_better=is_higher,
        scores=scores,
        scored_on=_scored_on(summary),
        steps=_number(summary.get("steps")) or logged_steps,
        # The summary's time is only that of the last start.
        seconds=seconds[-1] if seconds else None,
        peak_bytes=_number(summary.get("peak_bytes")) or logged_peak,
        started=memory[0]["time"] if memory else 0,
        learning=_learning_curves(metrics, metric),
        memory=_memory_curves(memory, seconds),
    )


def _settings(folder: Path) -> dict[str, str]:
    """As text, so that nothing in them is ever resolved."""
    stored = read_settings(folder)
    with suppress(AttributeError, KeyError, TypeError):  # someone has edited it
        stored = upgrade_config_file(stored)
    return {
        key: value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
        for key, value in leaves(stored)
        if key not in _NOT_SETTINGS and value != {}
    }


def _metric(
    summary: Row, settings: dict[str, str], metrics: list[Row]
) -> tuple[str | None, bool | None]:
    """Its name, and whether higher is better. Only a finished run's summary has them."""
    logged = [key for row in metrics if row["split"] == "val" for key in row]
    candidates = [settings.get("task.metric"), *_TASKS_METRICS]
    candidates += [key for key in logged if key not in NOT_SCORES]
    metric = summary.get("metric") or next((key for key in candidates if key in logged), None)
    if not isinstance(metric, str):
        return None, None
    if isinstance(is_higher := summary.get("higher_is_better"), bool):
        return metric, is_higher
    chosen = settings.get("task.higher_is_better")
    return metric, chosen == "true" if chosen in ("true", "false") else is_higher_better(metric)


def _scores(summary: Row) -> Iterator[tuple[str, float]]:
    for key, value in summary.items():
        split, _, name = key.partition("_")
        if split in ("val", "test") and _is_score(name) and _number(value) is not None:
            yield f"{split} {name}", value


def _scored_on(summary: Row) -> dict[str, str]:
    known = dict(leaves(summary))
    return {key: str(known[key]) for key in ("val_samples", "fingerprints.val") if known.get(key)}


def _best_logged(folder: Path, metric: str, is_higher: bool | None) -> Row:
    """The best validation, with the summary's keys. It is the last if the direction is unknown."""
    rows = (row for row in metrics_rows(folder / "metrics.jsonl") if row["split"] == "val")
    scored = (row for row in rows if _number(row.get(metric)) is not None)
    choose, key = min if is_higher is False else max, "step" if is_higher is None else metric
    best: Row = choose(scored, key=lambda row: row[key], default={})
    return {f"val_{name}": value for name, value in best.items()}


def _notes(summary: Row) -> list[str]:
    findings = summary.get("findings")
    sources = [summary, *(findings if isinstance(findings, list) else ())]
    messages = (each.get("message") for each in sources if isinstance(each, dict))
    return [scrubbed(str(message)) for message in messages if message]


def _learning_curves(metrics: list[Row], metric: str | None) -> Curves:
    points: dict[str, list[tuple[float, float]]] = {}
    for row in metrics:
        for key, value in row.items():
            is_drawn = _is_score(key) or key in ("lr", "samples_per_second")
            if is_drawn and row["split"] != "test" and _number(value) is not None:
                points.setdefault(f"{row['split']} {key}", []).append((row["step"], value))
    first = ("train loss", "val loss", f"val {metric}")
    titles = sorted(points, key=lambda title: (title not in first, title.startswith("train")))
    return {title: np.array(points[title], float).T for title in titles[:MOST_CURVES]}


def _memory_curves(memory: list[Row], seconds: list[float]) -> Curves:
    sizes = {
        "held MiB": [row["held_bytes"] / MIB for row in memory],
        "peak MiB": [row["peak_bytes"] / MIB for row in memory],
        "peak MiB on the device": [device_peak(row) / MIB for row in memory],
    }
    return {title: np.array([seconds, values]) for title, values in sizes.items() if any(values)}


def _is_score(name: str) -> bool:
    return name == "loss" or name not in NOT_SCORES


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
