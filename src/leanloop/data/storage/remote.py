"""Files at an address that fsspec knows. Every error is retried, since none is about the image."""

import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any, TypeVar

from leanloop.data.storage.files import Status, retrying
from leanloop.system.errors import UserError, first_line
from leanloop.system.masking import masked

T = TypeVar("T")
_VERSIONS = (
    *("ETag", "etag", "generation", "Content-MD5", "LastModified", "Last-Modified"),
    *("last_modified", "updated", "mtime", "modify", "created"),
)
_has_failed = threading.Event()


def describe(address: str) -> Status | None:
    """Of a file, or None for a folder. This is the first request, so it explains a wrong address."""

    def attempt() -> dict[str, Any]:
        system, path = _locate(address)
        try:
            return dict(system.info(path))
        except (FileNotFoundError, PermissionError) as error:
            if isinstance(error.__cause__, OSError):  # a server that is out of reach
                raise
            problem = "does not exist" if type(error) is FileNotFoundError else "is not allowed"
            fix = "Check the address and the credentials."
            raise UserError(f"{masked(address)} {problem}. {fix}") from None

    found = _retrying(address, attempt)
    return _status(address, found) if found["type"] == "file" else None


def status(address: str) -> Status:
    if not (found := describe(address)):
        raise UserError(f"{masked(address)} is a folder. Name a file.")
    return found


def listing(address: str) -> Iterator[tuple[str, Status | None]]:
    """Each name in a folder, with None for a folder. The library asks for them page by page."""
    system, path = _locate(address)
    for found in _retrying(address, lambda: system.ls(path, detail=True)):
        # Some tools mark a folder with an empty object of its name.
        name = found["name"].removeprefix(path.rstrip("/")).strip("/")
        if name and "/" not in name:
            yield name, None if found["type"] == "directory" else _status(address, found)


def read(address: str, start: int = 0, size: int = -1) -> bytes:
    """Exactly `size` bytes, if that is given."""

    def attempt() -> bytes:
        end = None if size < 0 else start + size
        # The S3 client takes as long over a request as decoding does. A signed link takes a third.
        system, path = _locate(address)
        try:
            if address.startswith("s3://") and not _has_failed.is_set():
                system, path = _web(os.getpid()), _signed(address, int(time.time() // 600))
            content: bytes = system.cat_file(path, start=start, end=end)
        except Exception:
            _has_failed.set()  # a bucket may forbid such links, so the client does the rest
            raise
        if 0 <= size != len(content):
            raise OSError(f"the server sent {len(content):,} bytes in place of {size:,}")
        return content

    return _retrying(address, attempt) if size else b""


def _retrying(address: str, action: Callable[[], T]) -> T:
    fix = "Check the network and the credentials."
    return retrying(
        action, lambda _: True, f"Reading {masked(address)} keeps failing ({{}}). {fix}"
    )


def _status(address: str, found: dict[str, Any]) -> Status:
    if found.get("size") is None:
        raise UserError(f"{masked(address)} does not tell the sizes of its files. Download it.")
    versions = [str(found[key]) for key in _VERSIONS if key in found]
    return Status(int(found["size"]), zlib.crc32(ascii(versions[:1]).encode()))


def _locate(address: str) -> tuple[Any, str]:
    scheme, _, rest = address.partition("://")
    system = _file_system(f"{scheme}://{rest.partition('/')[0]}", os.getpid())
    return system, system._strip_protocol(address)


@lru_cache(4096)
def _signed(address: str, period: int) -> str:
    system, path = _locate(address)
    return str(system.sign(path, expiration=3600))


@cache
def _web(pid: int) -> Any:
    import aiohttp
    import fsspec

    client = {"trust_env": True, "timeout": aiohttp.ClientTimeout(sock_connect=10, sock_read=60)}
    return fsspec.filesystem("http", encoded=True, client_kwargs=client, skip_instance_cache=True)


@cache
def _file_system(host: str, pid: int) -> Any:
    """Each process has its own, since an asynchronous one does not survive a fork."""
    import fsspec

    try:
        return fsspec.url_to_fs(host, skip_instance_cache=True, use_listings_cache=False)[0]
    except (ImportError, ValueError) as error:
        fix = "pip install s3fs" if host.startswith("s3") else first_line(error)
        raise UserError(f"{host.partition(':')[0]}:// cannot be read here: {fix}") from None
