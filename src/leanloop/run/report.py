"""report.html: one self-contained page, from whatever a run has left."""

import base64
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import yaml

from leanloop.memory.findings import PARTS, Finding, Sample, growth, parts_of, starvation
from leanloop.memory.rows import Row, added_parts, device_peak, stage_table, with_peaks_of
from leanloop.memory.sizes import MIB, format_size
from leanloop.run.evidence import PEAK
from leanloop.run.logs import memory_rows, metrics_rows
from leanloop.run.plots import COLOURS, figure, png, styled
from leanloop.store.files import read_json, read_rows, write_text
from leanloop.store.outputs import own_names, refuse_foreign
from leanloop.system.console import log, plain
from leanloop.system.masking import masked

PLOTS = {"classification": "confusion", "multilabel": "curves", "regression": "scatter"}
MOST_ROWS = 2000  # a plot cannot show more, and a long run's log would not fit in memory
_SETUP = ("start", "index", "model", "workers", "buffers", "first_batch", "forward", "backward")
_LOOPS = ("train", "watch")
_SPLIT_STYLES = {"train": "-", "val": "o-", "test": "s", "extra": "o-"}
_SPEEDS = ("samples_per_second", "data_wait")
NOT_SCORES = {"step", "split", "loss", "lr", "samples", "skipped", *_SPEEDS}
NOT_SCORES |= {"non_finite_steps", "skipped_steps"}


@matplotlib.rc_context()  # leanloop.train() must not restyle its caller's plots
def write_report(folder: Path, is_live: bool = False) -> None:
    refuse_foreign(folder, "report.html")
    memory = list(thinned(folder / "memory.jsonl", "stage"))
    metrics = list(thinned(folder / "metrics.jsonl", "split"))
    summary = _read_summary(folder / "summary.json")
    latest = _since_last_start(memory)
    highest = summary.get("peak") if summary else read_json(folder / PEAK)
    highest = highest if isinstance(highest, dict) else {}
    logged_peak = max([highest.get("bytes", 0), *(row["peak_bytes"] for row in memory)])
    pictures = {"memory": memory_plot(memory)} if memory else {}
    if any(row["device"] for row in memory):
        pictures["device"] = _device_plot(memory)
    if metrics:
        scores = sorted({key for row in metrics for key in row} - NOT_SCORES)
        pictures["learning"] = _metrics_plot(metrics, ["loss", *scores, "lr"])
        pictures["throughput"] = _metrics_plot(metrics, list(_SPEEDS))
    evaluation = read_json(folder / "evaluation.json")
    plot = PLOTS.get(evaluation.get("task", ""), "confusion")
    for key, name in (("evaluation", plot), ("mistakes", "mistakes")):
        with suppress(OSError):
            pictures[key] = (folder / f"{name}.png").read_bytes()

    settings = read_settings(folder)
    write_page(
        folder,
        "report.html.jinja",
        pictures,
        name=folder.name,
        summary=summary,
        last=memory[-1] if memory else None,
        peak=summary.get("peak_bytes") or logged_peak,
        highest=highest,
        is_live=is_live,
        findings=summary["findings"] if summary else _findings(folder, latest, metrics),
        stages=stage_table(latest, "html"),  # tabulate escapes its cells
        resumed_at=latest[0]["step"] if len(latest) < len(memory) else None,
        evaluation=evaluation,
        is_outdated=_is_of_older_weights(evaluation, summary, memory),
        settings=settings and yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
    )


def write_page(folder: Path, template: str, pictures: dict[str, bytes], **values: Any) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"size": format_size, "plain": plain}
    encoded = {name: base64.b64encode(content).decode() for name, content in pictures.items()}
    page = environment.get_template(template).render(pictures=encoded, **values)
    write_text(folder / "report.html", page)
    log.info(f"Report: {folder / 'report.html'}")


