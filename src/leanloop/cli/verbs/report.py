"""leanloop report: rebuild a run's report.html, or compare several runs on one page."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from leanloop.cli.sweep.ledger import Ledger
from leanloop.config.schema import Config
from leanloop.memory.bounds import despite_the_bound
from leanloop.run.guard import Guard, guarded
from leanloop.run.report import write_report
from leanloop.run.report_comparison import write_comparison
from leanloop.run.run_dir import choose_run_dir
from leanloop.store.files import read_json
from leanloop.system.console import first_few, log
from leanloop.system.errors import UserError

if TYPE_CHECKING:
    from leanloop.training.recipe import Recipe

DEEPEST = 4  # levels of folders to search, since a data set may lie beside the runs
_USAGE = (
    "Name a run, which is a directory with a memory.jsonl, or several, or a sweep: "
    "leanloop report RUN [RUN ...]"
)


def main(cfg: Config, recipe: "Recipe", guard: Guard) -> None:
    if not cfg.run_dir:
        raise UserError(f"report needs a run. {_USAGE}")
    _report([Path(cfg.run_dir)], None)


def report_on_named(names: Sequence[str], cfg: Config) -> None:
    """Beside runs that are named, `run_dir` says where the page goes."""
    memory = cfg.memory
    with guarded(memory.limit, "report", memory.fit != "off", memory.probe):
        despite_the_bound(lambda: _report([*map(Path, names)], cfg.run_dir))


def _report(named: list[Path], chosen: str | None) -> None:
    folders = _distinct([path for path in named if path.is_dir()])  # SWEEP/* names files as well
    is_alone = len(_distinct([*folders, Path(chosen)] if chosen else folders)) == 1
    if folders and is_alone and _has_own_report(folders[0]):
        write_report(folders[0])
        return
    found = {folder: list(_runs_in(folder, DEEPEST)) for folder in folders}
    runs = _distinct([run for some in found.values() for run in some])
    if not runs:
        raise UserError(f"There is no run in {first_few([*map(str, named)])}. {_USAGE}")
    if empty := [folder.name for folder in folders if not found[folder]]:
        log.info(f"These hold no run, and are left out: {first_few(empty)}")
    if len(named) == 1 and not _is_run(named[0]):
        chosen = chosen or str(named[0])
    if chosen and (_is_run(Path(chosen)) or _has_own_report(Path(chosen))):
        raise UserError(
            f"The comparison would replace the report of the run in {chosen}. To compare that run "
            "too, name it without run_dir=. Otherwise choose another run_dir."
        )
    write_comparison(runs, choose_run_dir(chosen, "report"))


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if _is_run(folder):
        yield folder
        return
    children: set[Path] = set()
    with suppress(OSError), os.scandir(folder) as entries:
        children = {Path(e) for e in entries if depth and e.is_dir() and not e.name.startswith(".")}
    # A job that failed before it could write anything must not vanish from its sweep's page.
    jobs = {folder / entry.run_dir for entry in Ledger(folder, "").entries() if entry.exit_status}
    for child in sorted(children | jobs, key=_numbers_in_order):
        yield from [child] if child in jobs else _runs_in(child, depth - 1)


def _is_run(folder: Path) -> bool:
    """One that ran out of memory while it started has only a summary."""
    has_log = os.path.exists(folder / "memory.jsonl")
    return has_log or {"format_version", "status"} <= read_json(folder / "summary.json").keys()


def _has_own_report(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in ("memory.jsonl", "evaluation.json"))


def _distinct(folders: list[Path]) -> list[Path]:
    first_names: dict[str, Path] = {}
    for folder in folders:
        first_names.setdefault(os.path.realpath(folder), folder)
    return list(first_names.values())


def _numbers_in_order(folder: Path) -> str:
    """So that job 2 comes before job 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), folder.name)
