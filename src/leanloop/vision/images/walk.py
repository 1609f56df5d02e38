"""Finding the images under a folder: sorted, without clutter, and without following a loop."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import translate
from functools import cached_property, partial
from itertools import chain, compress, filterfalse
from pathlib import Path
from typing import NamedTuple

from leanloop.data import storage
from leanloop.data.source import Unreadable
from leanloop.store.outputs import PICTURES, RECORD, own_names
from leanloop.system.errors import UserError
from leanloop.vision.images.decode import SIGNATURE, read_file
from leanloop.vision.images.overlap import overlapped

MAX_DEPTH = 64
# These count as images whatever they hold, so that a broken one is reported and not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".jp2", ".j2k", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Camera raw files start like a TIFF, and Pillow would read their thumbnail as the picture.
_RAW_SUFFIXES = (".dng", ".nef", ".cr2", ".arw", ".pef", ".srw")
# What archivers, desktops and NAS boxes leave behind, besides names that start with a dot.
_CLUTTER = {
    *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "lost+found"),
    *("$recycle.bin", "system volume information", "@eadir", "#recycle", "#snapshot"),
    *("@recycle", "@recently-snapshot", "@__thumb", "paxheader", "paxheaders"),
    PICTURES,  # a run's own, which lie inside the data with data.root=.
}
# macOS spells accented names with combining marks; everyone else does not.
nfc = partial(unicodedata.normalize, "NFC")


class Contents(NamedTuple):
    folders: list[str]
    images: str  # their names with slashes between them, since a list would take four times more
    others: list[str]
    identity: object  # the same for every link to the folder


class Exclusions:
    """`data.exclude`. A glob may match the path below `root` from any of its folders on."""

    def __init__(self, root: Path, globs: Sequence[str]) -> None:
        self.unmatched = dict.fromkeys(globs)
        self._start = len(str(root).rstrip("/\\")) + 1
        bare = {glob: nfc(glob).removeprefix("./").removeprefix("**/").strip("/") for glob in globs}
        self._patterns = {g: re.compile(f"(?:.*/)?{translate(text)}") for g, text in bare.items()}

    def match(self, path: str) -> bool:
        below = nfc(path[self._start :]).replace(os.sep, "/")
        matching = [glob for glob, pattern in self._patterns.items() if pattern.match(below)]
        for glob in matching:
            self.unmatched.pop(glob, None)
        return bool(matching)


class Folder:
    """What it holds is listed once, when it is first asked for."""

    def __init__(self, path: Path, excluded: Exclusions | None = None) -> None:
        self.path, self.excluded = path, excluded
        self._inside: dict[str, Folder] = {}
        self._contents: Contents | None = None

    def __truediv__(self, name: str) -> "Folder":
        return self._inside.setdefault(name, Folder(self.path / name, self.excluded))

    @property
    def contents(self) -> Contents:
        # Up to Python 3.11, a cached_property would let only one thread list at a time.
        self._contents = self._contents or _list(self.path, self.excluded)
        return self._contents

    @cached_property
    def folders(self) -> list[str]:
        """Those with an image somewhere below."""
        inside = [self / name for name in self.contents.folders]
        has_images = overlapped(lambda each: each.contents.images or any(each.images()), inside)
        return list(compress(self.contents.folders, has_images))

    @property
    def empty(self) -> list[str]:
        return sorted({*self.contents.folders} - {*self.folders})

    @property
    def loose(self) -> list[str]:
        """The first few images directly in it."""
        return [*filter(None, self.contents.images.split("/", 6)[:6])]

    def images(self, others: list[str] | None = None) -> Iterator[str]:
        """Relative paths with forward slashes. The first few other files are added to `others`."""
        visited = set()

        def look(prefix: str) -> Contents:
            known = self._inside.get(prefix[:-1]) if prefix else self
            return known.contents if known else _list(self.path / prefix, self.excluded)

        def walk(prefixes: list[str]) -> Iterator[Iterator[str]]:
            for prefix, found in zip(prefixes, overlapped(look, prefixes), strict=True):
                if prefix.count("/") > MAX_DEPTH:
                    raise UserError(f"{self.path} is over {MAX_DEPTH} folders deep. Flatten it.")
                if found.identity not in visited:
                    visited.add(found.identity)
                    if others is not None and len(others) < 6:
                        others.extend(prefix + name for name in found.others[:6])
                    yield map(prefix.__add__, filter(None, found.images.split("/")))
                    yield from walk([f"{prefix}{name}/" for name in found.folders])

        return chain.from_iterable(walk([""]))


def is_clutter(name: str) -> bool:
    return name[0] == "." or name.lower() in _CLUTTER


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _list(folder: Path, excluded: Exclusions | None) -> Contents:
    def wanted(names: list[str]) -> list[str]:
        names = [*filterfalse(is_clutter, names)]
        return [n for n in names if not excluded.match(f"{folder}/{n}")] if excluded else names

    try:
        found = storage.entries(folder)
    except OSError as error:
        fix = "Make it readable, or move it away."
        raise UserError(f"Cannot list {folder} ({error.strerror}). {fix}") from None
    folders, files = wanted(found.folders), wanted(found.files)
    images, others = [*filter(is_image_name, files)], list[str]()
    unknown = [*filterfalse(is_image_name, files)] if len(images) < len(files) else []
    are_images = overlapped(_starts_like_an_image, [f"{folder}/{name}" for name in unknown])
    for name, is_image in zip(unknown, are_images, strict=True):
        (images if is_image else others).append(name)
    # With data.root=. the outputs land inside the data, and must not come back as a class.
    present = [RECORD] if RECORD in found.files else others
    if images and not storage.tree_of(folder) and (own := own_names(folder, present)):
        images = [name for name in images if name not in own]
    for names in (folders, images, others):
        names.sort(key=None if all(map(str.isascii, names)) else nfc)
    return Contents(folders, "/".join(images), others, found.identity)


def _starts_like_an_image(path: str) -> bool:
    with suppress(Unreadable):
        is_raw = path.lower().endswith(_RAW_SUFFIXES)
        return not is_raw and bool(SIGNATURE.match(read_file(path, 32)))
    return False
