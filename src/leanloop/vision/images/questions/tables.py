"""Whether the right table and column give the labels, and whether they are read rightly."""

import re
from collections.abc import Iterator
from dataclasses import replace

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.console import first_few, plain
from leanloop.system.errors import UserError
from leanloop.vision.images import words
from leanloop.vision.images.labels import are_numbers, to_flag
from leanloop.vision.images.notes import Notes, Reading, Tally, Unclear, as_is
from leanloop.vision.images.tables.beside import Survey
from leanloop.vision.images.tables.columns import flag_columns
from leanloop.vision.images.tables.join import CONFLICTING, LONG, MISSING, SEVERAL, Joined
from leanloop.vision.images.tables.nearby import Nearby
from leanloop.vision.images.tables.table import Table, cell

FEW = 0.02  # of the rows: no more than slips of the hand would account for
MOST_RIVALS = 20
_NOT_WESTERN = re.compile(
    r"[^\0-\x7f\s]{3}"  # a run
    r"|[^\0-\x7f\sÀ-ÿŒœŠšŽž\u2013-\u201e…°µ€£«»²³½®©™§ºª¿¡·±]"  # a sign that no label has
    r"|[a-z][À-ÖØ-ÞŒŠŽ]|[^\0-\x7f][\^`@\\{}~]"  # two bytes of one character
)
_ENCODINGS = {
    "Japanese": "cp932",  # Shift-JIS with what Windows adds to it
    "simplified Chinese": "gbk",
    "Cyrillic": "cp1251",
    "Korean": "cp949",
    "traditional Chinese": "big5",
}


def ask_about_labels(survey: Survey, nearby: Nearby, wins: bool = False) -> bool:
    """Returns whether the labels are the tables', and not the class folders'.

    `wins` says that they would be, but for this question.
    """
    first, data, classes = survey.joined.tables[0], nearby.data, nearby.layout.classes
    is_plain, are_no_classes = wins or _is_plainly_labelled(first), words.are_batches(classes)
    wins = wins or (is_plain and survey.cuts_across())
    if "labels" in data.as_is:
        return wins
    if is_plain and are_no_classes and survey.labels_all and survey.disagrees():
        return True
    names = [nearby.name(table.path) for table in survey.joined.tables]
    named = {"data.labels": names if len(names) > 1 else names[0]}
    readings = []
    if (is_plain or are_no_classes or _label_like(first, first.labels)) and survey.disagrees():
        readings = [Reading(f"If {first_few(names)} gives the labels", named)]
    elif not first.labels:
        doubted = first.others if are_no_classes else _label_like(first, first.others)
        columns = _column_readings(replace(first, others=doubted), "classification")
        readings = [Reading(condition, named | settings) for condition, settings in columns]
    if readings:
        folders = {"data.labels": False} if wins else as_is(data, "labels")
        raise Unclear(
            f"{first_few(names)} labels the images otherwise than their folders do: "
            f"{first_few(sorted(classes))}.",
            *readings[:5],
            Reading("If the folders are the classes", folders),
        )
    return False


def _is_plainly_labelled(table: Table) -> bool:
    """A column that is merely the only one left, such as the photographer, overrules no folders."""
    is_headed = any(words.bare(table.title(n)) in words.LABEL_WORDS for n in table.labels[:1])
    is_for_a_split = re.fullmatch(r"train(ing)?(list|labels?|set)?", words.bare(table.path.stem))
    return is_headed or table.are_flags or (bool(is_for_a_split) and not table.headings)


def _label_like(table: Table, columns: list[int]) -> list[int]:
    return [n for n in columns if words.is_label_heading(table.title(n))]


def ask_about_columns(table: Table, kind: TaskKind, notes: Notes) -> None:
    """Which of them hold the labels, unless a setting has said."""
    if table.data.label_columns:
        return
    for reading in _column_readings(table, kind):
        notes.suggest(*reading)
    name = plain(table.name)
    if not table.labels:
        what = "targets" if kind == "regression" else "labels"
        raise UserError(f"Which column of {name} holds the {what}? Set data.label_column.")
    if "labels" in table.data.as_is:
        return
    for column in table.others if table.are_flags else ():  # one odd cell must not cost a class
        cells = table.cells(column)
        if 0 < len(odd := [text for text in cells if to_flag(text) is None]) <= len(cells) / 10:
            without = {"data.label_column": [*map(table.heading, table.labels)]}
            raise Unclear(
                f"Column {table.heading(column)!r} of {name} holds {odd[0]!r} among its 0 and 1. "
                "If it is a class, correct that.",
                Reading("If it is no class", without),
            )
    named, chosen = [] if table.are_flags else _label_like(table, table.others), table.labels[0]
    usable = [n for n in named if kind != "regression" or are_numbers(table.cells(n))]
    # Each comparison may read the whole table, which may have thousands of columns like class_17.
    if rivals := [n for n in usable[:MOST_RIVALS] if _divides_otherwise(table, n, chosen)]:
        headings = [table.heading(n) for n in (*rivals[:4], chosen)]
        raise Unclear(
            f"Several columns of {name} could be the labels, and they differ.",
            *(Reading(f"If it is {each!r}", {"data.label_column": each}) for each in headings),
        )


