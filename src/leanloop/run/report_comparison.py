"""report.html for several runs: their scores, the settings that differ, and their curves."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from tabulate import tabulate

from leanloop.memory.sizes import MIB
from leanloop.run.plots import PALETTE, Line, overlay, short
from leanloop.run.report import write_page
from leanloop.run.report_runs import ComparedRun, read_run
from leanloop.store.outputs import refuse_foreign
from leanloop.system.console import log, plain, progress_bar

MOST_SCORES, MOST_PANELS = 8, 9
MOST_PRINTED, MOST_PRINTED_SETTINGS = 12, 3
_FOLD, _FOLDS = "data.fold", "data.folds"

Group = list[ComparedRun]  # the folds of one cross-validation, or else one run
Table = list[list[str]]  # the first row has the headings


def write_comparison(folders: Sequence[Path], out: Path) -> None:
    refuse_foreign(out, "report.html")
    base = os.path.commonpath([folder.parent for folder in folders])  # which keeps names distinct
    runs = [read_run(each, os.path.relpath(each, base)) for each in progress_bar("Runs", folders)]
    keys = _differing_keys(runs)
    groups = _ranked(_grouped(runs))
    runs = [run for group in groups for run in group]
    verdict, folds = _verdict(groups, keys), _fold_table(groups, keys)
    _print(runs, keys, folds, verdict)
    # The folds of one cross-validation share a colour only where there are others to tell apart.
    coloured = groups if len(groups) > 1 else [[run] for run in runs]
    write_page(
        out,
        "report_comparison.html.jinja",
        _pictures(coloured, keys),
        name=f"{len(runs):,} run{'s' * (len(runs) > 1)} in {Path(base).name or base}",
        runs=runs,
        statuses=Counter(run.status.replace("_", " ") for run in runs),
        verdict=verdict,
        folds=folds,
        scores=_score_table(runs, _most_common((run.scores for run in runs), MOST_SCORES)),
        settings=_settings_table(runs, keys),
        grey=sum(map(len, coloured[len(PALETTE) :])),
    )


def _differing_keys(runs: Sequence[ComparedRun]) -> list[str]:
    known = [run.settings for run in runs if run.settings]
    keys = dict.fromkeys(key for settings in known for key in settings)
    return [key for key in keys if len({settings.get(key) for settings in known}) > 1]


def _grouped(runs: Sequence[ComparedRun]) -> list[Group]:
    """The best fold means nothing, so runs that differ only in their fold go together."""
    groups: dict[Any, Group] = {}
    for run in runs:
        is_fold = run.settings.get(_FOLDS, "null") != "null"
        others = frozenset(item for item in run.settings.items() if item[0] != _FOLD)
        groups.setdefault(others if is_fold else id(run), []).append(run)
    return list(groups.values())


def _final_scores(group: Group) -> list[float]:
    """Of the runs that finished. If a fold was trained again, only the latest counts."""
    finished = (run for run in group if run.status == "finished")
    latest = {
        run.settings.get(_FOLD): run.score for run in sorted(finished, key=attrgetter("started"))
    }
    return [score for score in latest.values() if score is not None]


def _leader(group: Group) -> ComparedRun:
    """The run that speaks for its group. A finished one knows its metric for certain."""
    return min(group, key=lambda run: (run.status != "finished", run.score is None))


def _ranked(groups: list[Group]) -> list[Group]:
    """The best first, among those whose scores can be compared. Unfinished runs come last."""
    rankings = list(dict.fromkeys(_leader(group).ranking for group in groups))

    def place(group: Group) -> tuple[bool, bool, int, float]:
        run = _leader(group)
        score = mean(_final_scores(group) or [run.score or 0])
        sign = {True: -1, False: 1, None: 0}[run.higher_is_better]
        return (
            run.status != "finished",
            run.score is None,
            rankings.index(run.ranking),
            sign * score,
        )

    return sorted(groups, key=place)


def _verdict(groups: list[Group], keys: list[str]) -> str:
    scored = [group for group in groups if _final_scores(group)]
    if len(scored) < 2:
        return ""
    best, scores = _leader(scored[0]), _final_scores(scored[0])
    if len({_leader(group).ranking for group in scored}) > 1 or best.higher_is_better is None:
        return "The runs have different tasks or metrics, so none is named the best."
    if len({frozenset(_folds_of(group)) for group in scored}) > 1:
        return "The runs were not scored on the same folds, so none is named the best."
    if not _are_scored_alike(scored):
        return "The runs were not scored on the same samples, so none is named the best."
    ties = sum(mean(_final_scores(group)) == mean(scores) for group in scored[1:])
    return (
        f"The {'highest' if best.higher_is_better else 'lowest'} {'mean ' * (len(scores) > 1)}"
        f"val {best.metric} is {_figure(mean(scores))}, from {_label(scored[0], keys)}"
        + (f" and {ties:,} more." if ties else ".")
    )


def _folds_of(group: Group) -> set[tuple[str, str]]:
    finished = (run for run in group if run.status == "finished")
    return {(run.settings.get(_FOLD, "0"), run.settings.get(_FOLDS, "null")) for run in finished}


def _are_scored_alike(groups: list[Group]) -> bool:
    """Fold by fold, as far as the runs tell."""
    first: dict[tuple[str, str], str] = {}
    return all(
        first.setdefault((run.settings.get(_FOLD, "0"), key), value) == value
        for group in groups
        for run in group
        if run.status == "finished"
        for key, value in run.scored_on.items()
    )


def _label(group: Group, keys: list[str]) -> str:
    """Its name, with the settings that tell it from the others if they are few."""
    run, is_folds = group[0], len(group) > 1
    keys = [key for key in keys if not (is_folds and key == _FOLD)]
    pairs = [f"{key}={run.settings[key]}" for key in keys if key in run.settings]
    if not pairs or len(keys) > MOST_PRINTED_SETTINGS:
        return f"the folds of {run.name}" if is_folds else run.name
    return " ".join(pairs) if is_folds else f"{run.name} ({' '.join(pairs)})"


def _fold_table(groups: list[Group], keys: list[str]) -> Table:
    rows = []
    for group in groups:
        if len(group) > 1 and (scores := _final_scores(group)):
            run, spread = _leader(group), stdev(scores) if len(scores) > 1 else None
            figures = map(_figure, (mean(scores), spread, min(scores), max(scores)))
            count = f"{len(scores)} of {run.settings[_FOLDS]}"
            rows.append([_label(group, keys), count, f"val {run.metric}", *figures])
    return rows and [["runs", "folds finished", "metric", "mean", "std", "min", "max"], *rows]


def _score_table(runs: Sequence[ComparedRun], scores: list[str]) -> Table:
    """Each run's own metric comes first, however many other scores there are."""
    own = _most_common(([f"val {r.metric}"] for r in runs if r.score is not None), MOST_SCORES)
    scores = list(dict.fromkeys([*own, *scores]))
    table = [["run", "status", *scores, "steps", "seconds", "peak MiB"]]
    for run in runs:
        amounts = (run.steps, run.seconds, run.peak_bytes and run.peak_bytes / MIB)
        row = [run.name, run.status.replace("_", " ")]
        row += [_figure(run.scores.get(name)) for name in scores]
        table.append(row + ["-" if each is None else f"{each:,.0f}" for each in amounts])
    return table


