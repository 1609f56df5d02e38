"""Keeping a verb from replacing a file that someone else wrote."""

import re
from contextlib import suppress
from pathlib import Path

from leanloop.console import first_few
from leanloop.errors import UserError


def refuse_foreign(path: Path, signature: str, *companions: str) -> None:
    """Call this before writing `path` and the `companions` beside it.

    If `path` exists, it must start as the pattern `signature` says that ours do. The companions,
    which have no such mark, may exist only then.
    """
    with suppress(OSError), path.open("rb") as file:
        if re.match(signature.encode(errors="surrogateescape"), file.read(2**16), re.DOTALL):
            return
    files = (path.parent / name for name in (path.name, *companions))
    # A killed run can leave an empty file, and replacing one loses nothing.
    if names := [file.name for file in files if file.exists() and file.stat().st_size]:
        raise not_ours(path.parent, names)


def not_ours(folder: Path, names: list[str]) -> UserError:
    return UserError(
        f"{folder} holds {first_few(names)}, which leanloop would replace but did not write. Move "
        "that away, or choose another run_dir."
    )
