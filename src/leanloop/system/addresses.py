"""A path that may be an address, such as s3://bucket/photos."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import cast
from urllib.parse import unquote

_ADDRESS = re.compile(r"([a-z][\w+.-]+::)*[a-z][\w+.-]+://", re.IGNORECASE)
_SCHEME = re.compile(r"(^|::)([a-z][\w+.-]+):/?", re.IGNORECASE)


class _Address(PurePosixPath):
    """`Path` would drop one of the two slashes."""

    def __str__(self) -> str:
        return _SCHEME.sub(lambda m: m[0] if m[0][-1] == ":" else f"{m[0]}/", super().__str__())


def is_address(path: str | os.PathLike[str]) -> bool:
    return bool(_ADDRESS.match(os.fspath(path)))


def as_path(text: str) -> Path:
    """An address can be joined and compared like a path, but only `data.storage` can read it."""
    return cast(Path, _Address(text)) if is_address(text) else Path(text)


def absolute(path: str) -> str:
    if path.startswith("file://"):
        path = unquote(path.removeprefix("file://"))
    return path.rstrip("/") if is_address(path) else os.path.abspath(os.path.expanduser(path))
