"""Where each file of a zip or a tar lies, and reading it from there without unpacking."""

import bz2
import errno
import io
import posixpath
import re
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import IntEnum
from typing import IO, Any, NamedTuple, cast

from leanloop.system.console import for_shell, plain
from leanloop.system.errors import UserError, first_line

Read = Callable[[int, int], bytes]  # from an offset, so many bytes or as many as there are
SUFFIX = re.compile(r"(?i)\.(zip|tar|tar\.(gz|bz2|xz|zst)|tgz|tbz2?|txz|7z|rar)$")
_DECOMPRESSORS = {
    b"\x1f\x8b": "gunzip",
    b"BZh": "bunzip2",
    b"\xfd7zXZ": "unxz",
    b"(\xb5/\xfd": "unzstd",
}
_ZIP_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and the extras
_USUAL_HEADER, _SMALL_LABEL = 512, 2048


class Kind(IntEnum):
    FOLDER, FILE, TEXT, BROKEN = range(4)  # outside any archive; made by leanloop; with no content
    IN_TAR, STORED, DEFLATED, BZIP2 = range(4, 8)


_ZIP_KINDS = {zipfile.ZIP_STORED: Kind.STORED, zipfile.ZIP_DEFLATED: Kind.DEFLATED}
_ZIP_KINDS[zipfile.ZIP_BZIP2] = Kind.BZIP2


class Member(NamedTuple):
    kind: int
    size: int = 0
    offset: int = 0  # in a tar, of its content; in a zip, of its header
    packed_size: int = 0
    checksum: int = 0
    archive: int = 0  # its number in a tree


def members(
    name: str, read: Read, size: int, block: int, labels: dict[int, bytes] | None = None
) -> dict[str, Member]:
    """By their paths, which are only ever keys. `block` is how much to read at a time.

    A tar's small label files are put in `labels` on the way, by their offsets.
    """
    file = ranges(read, size, block)
    start = file.read(262)
    file.seek(0)
    is_tar = start[257:] == b"ustar" or name.lower().endswith(".tar")
    if start[257:] != b"ustar":
        _refuse_compressed(name, start)
    try:
        return (
            _in_tar(file, size, {} if labels is None else labels)
            if is_tar
            else dict(_in_zip(name, file))
        )
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, struct.error, UnicodeError) as error:
        fix = "Download or copy it again."
        raise UserError(f"{name} is cut short or damaged ({first_line(error)}). {fix}") from None


