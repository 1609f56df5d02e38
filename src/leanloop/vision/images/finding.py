"""Where the labels come from: a pattern, tables, the folders, or folders and tables together."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.addresses import as_path
from leanloop.system.console import first_few, plain
from leanloop.system.errors import UserError
from leanloop.vision.images.labels import File, LabelReader
from leanloop.vision.images.layout import find_layout
from leanloop.vision.images.notes import Notes, Tally, excluding
from leanloop.vision.images.pattern import Backtracks, labels_in
from leanloop.vision.images.questions import tables as questions
from leanloop.vision.images.tables.beside import UNLABELLED, UNLISTED, Survey
from leanloop.vision.images.tables.columns import choose_columns, find_group
from leanloop.vision.images.tables.join import Joined
from leanloop.vision.images.tables.limits import PastLimit
from leanloop.vision.images.tables.nearby import Nearby, one_reading
from leanloop.vision.images.tables.table import Table, open_table
from leanloop.vision.images.walk import Folder
from leanloop.vision.images.words import SPLITS, split_folder, split_named


class Finder:
    """`base`, `nearby.used` and `from_folders` are known once `samples` has returned."""

    def __init__(self, root: Folder, data: DataConfig, kind: TaskKind, notes: Notes) -> None:
        self.root, self.data, self.kind, self.notes = root, data, kind, notes
        self.base, self.from_folders = root.path, False
        self.layout = find_layout(root, data)
        self.nearby = Nearby(self.layout, data)
        self._reader = LabelReader(kind, data.label_separator)
        self._split_of = lru_cache(self._split_of_folder)
        self._compared: list[Path] = []  # tables that were set against the class folders

    def samples(self) -> Iterator[File]:
        if self.data.label_pattern:
            return self._by_pattern(self.data.label_pattern)
        if self.data.labels is False:
            return self._by_folders()
        return self._by_named_tables() if self.data.labels else self._by_convention()

    def ask_about_spare_tables(self) -> None:
        """Whether one that is not followed labels the images otherwise than their folders."""
        if self.from_folders and self.data.labels is None and self.kind == "classification":
            for table in (each for each in self.nearby.spare if each.path not in self._compared):
                with suppress(UserError):
                    questions.ask_about_labels(self._survey([table]), self.nearby)

    def _by_pattern(self, pattern: str) -> Iterator[File]:
        self.notes.labels_from, problems = "data.label_pattern", Tally()
        for path, found in self._matches(pattern):
            if label := self._label(found, path):
                yield path, label, self._split_of(path.rpartition("/")[0]), ""
            else:
                problems.add("images get no single label from the pattern and are left out", path)
        self.notes.warnings += problems.sentences()

    def _matches(self, pattern: str) -> Iterator[tuple[str, str]]:
        try:
            yield from labels_in(self.root.images(), pattern)
        except Backtracks:
            raise UserError(
                f"data.label_pattern={plain(pattern)} takes seconds to match a few paths. Remove "
                "any repeat inside a repeat: write (a+) for (a+)+."
            ) from None

    def _by_named_tables(self) -> Iterator[File]:
        files, named = self.nearby.files_in(self.root), self.data.tables
        opened = [open_table(as_path(path), files, self.data, split) for split, path in named]
        first, *_ = tables = self._with_columns(opened)
        is_for_scoring = self._named_for_splits(tables) and first.split in ("val", "test")
        if self.layout.classes and (is_for_scoring or not (first.labels or first.others)):
            return self._with_folders(self._survey(tables), is_asked=True)
        return self._by_tables(tables)

    def _by_convention(self) -> Iterator[File]:
        found, replaces_folders = self.nearby.find()
        if not found:
            return self._by_folders()
        self.base, has_classes = found[0].files.base, len(self.layout.classes) > 1
        is_wanted = self.kind != "classification" or bool(self.data.label_columns)
        if replaces_folders or not has_classes or is_wanted:
            tables = self._with_columns(found if replaces_folders else one_reading(found))
            if has_classes and not is_wanted and tables[0].labels:
                questions.ask_about_labels(self._survey(tables), self.nearby, wins=True)
            if not has_classes or replaces_folders or tables[0].labels or tables[0].others:
                return self._by_tables(tables)
        try:
            tables = self._with_columns(one_reading(found))
            if questions.ask_about_labels(survey := self._survey(tables), self.nearby):
                return self._by_tables(tables)
            return self._with_folders(survey, is_asked=bool(self.data.split_column))
        except UserError as error:  # a table that nobody has asked for cannot spoil the folders
            if self.data.group_column or self.data.split_column or isinstance(error, PastLimit):
                raise
        return self._by_folders()

    def _with_columns(self, tables: list[Table]) -> list[Table]:
        """A table that labels training images comes first, and the others follow its columns."""
        first, *rest = sorted(tables, key=lambda table: ("", *SPLITS).index(table.split))
        classes = self.layout.classes
        choose_columns(first, self.kind, classes)
        questions.suggest_splits(first, self.notes)
        if self.data.group_column is None:
            first.group = find_group(first, 0 if first.labels else len(classes), self.kind)
            first.others = [n for n in first.others if n != first.group]
        return [first, *(choose_columns(table, self.kind, classes, first) for table in rest)]

    def _named_for_splits(self, tables: list[Table]) -> bool:
        """A lone table's name gives no split: one may well train on a test.csv."""
        return isinstance(self.data.labels, dict) or len(tables) > 1

    def _survey(self, tables: list[Table]) -> Survey:
        self._compared += [table.path for table in tables]
        return Survey(self.layout, Joined(tables, LabelReader("classification"), by_name=True))

    def _by_folders(self) -> Iterator[File]:
        layout = self.layout
        self.base, self.nearby.used = layout.base, []
        self._describe_folders(layout.unsorted)
        labels = {each.label: self._label(each.label, each.path) for each in layout.class_folders}
        if several := [name for name, label in labels.items() if not label]:
            raise UserError(f"{first_few(several)} give no single label. See task=multilabel.")
        files = layout.files(self.notes.warnings)
        return ((path, labels[name], split, "") for path, name, split, _ in files)

    def _with_folders(self, survey: Survey, is_asked: bool) -> Iterator[File]:
        """The folders give the labels, and the tables splits or groups."""
        tables, added = survey.joined.tables, survey.added_splits()
        takes_split = is_asked or (survey.adds_a_split() and self.data.split_column is None)
        if not (takes_split or added or tables[0].group is not None):
            return self._by_folders()
        self.nearby.used = tables
        self._describe_folders({k: v for k, v in self.layout.unsorted.items() if k not in added})
        if splits := " and ".join(sorted(added)):
            self.notes.labels_from += f", and {survey.joined.name} for {splits}"
            self.notes.warnings.append(
                f"The {splits} images are not in class folders, so {survey.joined.name} labels them."
            )
        self._describe_tables(survey.joined, gives_split=takes_split)
        files = survey.samples(takes_split, self.notes.warnings)
        return ((path, self._label(name, path), split, group) for path, name, split, group in files)

    def _by_tables(self, tables: list[Table]) -> Iterator[File]:
        self.nearby.used, first = tables, tables[0]
        questions.ask_about_columns(first, self.kind, self.notes)
        labelling = first_few([table.name for table in tables if table.labels])
        columns = first_few([repr(first.heading(n)) for n in first.labels], 3)
        self.notes.labels_from = f"column{'s' * (len(first.labels) > 1)} {columns} of {labelling}"
        self._say_where(self.base)
        joined = Joined(tables, self._reader, self._named_for_splits(tables))
        self._describe_tables(joined, gives_split=True)
        return self._labelled(joined)

    def _labelled(self, joined: Joined) -> Iterator[File]:
        problems = Tally()
        for path, entry in joined:
            if not entry or entry.label is None:
                problems.add((entry and entry.problem) or UNLABELLED, path)
            elif joined.lists_training and not (entry.split or split_folder(path)):
                problems.add(UNLISTED, path)
            else:
                split = entry.split or self._split_of(path.rpartition("/")[0])
                yield path, entry.label, split, entry.group
        self.notes.warnings += [f"{joined.name}: {each}" for each in problems.sentences()]
        questions.ask_about_rows(joined, problems, self.data, self.kind)

    def _describe_folders(self, unsorted: dict[str, str]) -> None:
        layout, notes, self.from_folders = self.layout, self.notes, True
        if layout.masks:
            notes.suggest(f"If {layout.masks}/ holds masks", excluding(self.data, layout.masks))
        if layout.problem or "val" in unsorted:
            raise layout.problem or UserError(unsorted["val"])
        notes.labels_from = "the folders' names"
        if any(folder.split for folder in layout.class_folders):
            notes.split_from.append("the folders' names")
        self._say_where(layout.base)
        notes.warnings += [*layout.warnings, *unsorted.values()]

    def _describe_tables(self, joined: Joined, gives_split: bool) -> None:
        notes = self.notes
        for table in joined.tables:
            if sheet := table.dialect.sheet:
                notes.warnings.append(f"Of {table.path.name}, only the sheet {sheet!r} is read.")
            questions.ask_about_encoding(table, notes)
            if table.group is not None:
                notes.grouped_by = repr(table.heading(table.group))
            if gives_split and table.split_column is not None:
                column = table.heading(table.split_column)
                notes.split_from.append(f"column {column!r} of {plain(table.path.name)}")
        if gives_split and joined.by_name and (named := [t.name for t in joined.tables if t.split]):
            notes.split_from.append(first_few(named))
        notes.warnings += joined.warnings
        notes.warnings += [f"{joined.name}: {each}" for each in joined.problems.sentences()]

    def _split_of_folder(self, folders: str) -> str:
        folder = split_folder(f"{folders}/")
        if folder and (source := f"the folder {plain(folder)}/") not in self.notes.split_from:
            self.notes.split_from.append(source)
        return split_named(folder)

    def _label(self, text: str, path: str) -> str:
        """From a folder's name or a part of a path. "" if that gives none, or too many."""
        try:
            values = self._reader.values([text])
        except ValueError as error:
            fix = "Name a table with data.labels, or set data.label_pattern."
            raise UserError(f"{plain(path)}: {error}, which task=regression needs. {fix}") from None
        is_usable = len(values) == 1 or (len(values) > 1 and self.kind == "multilabel")
        return self._reader.text(values) if is_usable else ""

    def _say_where(self, base: Path) -> None:
        if inside := "/".join(base.relative_to(self.root.path).parts):
            self.notes.warnings.append(f"The data is read from inside {inside}/.")
