"""Reading saved tensors without running anything that the file holds."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from leanloop.console import log
from leanloop.errors import Failure, UserError


class Damaged(UserError):
    pass


def read_saved(path: Path) -> dict[str, Any]:
    """A safetensors or torch.save file, checked. Its tensors may be mapped from the file."""
    try:
        with path.open("rb") as file:
            head = file.read(9)
        if head[8:] == b"{":
            return load_file(path)
        if zipped := head.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:  # torch.load would accept a flipped bit
                if member := archive.testzip():
                    raise ValueError(f"wrong checksum in {member}")
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipped))
    except (MemoryError, Failure):
        raise
    except OSError as error:
        if error.errno not in (None, 22):  # 22 is a seek past the end, which means damage
            raise UserError(f"Cannot read {path} ({error.strerror}). Check the path.") from None
        raise Damaged(f"{path} is damaged ({error}).") from None
    except Exception as error:
        reason = str(error).split(". ")[0].splitlines()[0] if str(error) else "cut short"
        raise Damaged(f"{path} is damaged, or is not a file of plain weights ({reason}).") from None


def checkpoint_in(path: str) -> Path:
    """The file itself, or a run directory's best weights."""
    if not Path(path).is_dir():
        return Path(path)
    for name in ("best.pt", "last.pt", "previous.pt"):
        if (file := Path(path, "checkpoints", name)).exists():
            if name != "best.pt":
                log.warning(f"{path} has no best.pt yet, so {name} is used.")
            return file
    raise UserError(f"{path} holds no checkpoint. Name a run directory or a weights file.")
