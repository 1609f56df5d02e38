"""leanloop evaluate: how good a checkpoint is, class by class, and where it goes wrong."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tabulate import tabulate

from leanloop.cli.verbs.labelled import labelled_samples
from leanloop.cli.verbs.scoring import Scored, Worst, classification, multilabel, regression
from leanloop.cli.verbs.trained import Trained, load_trained
from leanloop.config.schema import Config
from leanloop.data.source import Source
from leanloop.run.guard import Guard
from leanloop.run.report import PLOTS, write_report
from leanloop.run.run_dir import choose_run_dir
from leanloop.store.files import write_bytes, write_json
from leanloop.store.outputs import refuse_foreign
from leanloop.system.console import log, plain
from leanloop.system.errors import UserError
from leanloop.system.masking import scrubbed
from leanloop.training.recipe import Recipe
from leanloop.vision.images.folder import ImageFiles


def main(cfg: Config, recipe: Recipe, guard: Guard) -> None:
    trained = load_trained(cfg, recipe)
    split, source = labelled_samples(trained)
    out = choose_run_dir(trained.cfg.run_dir, "evaluate")
    _refuse_foreign_files(out, trained.kind)
    batches = _scored(trained, split, source, guard, out / "evaluate_skipped.csv")
    worst = Worst(lambda n: source.index[n][0] if isinstance(source, ImageFiles) else f"sample {n}")
    if trained.kind == "regression":
        std = trained.saved["task"]["std"]
        scores, plot, verdict = regression.score(batches, trained.classes, worst, std)
    else:
        score = multilabel.score if trained.kind == "multilabel" else classification.score
        scores, plot, verdict = score(batches, trained.classes, worst)
    pictures = {f"{PLOTS[trained.kind]}.png": plot, "mistakes.png": worst.sheet(scores["mistakes"])}
    result = {
        "checkpoint": scrubbed(str(trained.path)),
        "step": trained.saved["step"],
        "data": trained.cfg.data.root and scrubbed(trained.cfg.data.root),
        "split": split,
        "skipped": len(source) - scores["samples"],
        "task": trained.kind,
        **scores,
    }
    _write(out, result, pictures)
    run = trained.path.parent.parent
    is_own_data = trained.cfg.data.root == trained.saved["data"]["root"]
    if trained.cfg.data.datasets and not trained.has_own_datasets:
        log.warning("data.datasets is not what the run had, so the run's own report is left alone.")
        is_own_data = False
    if is_own_data and run != out and (run / "memory.jsonl").exists():
        with suppress(OSError, UserError):  # the results are in `out` already
            _refuse_foreign_files(run, trained.kind)
            _write(run, result, pictures)
    _print(result, verdict)


def _scored(
    trained: Trained, split: str, source: Source, guard: Guard, skipped_list: Path
) -> Iterator[Scored]:
    batch, split = None, "val" if split == "val" else "test"
    for batch, logits in trained.logits(source, split, guard, skipped_list):
        if not isinstance(batch.data, list | tuple):
            raise UserError("evaluate needs samples of (input, label). Set data.fields=[A,B].")
        yield Scored(batch.indices, batch.data[0], batch.data[1], logits, trained.answers(logits))
    if batch is None:
        raise UserError("None of the images can be read. Run leanloop check on the folder.")


def _refuse_foreign_files(folder: Path, kind: str) -> None:
    refuse_foreign(folder, "evaluation.json", f"{PLOTS[kind]}.png", "mistakes.png", "report.html")


def _write(folder: Path, result: dict[str, Any], pictures: dict[str, bytes]) -> None:
    write_json(folder / "evaluation.json", result)
    for name, content in pictures.items():
        write_bytes(folder / name, content)
    write_report(folder)


def _print(result: dict[str, Any], verdict: str) -> None:
    key, name = ("target", "targets") if "targets" in result else ("class", "classes")
    rows = [row | {key: plain(row[key])} for row in result[name]]
    log.info(tabulate(rows, "keys", floatfmt=".3f", missingval="-", disable_numparse=[0]))
    log.info(
        f"\n{verdict}, on {result['samples']:,} images (evaluate.split={result['split']}); "
        f"{result['skipped']:,} unreadable left out."
    )
