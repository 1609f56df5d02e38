"""Where the labels come from: a pattern, tables, the folders, or folders and tables together."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from leanloop.config import DataConfig, TaskKind
from leanloop.console import first_few, plain, progress_bar
from leanloop.errors import UserError
from leanloop.images import suggestions
from leanloop.images.labels import File, LabelReader
from leanloop.images.layout import Layout, Level, find_layout, split_in_path
from leanloop.images.notes import Notes, Tally
from leanloop.images.tables import beside, nearby
from leanloop.images.tables.columns import choose_columns
from leanloop.images.tables.join import CONFLICTING, SEVERAL, Joined
from leanloop.images.tables.names import Files
from leanloop.images.tables.table import Table, open_table


@dataclass
class Finder:
    """`base` and `tables` are known once `samples` has returned."""

    root: Level
    data: DataConfig
    kind: TaskKind
    notes: Notes
    tables: list[Table] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.base = self.root.path
        self._reader = LabelReader(self.kind, self.data.label_separator)

    def samples(self) -> Iterator[File]:
        if self.data.label_pattern:
            return self._by_pattern(re.compile(self.data.label_pattern))
        layout = find_layout(self.root)
        files_in = cache(lambda number: _list(layout.levels[number]))
        try:
            if self.data.labels:
                return self._by_named_tables(layout, files_in(0))
            return self._by_convention(layout, files_in)
        finally:
            if self.data.labels is None or isinstance(self.data.labels, str):
                suggestions.other_tables(
                    layout, self.tables, files_in, self.data, self.kind, self.notes
                )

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

    def _by_named_tables(self, layout: Layout, files: Files) -> Iterator[File]:
        opened = [
            open_table(Path(path), files, self.data, split) for split, path in self.data.tables
        ]
        first, *_ = tables = self._with_columns(opened, layout)
        # A lone table's name gives no split: one may well train on a test.csv.
        by_name = isinstance(self.data.labels, dict) or len(tables) > 1
        labels_training = (first.labels or first.others) and not (
            by_name and first.split in ("val", "test")
        )
        if layout.classes and not labels_training:
            return self._with_folders(layout, tables, is_asked=True)
        return self._by_tables(tables, by_name)

    def _by_convention(self, layout: Layout, files_in: Callable[[int], Files]) -> Iterator[File]:
        has_classes = len(layout.classes) > 1
        is_wanted = self.kind != "classification" or bool(self.data.label_columns)
        found = None if self.data.labels is False else nearby.find(layout, files_in, self.data)
        if not found:
            return self._by_folders(layout)
        self.base = found.level.path
        if found.replaces_folders or not has_classes or is_wanted:
            tables = self._with_columns(found.one_reading(), layout)
            if not has_classes or found.replaces_folders or tables[0].labels or tables[0].others:
                return self._by_tables(tables, by_name=len(tables) > 1)
        if self.data.group_column or self.data.split_column not in (None, False):
            return self._with_folders(layout, self._with_columns(found.one_reading(), layout))
        with suppress(UserError):  # a table that nobody has asked for cannot spoil the folders
            return self._with_folders(layout, self._with_columns(found.one_reading(), layout))
        return self._by_folders(layout)

    def _with_columns(self, tables: list[Table], layout: Layout) -> list[Table]:
        """A table that labels training images comes first, and the others follow its columns."""
        first, *rest = sorted(tables, key=lambda t: ("", "train", "val", "test").index(t.split))
        choose_columns(first, self.data, self.kind, layout.classes)
        return [
            first,
            *(choose_columns(t, self.data, self.kind, layout.classes, first) for t in rest),
        ]

    def _by_folders(self, layout: Layout) -> Iterator[File]:
        self.base, self.tables = layout.base, []
        self._describe_folders(layout, layout.unsorted)
        labels = {each.label: self._label(each.label, each.path) for each in layout.class_folders}
        if several := [name for name, label in labels.items() if not label]:
            raise UserError(f"{first_few(several)} give no single label. See task=multilabel.")
        files = layout.files(self.notes.warnings)
        if all(name == label for name, label in labels.items()):
            return files
        return ((path, labels[name], split, group) for path, name, split, group in files)

    def _describe_folders(self, layout: Layout, unsorted: dict[str, str]) -> None:
        if layout.masks:
            suggestions.exclude(
                f"If {layout.masks}/ holds masks", layout.masks, self.data, self.notes
            )
        if layout.problem or "val" in unsorted:
            raise layout.problem or UserError(unsorted["val"])
        self.notes.labels_from = "the folders' names"
        if any(folder.split for folder in layout.class_folders):
            self.notes.split_from.append("the folders' names")
        self._say_where(layout.base)
        self.notes.warnings += [*layout.warnings, *unsorted.values()]

    def _with_folders(
        self, layout: Layout, tables: list[Table], is_asked: bool = False
    ) -> Iterator[File]:
        joined = Joined(tables, "classification", None, by_name=True)
        survey = beside.Survey(layout, self.base, joined)
        if not is_asked and survey.cuts_across() and beside.is_plainly_labelled(tables[0]):
            self.notes.suggest(
                f"The labels of {tables[0].path.name} cut across the folders, so the table wins. "
                "If the folders are the classes",
                {"data.labels": False},
            )
            return self._by_tables(tables, by_name=len(tables) > 1)
        is_asked = is_asked or self.data.split_column not in (None, False)
        takes_split = is_asked or (survey.adds_a_split() and self.data.split_column is None)
        added = survey.added_splits()
        if survey.renaming or not tables[0].labels:
            suggestions.groups_and_splits(tables[0], self.data, self.notes)
        if not (takes_split or added or self.data.group_column):
            self.notes.agreeing += [table.path for table in tables if survey.renaming]
            return self._by_folders(layout)
        self.tables = tables
        self._describe_folders(layout, {k: v for k, v in layout.unsorted.items() if k not in added})
        if added:
            self.notes.labels_from += f", and {_names(tables)} for {' and '.join(sorted(added))}"
            self.notes.warnings += [
                f"The {split} images are not in class folders, so {_names(tables)} labels them."
                for split in sorted(added & layout.unsorted.keys())
            ]
        self._describe_tables(joined, gives_split=takes_split)
        return (
            file._replace(label=self._label(file.label, file.path))
            for file in survey.samples(takes_split, self.notes.warnings)
        )

    def _by_tables(self, tables: list[Table], by_name: bool) -> Iterator[File]:
        self.tables, first = tables, tables[0]
        suggestions.other_columns(first, self.data, self.kind, self.notes)
        suggestions.groups_and_splits(first, self.data, self.notes)
        if not first.labels:
            what = "targets" if self.kind == "regression" else "labels"
            raise UserError(
                f"Which column of {first.path.name} holds the {what}? Set data.label_column."
            )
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
        if self.kind == "classification" and problems.counts.keys() & {SEVERAL, CONFLICTING}:
            self.notes.suggest("If an image may have several labels", {"task": "multilabel"})

    def _describe_tables(self, joined: Joined, gives_split: bool) -> None:
        notes, name = self.notes, _names(joined.tables)
        for table in joined.tables:
            if table.dialect.sheet:
                notes.warnings.append(
                    f"Of {table.path.name}, only the sheet {table.dialect.sheet!r} is read."
                )
            suggestions.encoding(table, self.data, notes)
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
    return Files(progress_bar("Listing", level.images(), unit=" files"))


def _names(tables: list[Table]) -> str:
    return first_few([table.name for table in tables])
