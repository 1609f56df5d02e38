"""Whose code a file is, and what it says."""

import builtins
import os
import sys
from contextlib import suppress
from functools import cache

from .system import names_in, real_path

MONITOR = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
# The folder may have been copied into another project, whose files are then the user's.
_LEANLOOP = MONITOR.removesuffix("memory/") if __name__.startswith("leanloop.") else MONITOR
_HERE = os.path.join(os.getcwd(), "")
_PYTHONS = tuple(os.path.join(os.path.dirname(each), "") for each in (os.__file__, sys.executable))


@cache
def is_users(file: str) -> bool:
    is_known = not file or file.startswith((*_PYTHONS, "<frozen", MONITOR))
    return not is_known and not _is_installed(real_path(file.rpartition("/")[0]))


def is_leanloops(file: str) -> bool:
    """The library, which `is_users` takes for the user's own code in a checkout."""
    return file.startswith(_LEANLOOP) and not file.startswith(f"{_LEANLOOP}recipe")


@cache
def _is_installed(folder: str) -> bool:
    """By what lies there, since a cluster's modules supply packages from anywhere."""
    parent, _, name = folder.rpartition("/")
    if (
        name in ("site-packages", "dist-packages")
        or name.endswith(".egg")
        or name.startswith("python3.")
    ):
        return True
    if not name or folder == real_path(sys.path[0]):  # the script's own folder
        return "site-packages" in folder
    if folder in _searched(tuple(map(str, sys.path))):
        return any(entry.endswith(b".dist-info") for entry in names_in(folder))
    return _is_installed(parent)


@cache
def _searched(path: tuple[str, ...]) -> set[str]:
    return set(map(real_path, path))


@cache
def lines_of(file: str) -> list[str]:
    with (
        suppress(OSError, ValueError),
        builtins.open(file, encoding="utf-8", errors="replace") as source,
    ):
        return list(source)
    cells = getattr(sys.modules.get("linecache"), "cache", {})  # where a notebook keeps its code
    return list(cells[file][2]) if len(cells.get(file, ())) == 4 else []


def location(file: str, line: int) -> str:
    return f"{file.removeprefix(_HERE).rpartition('site-packages/')[2]}:{line}"