def read_settings(folder: Path) -> dict[str, Any]:
    """The page gets published, so it shows no config of anyone else's, and no added secret."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    with suppress(OSError, TypeError, ValueError, yaml.YAMLError):
        if "config.yaml" in own_names(folder):
            return dict(masked(yaml.load((folder / "config.yaml").read_text("utf-8"), loader)))
    return {}


def thinned(path: Path, kind: str, most: int = MOST_ROWS) -> Iterator[Row]:
    """Rank 0's rows, at most `most` of each kind, with the peaks of those left out."""

    read = memory_rows if kind == "stage" else metrics_rows
    if sum(1 for _ in read_rows(path)) > sum(1 for _ in read(path)):
        log.warning(f"Some rows of {path} lack a field, and are left out of the report.")

    def rows() -> Iterator[Row]:
        return (row for row in read(path) if not row.get("rank") or kind != "stage")

    total = Counter(row[kind] for row in rows())
    left = total.copy()
    waiting: dict[str, Row] = {}
    for row in rows():
        name = row[kind]
        left[name] -= 1
        waiting[name] = with_peaks_of(waiting.get(name, row), row) if kind == "stage" else row
        if left[name] % max(1, math.ceil(total[name] / most)) == 0:
            yield waiting.pop(name)


def _read_summary(path: Path) -> dict[str, Any]:
    summary = read_json(path)
    kinds = {"status": str, "peak_bytes": int, "findings": list}
    is_valid = all(isinstance(summary.get(key), kinds[key]) for key in kinds)
    if path.exists() and not is_valid:
        log.warning(f"{path} is malformed, so the report is made from the logs alone.")
    return summary if is_valid else {}


def _is_of_older_weights(evaluation: Row, summary: Row, memory: Sequence[Row]) -> bool:
    """Whether the weights that were evaluated are neither the run's best nor its last."""
    if not (evaluation and memory):
        return False
    return evaluation["step"] not in (summary.get("best_step"), memory[-1]["step"])


def _since_last_start(rows: Sequence[Row]) -> Sequence[Row]:
    return rows[max((n for n, row in enumerate(rows) if row["stage"] == "start"), default=0) :]


def _findings(folder: Path, memory: Sequence[Row], metrics: Sequence[Row]) -> list[Finding]:
    """For a run that was killed before it could write its own."""
    if not memory:
        return []
    history = [Sample(row["time"], parts_of(row)) for row in memory if row["stage"] in _LOOPS]
    last = memory[-1]
    room = dict.fromkeys(PARTS, last["limit_bytes"] - last["held_bytes"])
    room["open_files"] = 1024 - last["open_files"]  # the usual limit, since the run's is not logged
    speeds = [row for row in metrics if row["split"] == "train"][1:]
    speeds = [row for row in speeds if row.get("data_wait") is not None]
    elapsed = history[-1].seconds - history[0].seconds if history else 0
    waited = elapsed * sum(row["data_wait"] for row in speeds) / max(1, len(speeds))
    found = growth(history, room, last["held_bytes"]) + starvation(waited, elapsed)
    logged: dict[int, list[Finding]] = {}  # by rank; these may name a variable
    for row in memory_rows(folder / "memory.jsonl"):
        if row.get("findings") is not None and row["time"] >= memory[0]["time"]:
            logged[row["rank"]] = row["findings"]
    by_kind = {each["kind"]: each for each in chain(found, *logged.values())}
    return sorted(by_kind.values(), key=lambda each: not each["culprit"])


@styled
def memory_plot(rows: Sequence[Row]) -> bytes:
    """Setting up takes seconds and training hours, so each gets a panel of its own."""
    seconds, drawing = running_seconds(rows), figure(10, 3.8)
    if rows[0]["stage"] == "watch":
        whole = drawing.subplots(subplot_kw={"ylabel": "held MiB"})
    else:
        opening, whole = drawing.subplots(1, 2, sharey=True, width_ratios=(2, 3))
        _plot_set_up(opening, _since_last_start(rows))
    _stack(whole, seconds, rows)
    whole.set(xlabel="seconds", title="The whole run")
    for stage, marker in (("validation", "v"), ("checkpoint", "|"), ("start", ">")):
        times = [time for time, row in zip(seconds, rows, strict=True) if row["stage"] == stage]
        if times:
            whole.plot(times, [0] * len(times), marker, color="black", label=stage, clip_on=False)

    _draw_limit(whole, rows[-1]["limit_bytes"], max(row["peak_bytes"] for row in rows))
    drawing.legend(*whole.get_legend_handles_labels(), loc="outside lower center", ncols=8)
    return png(drawing)


