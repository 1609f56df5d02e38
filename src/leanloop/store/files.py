"""Writing files so that a crash leaves the old or the new one, never half of either."""

import codecs
import csv
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from leanloop.store.outputs import record, refuse_foreign
from leanloop.system.errors import UserError


@contextmanager
def replacing(path: Path, keep_old_as: Path | None = None) -> Iterator[IO[bytes]]:
    """Write to a temporary file, sync it, and only then rename it to `path`."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as and path.exists():
            path.replace(keep_old_as)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # syncing the folder makes the rename last, where that is possible
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """`replacing` that never replaces someone else's file, and adds to the folder's record."""
    with replacing(path) as file:
        yield file
        file.flush()
        refuse_foreign(path.parent, path.name)
        record(path, Path(file.name))


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def write_copy(path: Path, source: Path) -> None:
    """For a file that a library writes only by its name, and with permissions of its own."""
    with source.open("rb") as original, writing(path) as file:
        shutil.copyfileobj(original, file)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The complete rows of a JSON-lines file. A killed run may have cut the last one short."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                if isinstance(row := json.loads(line), dict):
                    yield row


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with writing(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file, "surrogateescape"))
        writer.writerow(map(csv_cell, header))
        writer.writerows(map(csv_cell, row) for row in rows)


def csv_cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and re.match(
        r"(?![+-]\d+(\.\d+)?(e[+-]\d+)?$)(\s*[=+\-@]|[\t\r])", value
    )
    return "'" + value if is_formula else value


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or holds no JSON object."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def make_folder(path: Path, setting: str) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UserError(
            f"Cannot write to {path} ({error.strerror}). Set {setting} to a writable folder."
        ) from None
    return path


def cache_folder(chosen: str | None) -> Path:
    """`data.cache_dir`, else the user's cache folder, else a temporary one if home is read-only."""
    if chosen is None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        with suppress(UserError):
            return make_folder(Path(home, "leanloop"), "data.cache_dir")
        user = os.getuid() if hasattr(os, "getuid") else "cache"
        chosen = os.path.join(tempfile.gettempdir(), f"leanloop-{user}")
    return make_folder(Path(chosen), "data.cache_dir")
