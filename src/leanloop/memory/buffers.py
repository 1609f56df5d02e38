"""Big buffers, checked against the budget before a page of them is touched."""

import math
import mmap
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .budget import MemoryBudget
from .sizes import format_size
from .terms import term
from .tree import read_tree

STRATEGIES = ("zeros", "empty", "none")


class OverBudget(MemoryError):
    """A buffer was refused before it was allocated."""


class InputTooLarge(OverBudget):
    """So was a file, and no leaner setting would help."""


def allocate(
    shape: int | Sequence[int],
    dtype: Any = torch.float32,
    strategy: str = "zeros",
    *,
    limit: str | int = "auto",
    path: str | os.PathLike[str] | None = None,
) -> torch.Tensor:
    """A CPU tensor for many outputs, or a `MemoryError` now instead of a killed process later.

    `zeros` commits every page at once. `empty` reserves the addresses, and pages are committed
    as they are written. `none` bypasses the allocator, so the system takes each page back as soon
    as the tensor is dropped. With `path`, the tensor is a mapped .npy file and holds no memory.
    """
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r}.")
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if not isinstance(dtype, torch.dtype):
        dtype = torch.from_numpy(np.empty(0, dtype)).dtype
    size = math.prod(shape) * dtype.itemsize
    if path is not None:
        return _in_file(Path(path), shape, dtype, size)
    require_room(size, limit, f"A tensor of shape {shape}", "Pass path= to keep it in a file.")
    if strategy == "none" and size:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=dtype).view(shape)
    return (torch.zeros if strategy == "zeros" else torch.empty)(shape, dtype=dtype)


def require_room(size: int, limit: str | int, what: str, fix: str, margins: float = 0) -> None:
    """Refuse early: the kernel grants almost any size, and kills the process that fills it."""
    room = MemoryBudget.now(limit, 0 if limit == "auto" else read_tree().held)
    free = max(0, room.headroom(margins))
    if limit != "auto":
        lead = f"{fix} Or raise" if room.held < room.limit else "Raise"
        held, budget = format_size(room.held), format_size(room.limit)
        fix = f"{lead} {term('limit')}: {held} of its {budget} are held."
    if size > free:
        raise OverBudget(
            f"{what} needs {format_size(size)} but {format_size(free)} are free. {fix}"
        )


def describe_buffer(size: int, strategy: str) -> str:
    reserved = format_size(0 if strategy == "none" else size)
    resident = format_size(size if strategy == "zeros" else 0)
    return f"{reserved} reserved, {resident} resident (memory.preallocate={strategy})"


def reserve_disk(path: Path, size: int) -> None:
    """Give a file its blocks now: writing to a mapped hole on a full disk kills the process."""
    with path.open("ab") as file:
        stat = os.fstat(file.fileno())
        missing = size - getattr(stat, "st_blocks", stat.st_size // 512) * 512
        if missing > (free := shutil.disk_usage(path.parent).free):
            raise OSError(f"{path} needs {format_size(size)} but {format_size(free)} are free")
        if missing > 0 and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        elif stat.st_size < size:
            file.truncate(size)


def _in_file(path: Path, shape: tuple[int, ...], dtype: torch.dtype, size: int) -> torch.Tensor:
    array = np.lib.format.open_memmap(path, "w+", torch.empty(0, dtype=dtype).numpy().dtype, shape)
    try:
        reserve_disk(path, array.offset + size)
    except OSError:
        path.unlink()
        raise
    return torch.from_numpy(array)
