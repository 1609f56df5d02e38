"""Where the labels come from: a pattern, tables, the folders, or folders and tables together."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.console import first_few, plain, progress_bar
from leanloop.system.errors import UserError
from leanloop.vision.images.labels import File, LabelReader
from leanloop.vision.images.layout import Layout, Level, find_layout
from leanloop.vision.images.notes import Notes, Tally
from leanloop.vision.images.questions import columns as column_questions
from leanloop.vision.images.questions import tables as table_questions
from leanloop.vision.images.questions.paths import excluding
from leanloop.vision.images.tables import beside, nearby
from leanloop.vision.images.tables.columns import choose_columns, find_group
from leanloop.vision.images.tables.join import Joined
from leanloop.vision.images.tables.names import Files
from leanloop.vision.images.tables.table import Table, open_table
from leanloop.vision.images.words import split_in_path


@dataclass
class Finder:
    """`base`, `tables` and `from_folders` are known once `samples` has returned."""

    root: Level
    data: DataConfig
    kind: TaskKind
    notes: Notes
    tables: list[Table] = field(default_factory=list)
    from_folders: bool = False

    def __post_init__(self) -> None:
        self.base = self.root.path
        self._reader = LabelReader(self.kind, self.data.label_separator)
        self._files_in = cache(lambda number: _list(self.layout.levels[number]))
        self._compared: list[Path] = []  # tables that were set against the class folders

    @cached_property
    def layout(self) -> Layout:
        return find_layout(self.root, self.data)

    def samples(self) -> Iterator[File]:
        if self.data.label_pattern:
            return self._by_pattern(re.compile(self.data.label_pattern))
        return self._by_named_tables() if self.data.labels else self._by_convention()

    def surroundings(self) -> table_questions.Surroundings:
        taken = [table.path for table in self.tables]
        unused = nearby.unused(self.layout, taken, self._files_in, self.data, self.kind)
        return table_questions.Surroundings(self.root.path, self.tables, [*unused], self.data)

    def compare_with_folders(self, tables: list[Table]) -> None:
        """Ask if one of these, which are not followed, labels the images otherwise."""
        for table in tables if self.from_folders and self.data.labels is None else ():
            if table.path not in self._compared and self.kind == "classification":
                with suppress(UserError):
                    survey = self._survey([table])
                    table_questions.ask_about_labels([table], survey, self.layout, self.data)

    def _by_pattern(self, pattern: re.Pattern[str]) -> Iterator[File]:
        self.notes.labels_from, problems = "data.label_pattern", Tally()
        for path in self.root.images():
            match = pattern.search(path)
            found = match and (match.groupdict().get("label") or match[min(1, pattern.groups)])
            if label := self._label(found or "", path):
                yield path, label, self._split_of_folder(path.rpartition("/")[0]), ""
            else:
                problems.add(
                    "images get no single label from data.label_pattern and are left out", path
                )
        self.notes.warnings += problems.sentences()

    def _by_named_tables(self) -> Iterator[File]:
        files, named = self._files_in(0), self.data.tables
        opened = [open_table(Path(path), files, self.data, split) for split, path in named]
        first, *_ = tables = self._with_columns(opened)
        # A lone table's name gives no split: one may well train on a test.csv.
        by_name = isinstance(self.data.labels, dict) or len(tables) > 1
        labels_training = (first.labels or first.others) and not (
            by_name and first.split in ("val", "test")
        )
        if self.layout.classes and not labels_training:
            return self._with_folders(tables, self._survey(tables), is_asked=True)
        return self._by_tables(tables, by_name)

    def _by_convention(self) -> Iterator[File]:
        layout, data = self.layout, self.data
        found = None if data.labels is False else nearby.find(layout, self._files_in, data)
        if not found:
            return self._by_folders()
        self.base = found.level.path
        has_classes = len(layout.classes) > 1
        is_wanted = self.kind != "classification" or bool(data.label_columns)
        if found.replaces_folders or not has_classes or is_wanted:
            tables = self._with_columns(found.one_reading())
            if has_classes and not is_wanted and tables[0].labels:
                table_questions.ask_about_labels(tables, self._survey(tables), layout, data, True)
            if not has_classes or found.replaces_folders or tables[0].labels or tables[0].others:
                return self._by_tables(tables, by_name=len(tables) > 1)
        try:
            tables = self._with_columns(found.one_reading())
            survey = self._survey(tables)
            if table_questions.ask_about_labels(tables, survey, layout, data):
                return self._by_tables(tables, by_name=len(tables) > 1)
            return self._with_folders(tables, survey)
        except UserError:  # a table that nobody has asked for cannot spoil the folders
            if data.group_column or data.split_column not in (None, False):
                raise
        return self._by_folders()

    def _with_columns(self, tables: list[Table]) -> list[Table]:
        """A table that labels training images comes first, and the others follow its columns."""
        first, *rest = sorted(tables, key=lambda t: ("", "train", "val", "test").index(t.split))
        data, classes = self.data, self.layout.classes
        choose_columns(first, data, self.kind, classes)
        column_questions.suggest_splits(first, data, self.notes)
        if data.group_column is None:
            first.group = find_group(first, 0 if first.labels else len(classes), self.kind)
            first.others = [n for n in first.others if n != first.group]
        return [first, *(choose_columns(table, data, self.kind, classes, first) for table in rest)]

    def _survey(self, tables: list[Table]) -> beside.Survey:
        self._compared += [table.path for table in tables]
        return beside.Survey(self.layout, Joined(tables, "classification", None, by_name=True))

    def _by_folders(self) -> Iterator[File]:
        layout = self.layout
        self.base, self.tables = layout.base, []
        self._describe_folders(layout.unsorted)
        labels = {each.label: self._label(each.label, each.path) for each in layout.class_folders}
        if several := [name for name, label in labels.items() if not label]:
            raise UserError(f"{first_few(several)} give no single label. See task=multilabel.")
        files = layout.files(self.notes.warnings)
        if all(name == label for name, label in labels.items()):
            return files
        return ((path, labels[name], split, group) for path, name, split, group in files)

    def _describe_folders(self, unsorted: dict[str, str]) -> None:
        layout, self.from_folders = self.layout, True
        if layout.masks:
            self.notes.suggest(
                f"If {layout.masks}/ holds masks", excluding(self.data, layout.masks)
            )
        if layout.problem or "val" in unsorted:
            raise layout.problem or UserError(unsorted["val"])
        self.notes.labels_from = "the folders' names"
        if any(folder.split for folder in layout.class_folders):
            self.notes.split_from.append("the folders' names")
        self._say_where(layout.base)
        self.notes.warnings += [*layout.warnings, *unsorted.values()]

    def _with_folders(
        self, tables: list[Table], survey: beside.Survey, is_asked: bool = False
    ) -> Iterator[File]:
        layout, added = self.layout, survey.added_splits()
        is_asked = is_asked or self.data.split_column not in (None, False)
        takes_split = is_asked or (survey.adds_a_split() and self.data.split_column is None)
        if not (takes_split or added or tables[0].group is not None):
            return self._by_folders()
        self.tables = tables
        self._describe_folders({k: v for k, v in layout.unsorted.items() if k not in added})
        if added:
            self.notes.labels_from += f", and {_names(tables)} for {' and '.join(sorted(added))}"
            self.notes.warnings += [
                f"The {split} images are not in class folders, so {_names(tables)} labels them."
                for split in sorted(added & layout.unsorted.keys())
            ]
        self._describe_tables(survey.joined, gives_split=takes_split)
        return (
            file._replace(label=self._label(file.label, file.path))
            for file in survey.samples(takes_split, self.notes.warnings)
        )

    def _by_tables(self, tables: list[Table], by_name: bool) -> Iterator[File]:
        self.tables, first = tables, tables[0]
        column_questions.suggest_columns(first, self.data, self.kind, self.notes)
        if not first.labels:
            what = "targets" if self.kind == "regression" else "labels"
            raise UserError(
                f"Which column of {first.path.name} holds the {what}? Set data.label_column."
            )
        column_questions.ask_about_label_columns(first, self.data, self.kind)
        labelling = _names([table for table in tables if table.labels])
        columns = first_few([repr(first.heading(n)) for n in first.labels], 3)
        self.notes.labels_from = f"column{'s' * (len(first.labels) > 1)} {columns} of {labelling}"
        self._say_where(self.base)
        joined = Joined(tables, self.kind, self.data.label_separator, by_name)
        self._describe_tables(joined, gives_split=True)
        return self._labelled(joined)

    def _labelled(self, joined: Joined) -> Iterator[File]:
        problems, name = Tally(), _names(joined.tables)
        split_of = lru_cache(self._split_of_folder)
        for path, entry in joined:
            if not entry or entry.label is None:
                problem = entry and entry.problem
                problems.add(problem or beside.UNLABELLED, path)
            elif joined.lists_training and not (entry.split or split_in_path(path)[1]):
                problems.add(beside.UNLISTED, path)
            else:
                split = entry.split or split_of(path.rpartition("/")[0])
                yield path, entry.label, split, entry.group
        self.notes.warnings += [f"{name}: {sentence}" for sentence in problems.sentences()]
        table_questions.ask_about_rows(joined, problems, self.data, self.kind)

    def _describe_tables(self, joined: Joined, gives_split: bool) -> None:
        notes, name = self.notes, _names(joined.tables)
        for table in joined.tables:
            if table.dialect.sheet:
                notes.warnings.append(
                    f"Of {table.path.name}, only the sheet {table.dialect.sheet!r} is read."
                )
            column_questions.ask_about_encoding(table, self.data, notes)
            if table.group is not None:
                notes.grouped_by = repr(table.heading(table.group))
            if gives_split and table.split_column is not None:
                column = table.heading(table.split_column)
                notes.split_from.append(f"column {column!r} of {plain(table.path.name)}")
        if gives_split and joined.by_name and any(table.split for table in joined.tables):
            notes.split_from.append(_names([table for table in joined.tables if table.split]))
        notes.warnings += joined.warnings + [f"{name}: {s}" for s in joined.problems.sentences()]

    def _split_of_folder(self, folders: str) -> str:
        folder, split = split_in_path(f"{folders}/")
        if split and (source := f"the folder {plain(folder)}/") not in self.notes.split_from:
            self.notes.split_from.append(source)
        return split

    def _label(self, text: str, path: str) -> str:
        """From a folder's name or a part of a path. "" if that gives none, or too many."""
        try:
            values = self._reader.values([text])
        except ValueError as error:
            raise UserError(
                f"{plain(path)}: {error}, which task=regression needs. Name a table with "
                "data.labels, or set data.label_pattern."
            ) from None
        is_usable = len(values) == 1 or (len(values) > 1 and self.kind == "multilabel")
        return self._reader.text(values) if is_usable else ""

    def _say_where(self, base: Path) -> None:
        if base != self.root.path:
            inside = base.relative_to(self.root.path)
            self.notes.warnings.append(f"The data is read from inside {inside}/.")


def _list(level: Level) -> Files:
    return Files(level.path, progress_bar("Listing", level.images(), unit=" files"))


def _names(tables: list[Table]) -> str:
    return first_few([table.name for table in tables])
