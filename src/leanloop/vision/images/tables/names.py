"""Which image a cell names."""

import os
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from leanloop.vision.images.walk import IMAGE_SUFFIXES, nfc
from leanloop.vision.images.words import split_named

BUCKETS = 2**14  # of hashes, so that a search stays within a few cache lines


class Files:
    """Images, found by path, by name, or by name without its extension."""

    def __init__(self, base: Path, paths: Iterable[str]) -> None:
        self.base, self.paths = base, sorted(paths, key=nfc)
        self.paths.sort(key=stem)
        # Sorted hashes take 16 bytes a file, and a dict of the names would take 120.
        hashes = np.fromiter(map(hash, map(stem, self.paths)), np.int64, len(self.paths))
        order = np.lexsort((hashes, hashes % BUCKETS))
        self._hashes, self._places = (array("q", each.tobytes()) for each in (hashes[order], order))
        self._starts = [0, *np.bincount(hashes % BUCKETS, minlength=BUCKETS).cumsum().tolist()]

    def find(self, name: str, split: str) -> list[int]:
        """The best matches. Of equally good ones, those in a folder named for `split`."""
        name = nfc(name.replace("\\", "/"))
        places = self._with_stem(stem(name)) or self._with_stem(stem(name + ".jpg"))
        if not (name and places):
            return []
        if len(places) == 1 and "/" not in name:
            return [places.start]
        # Thousands of folders may each hold a 1.jpg, so try the exact path before ranking them.
        exact = bisect_left(self.paths, name, places.start, places.stop, key=nfc)
        if exact < places.stop and nfc(self.paths[exact]) == name:
            return [exact]
        scores = {n: _closeness(self.paths[n], name, split) for n in places}
        best = max(scores.values())
        return [n for n, score in scores.items() if score == best and best[0]]

    def _with_stem(self, text: str) -> range:
        bucket, hashes = (key := hash(text)) % BUCKETS, self._hashes
        stop = self._starts[bucket + 1]
        start = bisect_left(hashes, key, self._starts[bucket], stop)
        count = bisect_right(hashes, key, start, stop) - start
        return range(first := self._places[start], first + count) if count else range(0)


def as_local(name: str, is_foreign: bool) -> str:
    """An address or an export's name as a path. `is_foreign` drops its folders as well."""
    name = unquote(re.sub(r"(?<=\.\w{3})(\w?)[?#].*", r"\1", name)).replace("\\", "/")
    folder, slash, file = name.rpartition("/")
    file = re.sub(r"^[0-9a-f]{8,}-", "", file)  # which makes an upload's name unique
    return file if is_foreign else re.sub(r"^(.*=|/)", "", folder + slash + file)


def stem(path: str) -> str:
    """Without folders, extension, case or the leading zeros that a spreadsheet drops."""
    name = nfc(path.rpartition("/")[2]).lower()
    if name.endswith(IMAGE_SUFFIXES):
        name = name.rpartition(".")[0]
    return (name.lstrip("0") or "0") if name.isdecimal() else name


def _closeness(path: str, name: str, split: str) -> tuple[int, ...]:
    """Ranks files that share a stem. The first number is 0 if the folders contradict."""
    *folders, file = nfc(path).split("/")
    *named_folders, named_file = [part for part in name.split("/") if part != "."] or [""]
    agree = [a == b for a, b in zip(folders[::-1], named_folders[::-1], strict=False)]
    in_split = bool(split) and split in map(split_named, folders)
    exact = (file == named_file, os.path.splitext(file)[0] == named_file)
    return all(agree), sum(agree), *exact, in_split, folders == named_folders
