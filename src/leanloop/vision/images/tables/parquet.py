"""A Parquet file, read a few rows at a time however large its row groups are."""

from importlib import import_module
from pathlib import Path
from typing import Any

from leanloop.data import storage
from leanloop.system.errors import UserError
from leanloop.vision.images.tables import limits
from leanloop.vision.images.tables.text import Records

_BATCH_BYTES = 2**22
_PAGE_VALUES = 1024  # writers look at a page's size only after so many


def parquet_records(path: Path, is_first_look: bool) -> Records:
    """Each column that is read holds a page, so a first look takes only the first columns."""
    try:
        parquet = import_module("pyarrow.parquet")
    except ModuleNotFoundError:
        raise UserError(f"{path.name} needs the parquet extra: pip install pyarrow") from None
    # By default, pyarrow reads a whole row group before it gives a row.
    options = {"pre_buffer": False, "buffer_size": 2**14}
    with storage.open_seekable(path) as opened, parquet.ParquetFile(opened, **options) as file:
        names, line = file.schema_arrow.names, 0
        if is_first_look:
            names = names[: limits.FIRST_COLUMNS]
        elif file.metadata.num_rows > limits.MOST_ROWS:
            raise limits.too_many_rows(path)
        yield line, names
        for group in range(file.num_row_groups):
            for batch in _batches(file, group, names):
                for record in batch.to_pylist():
                    yield (line := line + 1), [*map(record.get, names)]


def _batches(file: Any, group: int, names: list[str]) -> Any:
    """Columns of pictures or masks are left out, and so read as empty."""
    about = file.metadata.row_group(group)
    sizes = dict.fromkeys(names, 0)
    for chunk in map(about.column, range(about.num_columns)):
        path = chunk.path_in_schema  # a list or a struct has a chunk for each of its leaves
        if (name := path if path in sizes else path.partition(".")[0]) in sizes:
            sizes[name] += chunk.total_uncompressed_size
    pages = max(1, about.num_rows / _PAGE_VALUES)
    sizes = {name: size for name, size in sizes.items() if size / pages <= limits.MOST_PAGE_BYTES}
    if not (sizes and about.num_rows):
        return ()
    options = {"row_groups": [group], "columns": list(sizes), "use_threads": False}
    # A value that repeats is stored once, so only a real row shows how large it unpacks.
    row_bytes = max(
        next(file.iter_batches(1, **options)).nbytes, sum(sizes.values()) // about.num_rows, 1
    )
    return file.iter_batches(max(1, min(_PAGE_VALUES, _BATCH_BYTES // row_bytes)), **options)
