"""The folder that some archives would unpack to. Nothing is really unpacked."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from leanloop.data.storage.archives import SUFFIX, Kind, Member, Read, content_of, members
from leanloop.system.errors import UserError
from leanloop.vision.images.walk import is_clutter, is_image_name
from leanloop.vision.images.words import (
    any_split_named,
    are_batches,
    only_split_named,
    split_folder,
    split_named,
)

_PADDED = re.compile(r"(^|[_. -])0\d{3,}([_-]of[_-]\d+)?$")  # as in 000012 or pets-0012-of-0100
_COUNTED = re.compile(r"[_. (-]\d+\)?$")
MOST_LABEL_BYTES = 2**16
TABLE = "labels.jsonl"  # made from the .json files of WebDataset shards


class Unpacked(NamedTuple):
    files: dict[str, Member]  # by their paths below the archive's own folder
    rows: dict[str, dict[str, Any]]  # for `TABLE`, by the same paths
    is_shard: bool = False  # of a WebDataset, whose names may repeat in the next shard


def unpack(name: str, read: Read, size: int, block: int, is_alone: bool) -> Unpacked:
    """`is_alone` says that it is the whole data set, so that its name means nothing."""
    labels: dict[int, bytes] = {}
    found = members(name, read, size, block, labels)
    found = {p: m for p, m in found.items() if p and not any(map(is_clutter, p.split("/")))}
    stem = SUFFIX.sub("", posixpath.basename(name.partition("?")[0]))
    if not any(map(is_image_name, found)):
        found = dict(_with_inner_archives(name, found, read, block))

    def text_of(member: Member) -> str:
        content = labels.get(member.offset)
        content = content or content_of(member, read, 0, min(member.size, MOST_LABEL_BYTES))
        return content.decode("utf-8-sig", "replace").strip()

    if shard := _with_classes(stem, found, text_of, is_alone):
        return shard
    folder = "" if is_alone else _folder_for(stem, found)
    files = {folder + path: member for path, member in found.items()}
    # A tar that is named for its class has its labels already, whatever lies beside its images.
    beside = {} if folder == f"{stem}/" and not any_split_named(stem) else _beside(files, ".json")
    rows = {path: _fields(text_of, member) for path, member in beside.items()}
    if rows:
        files = {path: member for path, member in files.items() if not path.endswith(".json")}
    return Unpacked(files, rows, is_shard=bool(rows))


def _folder_for(stem: str, found: dict[str, Member]) -> str:
    """An archive gets a folder of its name, unless it has one inside or is one of several parts."""
    images = [path for path in found if is_image_name(path)]
    tops = {path.partition("/")[0] if "/" in path else "" for path in images}
    if not tops or tops == {stem}:
        return ""
    split = any_split_named(stem) if re.search(r"\d\)?$", stem) else ""
    # A number says little of loose images, since class_1.tar may well be a class.
    is_counted = _PADDED.search(stem) or ("" not in tops and _COUNTED.search(stem))
    if not (split or is_counted or are_batches([stem])):
        return f"{stem}/"
    return f"{split}/" if split and not any(map(split_named, tops)) else ""


def _with_inner_archives(
    name: str, found: dict[str, Member], read: Read, block: int
) -> Iterator[tuple[str, Member]]:
    """ImageNet ships as one tar that holds a tar for each class."""
    for path, outer in found.items():
        if outer.kind == Kind.FOLDER or not SUFFIX.search(path):
            yield path, outer
            continue
        if outer.kind != Kind.IN_TAR:
            raise UserError(f"{name} holds other archives, such as {path}. Unpack only the outer.")

        def read_inner(start: int, size: int, outer: Member = outer) -> bytes:
            return read(outer.offset + start, max(0, min(size, outer.size - start)))

        inner = members(f"{name}/{path}", read_inner, outer.size, block)
        above, stem = posixpath.split(SUFFIX.sub("", path))
        folder = posixpath.join(above, _folder_for(stem, inner))
        for each, member in inner.items():
            yield folder + each, member._replace(offset=outer.offset + member.offset)


def _beside(found: dict[str, Member], suffix: str) -> dict[str, Member]:
    """By image. In a WebDataset, the files of one sample share their name up to its first dot."""
    images = (path for path in found if is_image_name(path) and found[path].kind == Kind.IN_TAR)
    keys = ((path, re.sub(r"\.[^/]*$", suffix, path, count=1)) for path in images)
    return {path: found[key] for path, key in keys if key in found}


def _with_classes(
    stem: str, found: dict[str, Member], text_of: Callable[[Member], str], is_alone: bool
) -> Unpacked | None:
    """Each image goes into the folder that its .cls names. One without is left outside them."""
    if not (classes := _beside(found, ".cls")):
        return None
    files = {}
    for path in filter(is_image_name, found):
        split = only_split_named(split_folder(path))
        split = split or ("" if is_alone else any_split_named(stem))
        label = text_of(classes[path]).replace("/", "_").lstrip(".") if path in classes else ""
        files["/".join(filter(None, (split, label, path.replace("/", "_"))))] = found[path]
    return Unpacked(files, {}, is_shard=True)


def _fields(text_of: Callable[[Member], str], member: Member) -> dict[str, Any]:
    """Those that a table's cell can hold."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text_of(member))
        fields = value if isinstance(value, dict) else {"label": value}
        return {key: each for key, each in fields.items() if len(str(each)) <= 200}
    return {}
