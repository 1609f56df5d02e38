"""The record of what leanloop wrote in a folder, which keeps it from replacing anything else.

Each line has a digest and a name. Lines are only ever appended, and before the file that they
describe gets its name, so neither a kill nor a second process can make the record wrong.
"""

import hashlib
import os
import shutil
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from leanloop.store.upgrade import unrecorded_files
from leanloop.system.console import first_few, log
from leanloop.system.errors import UserError

RECORD = ".written"
PICTURES = "logged_images"  # the folder of those that a recipe logs
_GROWING = "growing"  # in place of a digest, for a log that is still being appended to


def refuse_foreign(folder: Path, *names: str) -> None:
    """Call this before the work begins, with the names of the files that it will write."""
    if foreign := [name for name in names if is_foreign(folder / name)]:
        raise UserError(
            f"{folder} holds {first_few(foreign)}, which leanloop would replace but did not write "
            "as it is now. Move that away, or choose another run_dir."
        )


def copy_foreign_aside(folder: Path, *names: str) -> None:
    """For a run that is under way, which an edited file must not stop."""
    for path in filter(is_foreign, (folder / name for name in names)):
        shutil.copy2(path, _announced_backup(path))
        record(path)


def move_foreign_aside(path: Path) -> None:
    """For a file that is too large to copy."""
    if is_foreign(path):
        path.rename(_announced_backup(path))


def remove_own(folder: Path, *names: str) -> None:
    """For an earlier command's results, which would pass for part of the new ones."""
    for name in own_names(folder).intersection(names):
        if not is_foreign(folder / name):
            (folder / name).unlink(missing_ok=True)


def is_foreign(path: Path) -> bool:
    """Whether replacing it would lose something that leanloop did not write."""
    if not path.exists() or not path.stat().st_size:
        return False
    folder, wanted = _place(path)
    marks = [mark for mark, name in _lines(folder) if name == wanted]
    return not marks or (marks[-1] != _GROWING and digest_of(path) not in marks)


def own_names(folder: Path, present: Collection[str] | None = None) -> set[str]:
    """Of the files that leanloop has written there, even if they have changed since.

    A caller who has listed the folder saves a look at it by passing the names in it.
    """
    if present is None or RECORD in present:
        return {name for _, name in _lines(folder)}
    return set(unrecorded_files(folder, present))


def record(path: Path, content: Path | None = None) -> None:
    """`content` is the finished file that is about to be renamed to `path`."""
    _append(path, digest_of(content or path))


def start_log(path: Path) -> None:
    """Whatever it comes to hold counts as leanloop's, until it is recorded again."""
    _append(path, _GROWING)


@contextmanager
def new_log(path: Path) -> Iterator[None]:
    refuse_foreign(path.parent, path.name)
    path.unlink(missing_ok=True)
    start_log(path)
    try:
        yield
    finally:
        with suppress(OSError):  # a full disk must not hide another error
            record(path)


def _announced_backup(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    backup = next(name for name in names if not name.exists())
    log.info(f"{path.name} is not as leanloop wrote it, so it is kept as {backup}")
    return backup


def _place(path: Path) -> tuple[Path, str]:
    """The folder whose record has the file, and its name there."""
    # A program which lists these folders should find only pictures, or only checkpoints.
    if path.parent.name == PICTURES or path.match("checkpoints/*.pt"):
        return path.parent.parent, f"{path.parent.name}/{path.name}"
    return path.parent, path.name


def digest_of(path: Path) -> str:
    if not path.is_file():
        return "absent"
    if ".pt" in path.suffixes:  # torch's zip lists its checksums, so the tensors need no reading
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            members = [(each.filename, each.CRC) for each in archive.infolist()]
            return hashlib.sha256(ascii(members).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _lines(folder: Path) -> list[tuple[str, str]]:
    with suppress(FileNotFoundError):
        if text := (folder / RECORD).read_text("utf-8", "replace"):
            return [line.partition(" ")[::2] for line in text.splitlines()]
    names = unrecorded_files(folder, os.listdir(folder))
    return [(digest_of(folder / name), name) for name in names]


def _append(path: Path, mark: str) -> None:
    folder, new = _place(path)
    record_file = folder / RECORD
    earlier = [] if record_file.exists() and record_file.stat().st_size else _lines(folder)
    # The newline comes first, so that a line which a full disk cut short spoils no other.
    text = "".join(f"\n{mark} {name}" for mark, name in (*earlier, (mark, new)))
    with record_file.open("ab") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
