"""leanloop compare: a short run of each combination of settings, side by side."""

from itertools import product
from pathlib import Path
from typing import Any

from tabulate import tabulate

from leanloop.console import log, plain
from leanloop.errors import Failure, UserError
from leanloop.files import read_json, write_csv, write_json
from leanloop.memory.sizes import MIB
from leanloop.outputs import refuse_foreign
from leanloop.overrides import load_config, sweep_choices
from leanloop.processes import run_module
from leanloop.run.run_dir import choose_run_dir
from leanloop.tools.pictures import COLOURS, figure, png

AS_FAST = 0.9  # short runs are noisy, so speeds this close to the best count as equal
COLUMNS = (
    "overrides",
    "peak_bytes",
    "steady_bytes",
    "worker_bytes",
    "samples_per_second",
    "agrees",
    "error",
)
Trial = dict[str, Any]


def main(overrides: list[str]) -> None:
    choices = sweep_choices(overrides)
    common = [values[0] for values in choices if len(values) == 1]
    varied = [values for values in choices if len(values) > 1]
    if not varied:
        raise UserError("compare needs a list of values, as in data.storage=list,mmap.")
    cfg = load_config(*common)
    out = choose_run_dir(cfg.run_dir, "compare")
    combinations = list(product(*varied))
    refuse_foreign(out / "compare.csv", ",".join(COLUMNS), "compare.png")
    trials = []
    for number, combination in enumerate(combinations, 1):
        log.info(f"{number} of {len(combinations)}: {' '.join(combination)}")
        figures = _run([*common, *combination], out / f"trial_{number}")
        trials.append({"overrides": " ".join(combination), **figures})

    done = [trial for trial in trials if "error" not in trial]
    for trial in done:
        trial["agrees"] = trial["result"] == done[0]["result"]
    write_csv(
        out / "compare.csv", COLUMNS, ([trial.get(key, "") for key in COLUMNS] for trial in trials)
    )
    log.info("\n" + _table(done, "batches" if cfg.compare.loader_only else "weights"))
    for trial in trials:
        if "error" in trial:
            log.warning(f"{trial['overrides']} failed: {trial['error']}")
    if not done:
        raise Failure("Every combination failed.")
    (out / "compare.png").write_bytes(_plot(done))
    fastest = max(trial["samples_per_second"] for trial in done)
    fast = [trial for trial in done if trial["samples_per_second"] >= AS_FAST * fastest]
    best = min(fast, key=lambda trial: trial["peak_bytes"])
    log.info(
        f"\nRecommended, the leanest of the fastest: {best['overrides']}\nThe figures are in {out}"
    )


def _run(overrides: list[str], name: Path) -> Trial:
    try:
        load_config(*overrides)
    except UserError as error:
        return {"error": str(error)}
    figures, output = name.with_suffix(".json"), name.with_suffix(".log")
    refuse_foreign(figures, r'{\s*"(steady_bytes|error)"', output.name)
    write_json(figures, {"error": None})  # marks the log as ours, even if the trial is killed
    with output.open("w") as file:
        status = run_module("leanloop.tools.trial", [str(figures), *overrides], file)
    return read_json(figures) if status == 0 else {"error": f"exit status {status}; see {output}"}


def _table(trials: list[Trial], compared: str) -> str:
    lines = [
        [
            plain(trial["overrides"]),
            *(round(trial[key] / MIB) for key in ("peak_bytes", "steady_bytes", "worker_bytes")),
            trial["samples_per_second"],
            "yes" if trial["agrees"] else "no",
        ]
        for trial in trials
    ]
    header = ("", "peak MiB", "steady MiB", "MiB a worker", "images/s", f"same {compared}")
    return tabulate(lines, header, floatfmt=",.1f", intfmt=",")


def _plot(trials: list[Trial]) -> bytes:
    drawing = figure(10, 1.2 + 0.4 * len(trials))
    panels = (
        ("peak_bytes", "peak MiB", MIB),
        ("worker_bytes", "MiB a worker", MIB),
        ("samples_per_second", "images a second", 1),
    )
    names = [plain(trial["overrides"]) for trial in trials]
    for axes, (key, title, unit), colour in zip(
        drawing.subplots(1, 3, sharey=True), panels, COLOURS, strict=False
    ):
        bars = axes.barh(range(len(names)), [trial[key] / unit for trial in trials], color=colour)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2)
        axes.set(
            title=title, yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5)
        )
    return png(drawing)
