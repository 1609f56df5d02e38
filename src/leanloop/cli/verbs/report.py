"""leanloop report: rebuild a run's report.html."""

from pathlib import Path

from leanloop.config.overrides import load_config
from leanloop.run.report import write_report
from leanloop.system.errors import UserError
from leanloop.training.recipe import Recipe


def main(overrides: list[str], recipe: Recipe) -> None:
    run_dir = load_config(*overrides).run_dir
    records = ("memory.jsonl", "evaluation.json")
    if not run_dir or not any(Path(run_dir, name).exists() for name in records):
        raise UserError("report needs run_dir=RUN, a directory with a memory.jsonl.")
    write_report(Path(run_dir))
