"""The tables that are read without being named, and the files beside them that are not read."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.console import first_few, progress_bar
from leanloop.system.errors import UserError
from leanloop.vision.images.layout import Layout, is_flat_with_table, tables_by_name
from leanloop.vision.images.tables.columns import choose_columns
from leanloop.vision.images.tables.limits import PastLimit
from leanloop.vision.images.tables.names import Files
from leanloop.vision.images.tables.rows import SUFFIXES
from leanloop.vision.images.tables.table import NamesNoImages, Table, is_named_as_output, open_table
from leanloop.vision.images.walk import Folder
from leanloop.vision.images.words import only_split_named, split_named

MOST_TABLES = 20  # of one format in a folder. More are annotations, with a file for each image.


class Unused(NamedTuple):
    path: Path
    table: Table | None  # if it names images
    is_table: bool  # or looks like one by its name


class Nearby:
    def __init__(self, layout: Layout, data: DataConfig) -> None:
        self.layout, self.data = layout, data
        self.files_in = cache(_files_in)
        self.used: list[Table] = []
        self.unused: list[Unused] = []  # `look_around` fills it

    @property
    def spare(self) -> list[Table]:
        """The unused ones that name images."""
        return [each.table for each in self.unused if each.table]

    def name(self, path: Path) -> str:
        """As `data.labels` takes it."""
        root = self.layout.levels[0].path
        return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()

    def naming(self, *tables: Table) -> dict[str, Any]:
        """The setting that reads these beside those in use."""
        names = [self.name(table.path) for table in (*self.used, *tables)]
        splits = [table.split for table in tables]
        if not self.used and all(splits) and len(set(splits)) == len(splits):
            return {"data.labels": dict(zip(splits, names, strict=True))}
        return {"data.labels": names if len(names) > 1 else names[0]}

    def find(self) -> tuple[list[Table], bool]:
        """A folder's tables, and whether they give the labels whatever its folders are called."""
        layout, data, has_classes = self.layout, self.data, len(self.layout.classes) > 1
        flat = next(filter(is_flat_with_table, layout.levels), None)
        found, problems = list[Table](), list[UserError]()
        for level in layout.levels:
            tables = [] if "other_tables" in data.as_is else [*self._usable(level, problems)]
            found = found or tables
            if level is not flat or len(names := tables_by_name(level)) > 1:
                continue
            try:
                only = open_table(level.path / names[0], self.files_in(level), data)
            except NamesNoImages:
                if tables or has_classes:
                    continue
                raise
            is_for_scoring = only.split in ("val", "test") and has_classes
            if not (is_for_scoring and any(each.split for each in layout.class_folders)):
                lists = [t for t in tables if t.split and t.is_list and t.path != only.path]
                return one_reading(lists * (data.split_column is None), only), True
        if problems and not found and not has_classes:
            raise problems[0]
        return found, False

    def look_around(self, kind: TaskKind) -> None:
        """At the files beside the images' folders, and in folders without images, two deep."""
        taken = [table.path for table in self.used]
        for level in self.layout.levels:
            sides = [level / name for name in level.empty[:MOST_TABLES]]
            sides += [side / name for side in sides for name in side.empty[:MOST_TABLES]]
            for place in (level, *sides):
                names, tables = place.contents.others, _table_names(place)
                if len(names) > 2 * MOST_TABLES:
                    lists = [name for name in names[:1000] if only_split_named(Path(name).stem)]
                    names = sorted({*tables, *lists[:MOST_TABLES]})
                for path in (place.path / name for name in names if place.path / name not in taken):
                    table = self._spare(path, level, kind) if path.name in tables else None
                    is_table = bool(table) or path.name in tables_by_name(place)
                    self.unused.append(Unused(path, table, is_table))

    def _spare(self, path: Path, level: Folder, kind: TaskKind) -> Table | None:
        try:
            table = open_table(path, self.files_in(level), self.data)
            if table.is_output if table.split else table.is_placeholder:
                return None
        except UserError:
            return None
        with suppress(UserError):  # it may lack a column that a setting names for another table
            choose_columns(table, kind, self.layout.classes)
        return table

    def _usable(self, level: Folder, problems: list[UserError]) -> Iterator[Table]:
        places = [(level, "", "")]
        places += [(level / n, split, f"{n}/") for n in level.folders if (split := split_named(n))]
        for place, split, folder in places:
            for name in _table_names(place):
                try:
                    files = self.files_in(level)
                    table = open_table(place.path / name, files, self.data, split, folder)
                    if not table.is_placeholder:
                        yield table
                except PastLimit:  # it names images, so it may hold the labels or the split
                    if not is_named_as_output(place.path / name):
                        raise
                except UserError as problem:
                    is_unrelated = type(problem) is NamesNoImages  # and not `TooLargeToTell`
                    if not (is_unrelated or name.lower().endswith(".txt")):
                        problems.append(problem)


def one_reading(tables: list[Table], *general: Table) -> list[Table]:
    """The tables of the splits. Where they only list the images, a general one labels them."""
    general += tuple(table for table in tables if not table.split)
    of_splits = [table for table in tables if table.split]
    counts = Counter(table.split for table in of_splits)
    splits = of_splits if max(counts.values(), default=0) == 1 else []
    if any(table.split == "train" and not table.is_list for table in splits):
        return splits
    if len(general) == 1:
        lists = [table for table in splits if "train" in counts and table.is_list]
        is_whole = bool(lists) and sum(t.length for t in lists) >= 0.9 * general[0].length
        return [*general, *lists * is_whole]
    if splits and ("train" in counts or not general):
        return splits
    names = [table.name for table in (*general, *of_splits)]
    raise UserError(f"Choose among the tables {first_few(names)} with data.labels.")


def _table_names(place: Folder) -> list[str]:
    others = place.contents.others
    by_format = ([n for n in others if n.lower().endswith(suffix)] for suffix in SUFFIXES)
    return [name for names in by_format if len(names) <= MOST_TABLES for name in names]


def _files_in(level: Folder) -> Files:
    return Files(level.path, progress_bar("Listing", level.images(), unit=" files"))
