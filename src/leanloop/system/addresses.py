"""A path that may be an address, such as s3://bucket/photos."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import cast
from urllib.parse import unquote

_ADDRESS = re.compile(r"[a-z][\w+.-]+://", re.IGNORECASE)
_NO_HOST = "\x1f"  # stands between the second and the third slash of hdfs:///photos


class _Address(PurePosixPath):
    """`Path` would keep only one of the slashes."""

    def __str__(self) -> str:
        text = re.sub(r"^([\w+.-]+):(/|$)", r"\1://", super().__str__())
        return text.replace(_NO_HOST, "")


def is_address(path: str | os.PathLike[str]) -> bool:
    return bool(_ADDRESS.match(os.fspath(path)))


def as_path(text: str) -> Path:
    """An address can be joined and compared like a path, but only `data.storage` can read it."""
    if not is_address(text):
        return Path(text)
    return cast(Path, _Address(text.replace(":///", f"://{_NO_HOST}/", 1)))


def absolute(path: str) -> str:
    if path.startswith(("file://", "local://")):
        path = unquote(path.partition("://")[2])
    return path.rstrip("/") if is_address(path) else os.path.abspath(os.path.expanduser(path))