def _plot_set_up(axes: Any, rows: Sequence[Row]) -> None:
    count = next((n + 1 for n, row in enumerate(rows) if row["stage"] not in _SETUP), len(rows))
    _stack(axes, range(count), rows[:count])
    axes.set_xticks(range(count), [row["stage"] for row in rows[:count]], rotation=40, ha="right")
    axes.set(ylabel="held MiB", title="Up to the first step")


@styled
def _device_plot(rows: Sequence[Row]) -> bytes:
    seconds, drawing = running_seconds(rows), figure(10, 3)
    axes, peaks = drawing.subplots(), [device_peak(row) / MIB for row in rows]
    for key, colour in (("reserved", COLOURS[1]), ("allocated", COLOURS[0])):
        sizes = [row["device"].get(f"{key}_bytes", 0) / MIB for row in rows]
        axes.fill_between(seconds, sizes, color=colour, label=key, alpha=0.85)
    axes.step(seconds, peaks, where="pre", color="black", linewidth=0.8, label="peak")
    axes.set(xlabel="seconds", ylabel="MiB", title="On the device", xmargin=0)
    used = [row for row in rows if row["device"]]
    most = max(max(device_peak(row), row["device"]["reserved_bytes"]) for row in used)
    _draw_limit(axes, used[-1]["device"]["limit_bytes"], most)
    drawing.legend(loc="outside lower center", ncols=4)
    return png(drawing)


def running_seconds(rows: Sequence[Row]) -> list[float]:
    """Since the first row, without the pauses between starts."""
    gaps = (0 if b["stage"] == "start" else b["time"] - a["time"] for a, b in pairwise(rows))
    return list(accumulate(gaps, initial=0.0))


def _draw_limit(axes: Any, limit: int, peak: int) -> None:
    visible = limit < 2 * peak  # a distant limit would flatten the rest
    label = f"limit, {format_size(limit)}" + ("" if visible else " (off the chart)")
    axes.axhline(limit / MIB, color="firebrick", linestyle="--", label=label)
    axes.set_ylim(0, 1.1 * max(MIB, peak, limit if visible else 0) / MIB)


def _stack(axes: Any, x: Sequence[float], rows: Sequence[Row]) -> None:
    parts = [added_parts(row) for row in rows]
    layers = [[part[name] / MIB for part in parts] for name in parts[0]]
    axes.stackplot(x, layers, labels=list(parts[0]), colors=COLOURS, alpha=0.85)
    peaks = [row["peak_bytes"] / MIB for row in rows]
    axes.step(x, peaks, where="pre", color="black", linewidth=0.8, label="peak")
    axes.margins(x=0)


@styled
def _metrics_plot(rows: Sequence[Row], keys: list[str]) -> bytes:
    lines = -(-len(keys) // 5)
    drawing = figure(10, 2.7 * lines)
    for number, key in enumerate(keys, 1):
        axes = drawing.add_subplot(lines, -(-len(keys) // lines), number)
        for (split, style), colour in zip(_SPLIT_STYLES.items(), COLOURS, strict=True):
            known = [row for row in rows if row["split"] == split and row.get(key) is not None]
            if known:
                steps, values = ([row[name] for row in known] for name in ("step", key))
                style = style if len(known) > 1 else "o"  # a line through one point is invisible
                axes.plot(steps, values, style, color=colour, label=split, markersize=3)
        axes.set(title="learning rate" if key == "lr" else key.replace("_", " "), xlabel="step")
        if key in ("lr", *_SPEEDS):
            axes.set_ylim(0, 1 if key == "data_wait" else None)
        elif axes.lines:
            axes.legend()
    return png(drawing)
