"""The runs that `leanloop report` is given in words which Hydra's grammar would not take."""

import glob
import os
import re

from leanloop.system.addresses import absolute
from leanloop.system.errors import UserError

_RUN_DIR = "run_dir="


def take_run_names(words: list[str]) -> tuple[list[str], list[str]]:
    """The runs' paths, and the overrides that are left. A `run_dir` of one folder is among those."""
    names, run_dirs, overrides = [], [], []
    for word in words:
        if word.startswith(_RUN_DIR):
            run_dirs.append(word.removeprefix(_RUN_DIR))
        elif _exists(word) or not re.match(r"[+~]*[\w.@/]+=|~\w[\w.]*$", word):
            names.append(word)
        else:
            overrides.append(word)
    listed = [name for value in run_dirs for name in _items(value)]
    # A shell turns run_dir={a,b} into two words.
    if len(run_dirs) == 1 and listed == run_dirs and not _matches(listed[0]):
        overrides.append(_RUN_DIR + listed.pop())
    return [path for name in (*listed, *names) for path in _paths(name)], overrides


def _items(value: str) -> list[str]:
    """Of `[A,B]` or `A,B`, unless a folder has that very name."""
    is_list = re.fullmatch(r"\[.*\]", value) or "," in value
    if _exists(value) or "${" in value or re.fullmatch(r"'[^']*'|\"[^\"]*\"", value) or not is_list:
        return [value]
    inside = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    items = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))""", inside)
    return ["".join(groups).strip() for groups in items] or [value]


def _paths(name: str) -> list[str]:
    if paths := [name] if _exists(name) else _matches(name):
        return [absolute(path) for path in paths]
    raise UserError(f"{name} does not exist. Name the folders of runs, or of a sweep.")


def _matches(pattern: str) -> list[str]:
    """No shell expands a * after `run_dir=`, and on Windows none expands it at all."""
    is_pattern = "*" in pattern and not _exists(pattern)
    return sorted(glob.glob(os.path.expanduser(pattern))) if is_pattern else []


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))
