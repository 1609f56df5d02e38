"""Opening `data.root`, which may be a folder, an archive, a folder of archives or an address."""

import hashlib
import json
import os
import pickle
import posixpath
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, TypeVar, cast

from leanloop import __version__
from leanloop.config.schema import DataConfig
from leanloop.data import storage
from leanloop.data.packed import MappedBytes
from leanloop.data.storage import disk, remote
from leanloop.data.storage.archives import SUFFIX, Kind, Member
from leanloop.data.storage.files import Status
from leanloop.data.storage.tree import MOUNTED, Archives, Tree, read_archive, write_index
from leanloop.store.files import cache_folder
from leanloop.system.addresses import as_path, is_address
from leanloop.system.console import plain, progress_bar
from leanloop.system.errors import UserError
from leanloop.system.masking import masked
from leanloop.vision.images.demo import demo_folder
from leanloop.vision.images.overlap import overlapped
from leanloop.vision.images.tables.rows import SUFFIXES as TABLES
from leanloop.vision.images.unpacking import TABLE, Unpacked, unpack
from leanloop.vision.images.walk import MAX_DEPTH, Exclusions, Folder, is_clutter, is_image_name

T = TypeVar("T")
Files = list[tuple[str, Status]]  # below the root
LOCAL_BLOCK, REMOTE_BLOCK = 2**13, 2**22  # bytes that are read at a time to index a tar
AT_A_TIME = 8  # archives
SLOW_SECONDS = 2  # a listing that takes longer is good for ten times as long
_listed_until: dict[str, float] = {}


def is_archive(path: str) -> bool:
    return bool(SUFFIX.search(path.partition("?")[0] if is_address(path) else path))


def root_of(data: DataConfig) -> Folder:
    """A folder's archives are read only if it has no image outside them."""
    path = as_path(data.root) if data.root else demo_folder(cache_folder(data.cache_dir))
    root, excluded = str(path), Exclusions(path, data.exclude) if data.exclude else None
    if time.monotonic() < _listed_until.get(key := ascii((root, data.exclude)), 0):
        return Folder(path, excluded)
    began = time.monotonic()
    MOUNTED.pop(root.replace(os.sep, "/"), None)
    if is_address(root):
        status = remote.describe(root)
        files = [("", status)] if status else sorted(_in_bucket(root, excluded))
    elif path.is_dir():
        folder = Folder(path, excluded)
        if folder.loose or folder.folders:
            return folder
        files = sorted(_on_disk(folder))
        if not any(is_archive(name) for name, _ in files):
            return folder
    else:
        files = [("", _status_of(root))]
    if files and not files[0][0] and not is_archive(root):
        raise UserError(f"data.root={masked(root)} is not a folder, a .zip or a .tar.")
    if (seconds := time.monotonic() - began) > SLOW_SECONDS:
        _listed_until[key] = time.monotonic() + 10 * seconds
    _mount(root, files, cache_folder(data.cache_dir))
    return Folder(path, excluded)


def unread_archives(root: Folder) -> list[str]:
    """Those that lie beside unpacked images, and do not seem to be what these came from."""
    stems = {name: SUFFIX.sub("", name) for name in root.contents.others if is_archive(name)}
    return [name for name, stem in stems.items() if stem not in (root.path.name, *root.folders)]


def remembered(base: str | Path, cache_dir: str | None, key: object, compute: Callable[[], T]) -> T:
    """For a mounted folder, whose version covers all its files, a result is kept for next time."""
    if not (tree := storage.tree_of(base)):
        return compute()
    file = cache_folder(cache_dir) / f"{tree.version}-{_digest(key)}.pickle"
    with suppress(OSError, EOFError, pickle.UnpicklingError), file.open("rb") as kept:
        if os.name != "posix" or os.fstat(kept.fileno()).st_uid == os.getuid():  # it can run code
            return cast(T, pickle.load(kept))
    result = compute()
    with suppress(OSError), _writing(file) as kept:
        pickle.dump(result, kept)
    return result


def _status_of(path: str) -> Status:
    try:
        return disk.status(path)
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). Check the path.") from None


