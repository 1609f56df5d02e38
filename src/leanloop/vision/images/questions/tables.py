"""Tables that the reader does not follow, and that may give other labels, and rows in doubt."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.console import first_few, plain
from leanloop.vision.images.layout import Layout
from leanloop.vision.images.notes import Notes, Reading, Tally, Unclear, as_is
from leanloop.vision.images.questions.columns import column_readings
from leanloop.vision.images.tables.beside import Survey, is_plainly_labelled
from leanloop.vision.images.tables.columns import is_label_heading
from leanloop.vision.images.tables.join import CONFLICTING, LONG, MISSING, SEVERAL, Joined
from leanloop.vision.images.tables.nearby import Nearby
from leanloop.vision.images.tables.table import Table, cell
from leanloop.vision.images.words import are_batches

FEW = 0.02  # of the rows: no more than slips of the hand would account for


@dataclass
class Surroundings:
    root: Path
    used: list[Table]
    unused: list[Nearby]
    data: DataConfig

    def name(self, path: Path) -> str:
        """As `data.labels` takes it."""
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def with_tables(self, *tables: Table) -> dict[str, Any]:
        """The setting that reads these beside those in use."""
        names = [self.name(table.path) for table in (*self.used, *tables)]
        splits = [table.split for table in (*self.used, *tables)]
        if not self.used and all(splits) and len(set(splits)) == len(splits):
            return {"data.labels": dict(zip(splits, names, strict=True))}
        return {"data.labels": names if len(names) > 1 else names[0]}

    @property
    def tables(self) -> list[Table]:
        return [each.table for each in self.unused if each.table]


def ask_about_labels(
    tables: list[Table], survey: Survey, layout: Layout, data: DataConfig, wins: bool = False
) -> bool:
    """Returns whether the labels are the tables', and not the class folders'.

    `wins` says that they would be, but for this question.
    """
    first, root = tables[0], layout.levels[0].path
    is_plain, are_no_classes = wins or is_plainly_labelled(first), are_batches(layout.classes)
    wins = wins or (is_plain and survey.cuts_across())
    if "labels" in data.as_is:
        return wins
    if is_plain and are_no_classes and survey.labels_all and survey.disagrees():
        return True
    names = [table.path.relative_to(root).as_posix() for table in tables]
    named = {"data.labels": names if len(names) > 1 else names[0]}
    readings = []
    is_headed = any(is_label_heading(cell(first.headings, n)) for n in first.labels)
    if (is_plain or is_headed or are_no_classes) and survey.disagrees():
        readings.append(Reading(f"If {first_few(names)} gives the labels", named))
    elif not first.labels:
        headed = [n for n in first.others if is_label_heading(cell(first.headings, n))]
        doubted = first if are_no_classes else replace(first, others=headed)
        columns = column_readings(doubted, "classification")
        readings += [Reading(condition, named | settings) for condition, settings in columns]
    if readings:
        folders = {"data.labels": False} if wins else as_is(data, "labels")
        raise Unclear(
            f"{first_few(names)} labels the images otherwise than their folders do: "
            f"{first_few(sorted(layout.classes))}.",
            *readings[:5],
            Reading("If the folders are the classes", folders),
        )
    return False


def ask_about_rows(joined: Joined, problems: Tally, data: DataConfig, kind: TaskKind) -> None:
    """`problems` are those of the images, where `joined` has those of the rows."""
    name, rules = first_few([table.name for table in joined.tables]), data.as_is
    missing, negatives = joined.problems.counts[MISSING], joined.negatives
    if missing > joined.rows and "missing_files" not in rules:
        raise Unclear(
            f"{name}: {joined.problems.sentence(MISSING)} Only {joined.rows:,} name one, so some "
            "of the data may not have been downloaded or unpacked.",
            Reading("To go on with the images that are here", as_is(data, "missing_files")),
        )
    is_delimited = joined.tables[0].dialect.delimiter  # a sheet's cells cannot run into each other
    if joined.problems.counts[LONG] and is_delimited and "long_rows" not in rules:
        raise Unclear(
            f"{name}: {joined.problems.sentence(LONG)} Quote any cell that holds the delimiter.",
            Reading("If those are only remarks", as_is(data, "long_rows")),
        )
    several = max(SEVERAL, CONFLICTING, key=problems.counts.__getitem__)
    are_many = problems.counts[several] > max(1, FEW * joined.rows)
    if are_many and kind == "classification" and "joined_labels" not in rules:
        raise Unclear(
            f"{name}: {problems.sentence(several)}",
            Reading("If an image may have several labels", {"task": "multilabel"}),
            Reading("To leave them out", as_is(data, "joined_labels")),
        )
    doubtful = sorted((text for text in negatives if text[:1] in ("", "-")), reverse=True)
    if kind == "multilabel" and data.na_values is None and doubtful and len(negatives) > 1:

        def shown(cells: list[str]) -> str:
            return " or ".join(text or "a blank" for text in cells)

        choices = [doubtful[:1], doubtful][: len(doubtful)]
        raise Unclear(
            f"{name} has {shown(doubtful)} in its columns of classes, which may not mean absent.",
            *(
                Reading(f"If {shown(each)} means not known", {"data.na_values": each})
                for each in choices
            ),
            Reading("If that means absent", {"data.na_values": []}),
        )


def suggest_tables(around: Surroundings, kind: TaskKind, notes: Notes) -> None:
    for table in () if around.data.labels else around.tables:
        name = around.name(table.path)
        choices = [Reading(f"If {plain(name)} gives the labels", {})] * bool(table.labels)
        for condition, settings in [*choices, *column_readings(table, kind)][:2]:
            notes.suggest(condition, {"data.labels": name} | settings)
