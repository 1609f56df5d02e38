"""The tables that are read without being named: a folder's only one, or one for each split."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.console import first_few
from leanloop.system.errors import UserError
from leanloop.vision.images.layout import Layout, Level
from leanloop.vision.images.tables.columns import choose_columns
from leanloop.vision.images.tables.names import Files
from leanloop.vision.images.tables.rows import SUFFIXES
from leanloop.vision.images.tables.table import NamesNoImages, Table, open_table
from leanloop.vision.images.words import only_split_named, split_named

MOST_TABLES = 20  # of one format in a folder. More are annotations, with a file for each image.


class Nearby(NamedTuple):
    path: Path
    table: Table | None  # if it names images
    is_table: bool  # or looks like one by its name


@dataclass
class Found:
    level: Level
    general: list[Table]
    of_splits: list[Table]
    replaces_folders: bool = False  # whatever the folders are called

    def one_reading(self) -> list[Table]:
        """The tables of the splits. Where they only list the images, a general one labels them."""
        counts = Counter(table.split for table in self.of_splits)
        splits = self.of_splits if max(counts.values(), default=0) == 1 else []
        if any(table.split == "train" and not table.is_list for table in splits):
            return splits
        if len(self.general) == 1:
            lists = [table for table in splits if "train" in counts and table.is_list]
            is_whole = bool(lists) and sum(t.length for t in lists) >= 0.9 * self.general[0].length
            return self.general + lists * is_whole
        if splits and ("train" in counts or not self.general):
            return splits
        names = [table.name for table in self.general + self.of_splits]
        raise UserError(f"Choose among the tables {first_few(names)} with data.labels.")


def find(layout: Layout, files_in: Callable[[int], Files], data: DataConfig) -> Found | None:
    """`files_in` gives the images below one of the layout's levels."""
    flat = next((level for level in layout.levels if level.is_flat_with_table), None)
    found, problems = None, list[UserError]()
    for number, level in enumerate(layout.levels):
        usable = _usable(level, number, files_in, data, problems)
        tables = [] if "other_tables" in data.as_is else list(usable)
        if level is flat and len(level.tables) == 1:
            try:
                only = open_table(level.path / level.tables[0], files_in(number), data)
            except NamesNoImages:
                if not tables and len(layout.classes) < 2:
                    raise
            else:
                is_for_scoring = only.split in ("val", "test") and len(layout.classes) > 1
                lists = [t for t in tables if t.split and t.is_list and t.path != only.path]
                if not (is_for_scoring and any(each.split for each in layout.class_folders)):
                    return Found(level, [only], lists * (data.split_column is None), True)
        if tables and not found:
            found = Found(level, [t for t in tables if not t.split], [t for t in tables if t.split])
    if problems and not found and len(layout.classes) < 2:
        raise problems[0]
    return found


def unused(
    layout: Layout,
    taken: Collection[Path],
    files_in: Callable[[int], Files],
    data: DataConfig,
    kind: TaskKind,
) -> Iterator[Nearby]:
    """The files beside the images' folders, and in folders without images, two deep."""
    for number, level in enumerate(layout.levels):
        sides = [level / name for name in level.empty[:MOST_TABLES]]
        sides += [side / name for side in sides for name in side.empty[:MOST_TABLES]]
        for place in (level, *sides):
            names = table_names(place)
            lists = [name for name in place.others[:1000] if only_split_named(Path(name).stem)][:20]
            for name in (
                place.others if len(place.others) <= 2 * MOST_TABLES else sorted({*names, *lists})
            ):
                if (path := place.path / name) in taken:
                    continue
                table = None
                with suppress(UserError):
                    if name in names:
                        opened = open_table(path, files_in(number), data)
                        if not (opened.is_output if opened.split else opened.is_placeholder):
                            table = opened
                            choose_columns(table, data, kind, layout.classes)
                yield Nearby(path, table, bool(table) or name in place.tables)


def table_names(level: Level) -> list[str]:
    by_format = ([n for n in level.others if n.lower().endswith(suffix)] for suffix in SUFFIXES)
    return [name for names in by_format if len(names) <= MOST_TABLES for name in names]


def _usable(
    level: Level,
    number: int,
    files_in: Callable[[int], Files],
    data: DataConfig,
    problems: list[UserError],
) -> Iterator[Table]:
    places = [(level, "", "")]
    places += [(level / n, split, f"{n}/") for n in level.folders if (split := split_named(n))]
    for place, split, folder in places:
        for name in table_names(place):
            try:
                table = open_table(place.path / name, files_in(number), data, split, folder)
                if not table.is_placeholder:
                    yield table
            except UserError as problem:
                if not (isinstance(problem, NamesNoImages) or name.lower().endswith(".txt")):
                    problems.append(problem)