def content_of(member: Member, read: Read, start: int, size: int) -> bytes:
    """Raises `OSError` for a member that is damaged."""
    if member.kind == Kind.IN_TAR:
        return read(member.offset + start, size)
    end, is_stored = start + size, member.kind == Kind.STORED
    # A bzip2 block must be whole. Otherwise, packing makes nothing much larger.
    needed = min(member.packed_size, end if is_stored else end + end // 4 + 2**20)
    # The header's length shows only in the header, so one read takes it along.
    first = read(member.offset, _USUAL_HEADER + (0 if is_stored and start else needed))
    begins = _header_length(first)
    if is_stored and start:
        return read(member.offset + begins + start, size)
    packed = first[begins : begins + needed]
    if len(packed) < needed:
        packed = read(member.offset + begins, needed)
    content = packed if is_stored else _inflated(member.kind, packed, end)
    if len(content) < end or (end == member.size and zlib.crc32(content) != member.checksum):
        raise OSError(errno.EBADMSG, "damaged in its archive")
    return content[start:]


def stream_of(member: Member, read: Read, block: int, may_seek: bool) -> IO[bytes]:
    """Unlike `content_of`, it never holds more than a block of the member."""
    begins = member.offset
    if member.kind != Kind.IN_TAR:
        begins += _header_length(read(member.offset, _ZIP_HEADER.size))
    size = member.size if member.kind == Kind.IN_TAR else member.packed_size
    packed = ranges(lambda start, count: read(begins + start, count), size, block)
    if member.kind == Kind.IN_TAR or (member.kind == Kind.STORED and may_seek):
        return packed
    if member.kind == Kind.BZIP2:  # zipfile would inflate it without a bound
        unpacked = cast(IO[bytes], bz2.BZ2File(packed))
    else:
        info = zipfile.ZipInfo()
        info.compress_type = next(key for key, kind in _ZIP_KINDS.items() if kind == member.kind)
        info.compress_size, info.file_size, info.CRC = size, member.size, member.checksum
        unpacked = cast(IO[bytes], zipfile.ZipExtFile(packed, "r", info))
    if not may_seek:
        return unpacked
    copy = tempfile.TemporaryFile()  # noqa: SIM115  (each seek back would inflate it all again)
    shutil.copyfileobj(unpacked, copy)
    copy.seek(0)
    return copy


def ranges(read: Read, size: int, block: int) -> IO[bytes]:
    """A file that fetches `block` bytes at a time."""
    return io.BufferedReader(_Ranges(read, size), block)


def _header_length(start: bytes) -> int:
    signature, name, extras = _ZIP_HEADER.unpack_from(start.ljust(_ZIP_HEADER.size))
    if signature != b"PK\3\4":
        raise OSError(errno.EBADMSG, "damaged in its archive")
    return int(_ZIP_HEADER.size + name + extras)


def _inflated(kind: int, packed: bytes, most: int) -> bytes:
    decompressor: Any = zlib.decompressobj(-15) if kind == Kind.DEFLATED else bz2.BZ2Decompressor()
    with suppress(zlib.error, OSError):
        return bytes(decompressor.decompress(packed, most))
    return b""


def _refuse_compressed(name: str, start: bytes) -> None:
    if tool := next((t for magic, t in _DECOMPRESSORS.items() if start.startswith(magic)), None):
        plain_tar = posixpath.basename(SUFFIX.sub("", name)) + ".plain.tar"
        command = f"{tool} < {for_shell(name)} > {for_shell(plain_tar)}"
        raise UserError(
            f"{name} is compressed as a whole, so a file in it cannot be read without all those "
            "before it. If it holds no images, leave it out with data.exclude. Images hardly "
            f"compress, so keep them in a plain tar: {command}"
        )
    if start.startswith((b"7z\xbc\xaf", b"Rar!")):
        raise UserError(f"{name} cannot be read in place. Unpack it, or repack it as a zip.")


def _in_zip(name: str, file: Any) -> Iterator[tuple[str, Member]]:
    for info in zipfile.ZipFile(file).infolist():
        if info.flag_bits & 1:
            raise UserError(f"{name} is encrypted. Unpack it, or repack it without a password.")
        if (kind := _ZIP_KINDS.get(info.compress_type)) is None:
            raise UserError(
                f"{name} packs {plain(info.filename)} by a rare method. Unpack it with 7-Zip, or "
                "repack it with zip -r."
            )
        path = info.filename.replace("\\", "/")
        if not info.flag_bits & 0x800:  # many programs write UTF-8 without saying so
            with suppress(UnicodeError):
                path = path.encode("cp437").decode()
        sizes = info.file_size, info.header_offset, info.compress_size, info.CRC
        yield _cleaned(path), Member(Kind.FOLDER) if path.endswith("/") else Member(kind, *sizes)


def _in_tar(file: Any, size: int, labels: dict[int, bytes]) -> dict[str, Member]:
    found, links = dict[str, Member](), dict[str, str]()
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            path = _cleaned(info.name)
            if info.islnk() or info.issym():
                above = posixpath.dirname(path) if info.issym() else ""
                links[path] = posixpath.normpath(posixpath.join(above, info.linkname))
            if info.isreg() and not info.issparse():
                found[path] = Member(Kind.IN_TAR, info.size, info.offset_data)
                if info.size <= _SMALL_LABEL and path.endswith((".cls", ".json")):
                    file.seek(info.offset_data)
                    labels[info.offset_data] = file.read(info.size)
            else:
                found[path] = Member(Kind.FOLDER if info.isdir() else Kind.BROKEN)
        # tarfile takes a cut, or a damaged header, for the end.
        file.seek(archive.offset)
        if archive.offset >= size or file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError(f"no end mark after {len(found):,} files")
    folders = {posixpath.dirname(path) for path in found} if links else set()
    for path, target in links.items():
        for _ in range(8):
            target = links.get(target, target)
        if target in found and found[target].kind == Kind.IN_TAR:
            found[path] = found[target]
        elif not f"{path}/".startswith(f"{target}/"):  # a link to a folder, but not to its own
            inside = (
                [each for each in found if each.startswith(f"{target}/")]
                if target in folders
                else []
            )
            found |= {path + each.removeprefix(target): found[each] for each in inside}
            found[path] = Member(Kind.FOLDER) if inside else found[path]
    return found


def _cleaned(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in ("", ".", ".."))


class _Ranges(io.RawIOBase):
    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        content = self._read(self._position, max(0, min(len(buffer), self._size - self._position)))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
