"""leanloop report: rebuild a run's report.html."""

from pathlib import Path

from leanloop.config.schema import Config
from leanloop.run.guard import Guard
from leanloop.run.report import write_report
from leanloop.system.errors import UserError
from leanloop.training.recipe import Recipe


def main(cfg: Config, recipe: Recipe, guard: Guard) -> None:
    run_dir = cfg.run_dir
    records = ("memory.jsonl", "evaluation.json")
    if not run_dir or not any(Path(run_dir, name).exists() for name in records):
        raise UserError("report needs run_dir=RUN, a directory with a memory.jsonl.")
    write_report(Path(run_dir))