def _divides_otherwise(table: Table, column: int, chosen: int) -> bool:
    """A class's number beside its name gives the same model."""
    theirs: dict[str, str] = {}
    ours: dict[str, str] = {}
    differs = False
    for _, row in table.rows():
        if (a := cell(row, column)) and (b := cell(row, chosen)):
            is_same = (theirs.setdefault(a, b), ours.setdefault(b, a)) == (b, a)
            if (differs := differs or not is_same) and len(theirs) > 1:
                return True
    return False


def ask_about_rows(joined: Joined, problems: Tally, data: DataConfig, kind: TaskKind) -> None:
    """`problems` are those of the images, where `joined` has those of the rows."""
    name, rules = joined.name, data.as_is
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
        choices = [doubtful[:1], doubtful][: len(doubtful)]
        shown = [" or ".join(text or "a blank" for text in cells) for cells in choices]
        raise Unclear(
            f"{name} has {shown[-1]} in its columns of classes, which may not mean absent.",
            *(
                Reading(f"If {text} means not known", {"data.na_values": cells})
                for text, cells in zip(shown, choices, strict=True)
            ),
            Reading("If that means absent", {"data.na_values": []}),
        )


def ask_about_encoding(table: Table, notes: Notes) -> None:
    """Any bytes can be read as Windows-1252, so only the text can show that they are not."""
    if table.data.encoding != "auto" or not table.dialect.is_legacy:
        return
    used = (table.file, *table.labels)
    rows = (row for _, row in table.dialect.rows())
    example = ""
    for text in (text for row in rows for n in used if not (text := cell(row, n)).isascii()):
        example = example or f", which gives {text!r}"
        if not _looks_western(text) and "encoding" not in table.data.as_is:
            raise Unclear(
                f"{plain(table.name)} is not in UTF-8, and as Windows-1252 it holds {text!r}. Save "
                "it as UTF-8, or name its encoding.",
                *(Reading(f"If it is {k}", {"data.encoding": v}) for k, v in _ENCODINGS.items()),
                Reading("If that text is right", {"data.encoding": "cp1252"}),
            )
    if example:
        notes.warnings.append(f"{plain(table.name)} is read as data.encoding=cp1252{example}.")


def _looks_western(text: str) -> bool:
    """Accents come one or two at a time, among plain letters. Other scripts turn into runs."""
    if _NOT_WESTERN.search(text):
        return False
    odd = re.findall(r"[^\0-\x7f\s]", text)
    is_short_word = len(odd) < len(text) and all(re.match("[À-ÿŒœ°µ€£]", each) for each in odd)
    return 2 * len(odd) < len(text) or len(text) == 1 or is_short_word


def suggest_tables(nearby: Nearby, kind: TaskKind, notes: Notes) -> None:
    for table in () if nearby.data.labels else nearby.spare:
        name = nearby.name(table.path)
        choices = [Reading(f"If {plain(name)} gives the labels", {})] * bool(table.labels)
        for condition, settings in [*choices, *_column_readings(table, kind)][:2]:
            notes.suggest(condition, {"data.labels": name} | settings)


def suggest_splits(table: Table, notes: Notes) -> None:
    """For a column that is headed as the split, and whose values will be refused."""
    if table.split_column is None or table.flagged or table.data.split_column is not None:
        return
    heading, values = table.heading(table.split_column), table.cells(table.split_column)
    if all(map(str.isdecimal, values)) and values:
        condition = f"If 0, 1 and 2 in {heading!r} mean train, val and test"
        notes.suggest(condition, {"data.split_column": heading})
    if not all(map(words.any_split_named, values)):
        notes.suggest(f"If {heading!r} is not the split", {"data.split_column": False})


def _column_readings(table: Table, kind: TaskKind) -> Iterator[Reading]:
    """With each of the unused columns that could be the labels, the likeliest first."""

    def reading(columns: list[int], **task: str) -> Reading:
        headings = [*map(table.heading, columns)]
        what = "targets" if task.get("task", kind) == "regression" else "labels"
        where = f"{first_few([*map(repr, headings)])} of {plain(table.name)}"
        chosen = {"data.label_column": headings if len(headings) > 1 else headings[0]}
        return Reading(f"If the {what} are in {where}", {**task, **chosen})

    def repeats(cells: list[str]) -> bool:
        return 1 < len(set(cells)) < 0.8 * len(cells) or (table.is_cut and not table.labels)

    named = _label_like(table, table.others)
    is_named = set(named).__contains__  # searching a list for each of 10,000 columns is slow
    free = named + [n for n in table.others if not (is_named(n) or _is_id(table.title(n)))]
    single = numbers = [n for n in free if are_numbers(table.cells(n))]
    flags = set(flag_columns(table, free))
    if kind != "regression":
        single = [n for n in free if is_named(n) or repeats(table.cells(n))]
        if len(flags) > 1:
            single = [n for n in single if n not in flags]
            yield reading(sorted(flags), task="multilabel")
    yield from (reading([n]) for n in single[:3])
    measured = [n for n in numbers if n not in flags]
    if measured and (kind == "regression" or not table.labels):
        yield reading(sorted(measured + table.labels), task="regression")


def _is_id(heading: str) -> bool:
    return bool(re.search(r"(?i:(?<![a-z])id)$|Id$|ID$", heading) or words.group_word(heading))
