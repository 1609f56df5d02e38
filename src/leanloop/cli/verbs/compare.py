"""leanloop compare: a short run of each combination of settings, side by side."""

import tempfile
from itertools import product
from pathlib import Path
from typing import Any

from tabulate import tabulate

from leanloop.config.overrides import load_config, sweep_choices
from leanloop.memory.sizes import MIB
from leanloop.run.plots import COLOURS, figure, png, styled
from leanloop.run.run_dir import choose_run_dir
from leanloop.store.files import read_json, write_bytes, write_csv, write_json, write_text
from leanloop.store.outputs import refuse_foreign
from leanloop.system.console import log, plain
from leanloop.system.errors import Failure, UserError
from leanloop.system.masking import masked_command, scrubbed
from leanloop.system.processes import run_module

AS_FAST = 0.9  # short runs are noisy, so speeds this close to the best count as equal
AS_LEAN = 1.05  # and so do a device's peaks this close to the least
FIGURES = ("peak_bytes", "steady_bytes", "worker_bytes", "samples_per_second")
COLUMNS = ("overrides", *FIGURES, "agrees", "error", "device_bytes")
Trial = dict[str, Any]


def main(overrides: list[str], recipe: str) -> None:
    """The recipe is only named, since torch would take 300 MiB of each trial's limit."""
    choices = sweep_choices(overrides)
    if len(choices) < len(overrides):
        raise UserError("compare takes lists such as a,b. Write out a glob or an interval.")
    common = [values[0] for values in choices if len(values) == 1]
    varied = [values for values in choices if len(values) > 1]
    if not varied:
        raise UserError("compare needs a list of values, as in data.storage=list,mmap.")
    cfg = load_config(*common)
    out = choose_run_dir(cfg.run_dir, "compare")
    combinations = list(product(*varied))
    names = [f"trial_{number}" for number in range(1, len(combinations) + 1)]
    of_trials = (name + suffix for name in names for suffix in (".json", ".log"))
    refuse_foreign(out, "compare.csv", "compare.png", *of_trials)
    trials = []
    for number, (name, combination) in enumerate(zip(names, combinations, strict=True), 1):
        shown = " ".join(masked_command(combination))
        log.info(f"{number} of {len(combinations)}: {shown}")
        trials.append({"overrides": shown, **_run([*common, *combination], recipe, out / name)})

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
    write_bytes(out / "compare.png", _plot(done))
    best = recommended(done)["overrides"]
    log.info(f"\nRecommended, the leanest of the fastest: {best}\nThe figures are in {out}")


def recommended(trials: list[Trial]) -> Trial:
    fastest = max(trial["samples_per_second"] for trial in trials)
    fast = [trial for trial in trials if trial["samples_per_second"] >= AS_FAST * fastest]
    # A GPU's memory is the scarcer kind, so the host's decides only among those alike in that.
    least = min(trial["device_bytes"] for trial in fast)
    lean = [trial for trial in fast if trial["device_bytes"] <= AS_LEAN * least]
    return min(lean, key=lambda trial: trial["peak_bytes"])


def _run(overrides: list[str], recipe: str, name: Path) -> Trial:
    try:
        load_config(*overrides)
    except UserError as error:
        return {"error": scrubbed(str(error))}
    output = name.with_suffix(".log")
    # The trial writes elsewhere, because what it prints may hold a secret.
    with tempfile.TemporaryDirectory() as scratch:
        figures, printed = Path(scratch, "figures"), Path(scratch, "printed")
        try:
            with printed.open("w") as file:
                words = [recipe, str(figures), *overrides]
                status = run_module("leanloop.cli.verbs.trial", words, file)
        finally:
            write_text(output, scrubbed(printed.read_text(errors="replace")))
        trial = {"error": f"exit status {status}; see {output}"} if status else read_json(figures)
    write_json(name.with_suffix(".json"), trial)
    return trial


def _sizes(trials: list[Trial]) -> dict[str, str]:
    """The headings of the memory figures, by key."""
    sizes = {"peak_bytes": "peak MiB", "steady_bytes": "steady MiB", "worker_bytes": "MiB a worker"}
    on_device = any(trial["device_bytes"] for trial in trials)
    return {"device_bytes": "device peak MiB"} | sizes if on_device else sizes


def _table(trials: list[Trial], compared: str) -> str:
    sizes = _sizes(trials)
    lines = [
        [
            plain(trial["overrides"]),
            *(round(trial[key] / MIB) for key in sizes),
            trial["samples_per_second"],
            "yes" if trial["agrees"] else "no",
        ]
        for trial in trials
    ]
    header = ("", *sizes.values(), "images/s", f"same {compared} as row 1")
    return tabulate(lines, header, floatfmt=",.1f", intfmt=",")


@styled
def _plot(trials: list[Trial]) -> bytes:
    drawing = figure(10, 1.2 + 0.4 * len(trials))
    panels = [(key, title, MIB) for key, title in _sizes(trials).items() if key != "steady_bytes"]
    panels.append(("samples_per_second", "images a second", 1))
    names = [plain(trial["overrides"]) for trial in trials]
    for axes, (key, title, unit), colour in zip(
        drawing.subplots(1, len(panels), sharey=True), panels, COLOURS, strict=False
    ):
        bars = axes.barh(range(len(names)), [trial[key] / unit for trial in trials], color=colour)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2)
        axes.set(
            title=title, yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5)
        )
    return png(drawing)