def _on_disk(folder: Folder, prefix: str = "") -> Iterator[tuple[str, Status]]:
    for name in folder.contents.others:
        if is_archive(name) or (folder.path / name).is_file():
            yield prefix + name, _status_of(str(folder.path / name))
    for name in folder.contents.folders:
        yield from _on_disk(folder / name, f"{prefix}{name}/")


def _in_bucket(root: str, excluded: Exclusions | None) -> Iterator[tuple[str, Status]]:
    prefixes = [""]
    with progress_bar("Listing", unit=" files") as bar:
        for _ in range(MAX_DEPTH):
            found = overlapped(lambda each: [*remote.listing(f"{root}/{each}")], prefixes)
            folders = []
            for prefix, listing in zip(prefixes, found, strict=True):
                for name, status in listing:
                    if is_clutter(name) or (excluded and excluded.match(f"{root}/{prefix}{name}")):
                        continue
                    if status:
                        yield prefix + name, status
                    else:
                        folders.append(f"{prefix}{name}/")
                bar.update(len(listing))
            prefixes = folders


def _mount(root: str, files: Files, cache: Path) -> None:
    family = f"index-{_digest(masked(root))}"
    version = f"{family}-{_digest((__version__, files))}"
    index = cache / f"{version}.bin"
    if not (index.exists() and os.access(index, os.W_OK)):
        has_images = any(is_image_name(name) for name, _ in files)
        archives = [] if has_images else [each for each in files if is_archive(each[0] or root)]
        for outdated in cache.glob(f"{family}-*"):
            if not outdated.name.startswith(version):
                outdated.unlink(missing_ok=True)
        with _writing(index) as file:
            write_index(file, _contents(root, files, archives), archives)
    Tree(root, MappedBytes(index), version)


def _contents(root: str, files: Files, archives: Archives) -> Iterator[tuple[str, Member | bytes]]:
    packed, owners = dict(archives), dict[int, str]()
    for name, status in files:
        if name not in packed:
            owners[hash(name)] = name
            yield name, Member(Kind.FILE, status.size, checksum=status.stamp % 2**32)
    table = bytearray()
    for number, (name, unpacked) in enumerate(_unpacked(root, archives)):
        above = posixpath.dirname(name) + "/" * ("/" in name)
        for inner, member in unpacked.files.items():
            path = above + inner
            # Shards may number their samples alike, and each part may bring a table.
            if (unpacked.is_shard or path.lower().endswith(TABLES)) and hash(path) in owners:
                folder, file = posixpath.split(path)
                path = posixpath.join(folder, f"{SUFFIX.sub('', posixpath.basename(name))}_{file}")
            if member.kind == Kind.FOLDER or owners.setdefault(hash(path), name) == name:
                yield path, member._replace(archive=number)
            elif is_image_name(path):
                raise UserError(
                    f"Both {owners[hash(path)]} and {name} hold {plain(path)}. Leave one out with "
                    "data.exclude, or put each in a folder of its own."
                )
            if inner in unpacked.rows:
                fields = {k: v for k, v in unpacked.rows[inner].items() if k != "file_name"}
                table += json.dumps({"file_name": path} | fields).encode() + b"\n"
    if table and hash(TABLE) not in owners:
        yield TABLE, bytes(table)


def _unpacked(root: str, archives: Archives) -> Iterator[tuple[str, Unpacked]]:
    def one(archive: tuple[str, Status]) -> tuple[str, Unpacked]:
        name, status = archive
        path = f"{root}/{name}" if name else root
        block = REMOTE_BLOCK if is_address(root) else LOCAL_BLOCK
        read = partial(read_archive, path, status)
        return name, unpack(masked(path), read, status.size, block, is_alone=not name)

    with progress_bar("Indexing", total=len(archives), unit=" archives") as bar:
        for start in range(0, len(archives), AT_A_TIME):
            for each in overlapped(one, archives[start : start + AT_A_TIME]):
                yield each
                bar.update()


@contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    """Several ranks may write the same file at once, so each has a draft of its own."""
    with NamedTemporaryFile(dir=path.parent, prefix=".draft-", delete=False) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
