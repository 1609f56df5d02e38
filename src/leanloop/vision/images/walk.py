"""Finding the images under a folder: sorted, without clutter, and without following a loop."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import translate
from functools import partial
from itertools import chain
from pathlib import Path

from leanloop.data.source import Unreadable
from leanloop.store.outputs import PICTURES, RECORD, own_names
from leanloop.system.errors import UserError
from leanloop.vision.images.decode import SIGNATURE, read_file
from leanloop.vision.images.overlap import overlapped

MAX_DEPTH = 64
NETPBM_SUFFIXES = (".ppm", ".pgm", ".pbm", ".pnm")
# These count as images whatever they hold, so that a broken one is reported and not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".jp2", ".j2k", ".heic", ".heif", *NETPBM_SUFFIXES),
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


@dataclass
class Contents:
    folders: list[str]
    images: list[str]
    others: list[str]


class Exclusions:
    """`data.exclude`. A glob may match the path below `root` from any of its folders on."""

    def __init__(self, root: Path, globs: Sequence[str]) -> None:
        self.unmatched = dict.fromkeys(globs)
        self._start = len(os.path.join(root, ""))
        bare = {glob: nfc(glob).removeprefix("./").removeprefix("**/").strip("/") for glob in globs}
        self._patterns = {g: re.compile(f"(?:.*/)?{translate(text)}") for g, text in bare.items()}

    def match(self, path: str) -> bool:
        below = nfc(path[self._start :]).replace(os.sep, "/")
        matching = [glob for glob, pattern in self._patterns.items() if pattern.match(below)]
        for glob in matching:
            self.unmatched.pop(glob, None)
        return bool(matching)


def contents(folder: str | Path, excluded: Exclusions | None = None) -> Contents:
    found, has_record = Contents([], [], []), False
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name.lower()
                has_record |= name == RECORD
                if name[0] == "." or name in _CLUTTER or (excluded and excluded.match(entry.path)):
                    continue
                try:
                    is_folder = entry.is_dir()
                except OSError:  # a link to itself
                    is_folder = False
                if is_folder:
                    found.folders.append(entry.name)
                elif name.endswith(IMAGE_SUFFIXES) or _starts_like_an_image(entry.path):
                    found.images.append(entry.name)
                else:
                    found.others.append(entry.name)
    except OSError as error:
        raise UserError(
            f"Cannot list {folder} ({error.strerror}). Make it readable, or move it away."
        ) from None
    # With data.root=. the outputs land inside the data, and must not come back as a class.
    if found.images and (own := own_names(Path(folder), [RECORD] if has_record else found.others)):
        found.images = [name for name in found.images if name not in own]
    for names in (found.folders, found.images, found.others):
        names.sort(key=None if all(map(str.isascii, names)) else nfc)
    return found


def images_under(
    folder: Path,
    excluded: Exclusions | None = None,
    others: list[str] | None = None,
    top: Contents | None = None,
    above: Set[int] | None = None,
) -> Iterator[str]:
    """Relative paths with forward slashes. The first few other files are added to `others`.

    A caller who knows the folder's `contents` or its `folders_above` can pass them.
    """
    visited = set(folders_above(folder) if above is None else above)

    def look(prefix: str) -> tuple[int, Contents | None]:
        if (seen := identity(folder / prefix)) in visited:
            return seen, None
        return seen, top if top and not prefix else contents(folder / prefix, excluded)

    def walk(prefixes: list[str]) -> Iterator[Iterator[str]]:
        for prefix, (seen, found) in zip(prefixes, overlapped(look, prefixes), strict=True):
            if not found or seen in visited:
                continue
            visited.add(seen)
            if prefix.count("/") > MAX_DEPTH:
                raise UserError(
                    f"{folder} is over the limit of {MAX_DEPTH} folders deep. Flatten it."
                )
            if others is not None and len(others) < 6:
                others.extend(prefix + name for name in found.others[:6])
            yield map(prefix.__add__, found.images)
            yield from walk([f"{prefix}{name}/" for name in found.folders])

    return chain.from_iterable(walk([""]))


def folders_above(folder: Path) -> set[int]:
    """A link back to one of these would pull in every other class."""
    return set(map(identity, {*folder.parents, *folder.resolve().parents}))


def identity(folder: Path) -> int:
    status = folder.stat()
    return status.st_dev << 64 | status.st_ino if status.st_ino else hash(folder.resolve())


def _starts_like_an_image(path: str) -> bool:
    with suppress(Unreadable):
        return not path.lower().endswith(_RAW_SUFFIXES) and bool(
            SIGNATURE.match(read_file(path, 32))
        )
    return False