def _settings_table(runs: Sequence[ComparedRun], keys: list[str]) -> Table:
    """The longer side runs down the page."""
    rows = [[run.name, *_values(run, keys)] for run in runs if run.settings]
    if len(keys) > max(len(rows), MOST_PRINTED_SETTINGS):
        return [list(column) for column in zip(["setting", *keys], *rows, strict=True)]
    return [["run", *keys], *rows] if keys else []


def _values(run: ComparedRun, keys: list[str]) -> list[str]:
    return [run.settings.get(key, "-") for key in keys]


def _pictures(groups: list[Group], keys: list[str]) -> dict[str, bytes]:
    pictures = {}
    for kind, x_label in (("learning", "step"), ("memory", "seconds")):
        lines = [Line(_label(g, keys), [getattr(run, kind) for run in g]) for g in groups]
        if titles := _most_common((each for line in lines for each in line.curves), MOST_PANELS):
            pictures[kind] = overlay(lines, titles, x_label)
    return pictures


def _print(runs: Sequence[ComparedRun], keys: list[str], folds: Table, verdict: str) -> None:
    shown, few = runs[:MOST_PRINTED], keys if len(keys) <= MOST_PRINTED_SETTINGS else []
    settings = [few, *(_values(run, few) for run in shown)]
    scores = _score_table(shown, [])
    table = [[row[0], *values, *row[1:]] for row, values in zip(scores, settings, strict=True)]
    for each in filter(None, (table, folds[: MOST_PRINTED + 1])):
        cells = [[short(cell, 40) for cell in row] for row in each]
        log.info(tabulate(cells, "firstrow", disable_numparse=True) + "\n")
    if len(runs) > len(shown):
        log.info(f"The page has all {len(runs):,} runs.")
    if keys and not few:
        log.info(f"The page lists the {len(keys)} settings that differ.")
    if verdict:
        log.info(plain(verdict))


def _most_common(names: Iterable[Iterable[str]], most: int) -> list[str]:
    """In the order in which they first occur."""
    counts = Counter(name for some in names for name in some)
    kept = dict(counts.most_common(most))
    return [name for name in counts if name in kept]


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
