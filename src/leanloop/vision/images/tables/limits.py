"""How large a table may be, and how much of a file is read to tell whether it is one."""

from pathlib import Path

from leanloop.system.errors import UserError

MOST_BYTES = 32 * 2**30
MOST_ROWS = 500_000_000
MOST_COLUMNS = 10_000
MOST_CHARACTERS = 4_000_000  # in a row, and so in a cell

# A workbook is a zip of XML files, which may inflate a thousandfold. These are inflated sizes.
MOST_SHEET_BYTES = 512 * 2**20
MOST_SHARED_TEXT_BYTES = 128 * 2**20
MOST_SHEET_ROW_BYTES = 2**20
MOST_OTHER_PART_BYTES = 8 * 2**20  # such as the styles, which are parsed whole

# Parquet is unpacked a page at a time, and a column with larger pages holds pictures or masks.
MOST_PAGE_BYTES = 32 * 2**20

# A file that names no image within all of these is no label table, and is read no further.
FIRST_ROWS = 10_000
FIRST_LINES = 100_000  # which counts the blank ones too
FIRST_BYTES = 16 * 2**20
FIRST_COLUMNS = 50

PREVIEW_ROWS = 200
LONGEST_NAME = 4096  # a longer cell names no image, and a preview keeps only its start


class PastLimit(UserError):
    pass


def past_limit(
    path: Path, what: str, fix: str = "Keep only the file names, the labels and the split"
) -> PastLimit:
    return PastLimit(
        f"{path.name} is past the limit for a table: {what}. {fix}. If it is no label table, "
        "leave it out with data.exclude."
    )


def too_long(path: Path, line: int) -> PastLimit:
    what = f"the row at line {line:,} has over {MOST_CHARACTERS:,} characters"
    return past_limit(path, what, "Close any open quote, and drop the long cells")


def too_wide(path: Path) -> PastLimit:
    fix = "Drop the columns that are not needed, or list each image's labels in one cell"
    return past_limit(path, f"it has over {MOST_COLUMNS:,} columns", fix)


def too_many_rows(path: Path) -> PastLimit:
    return past_limit(path, f"it has over {MOST_ROWS:,} rows", "Keep only the rows of your images")
