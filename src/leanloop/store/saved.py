"""Reading saved tensors without running anything that the file holds."""

import argparse
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file

from leanloop.memory.bounds import lifted
from leanloop.system.console import log
from leanloop.system.errors import Failure, UserError, raise_if_out_of_memory


class Damaged(UserError):
    pass


@lifted()  # a mapped file takes no memory
def read_saved(path: Path, skip_objects: bool = False) -> dict[str, Any]:
    """A safetensors or torch.save file, checked. Its tensors may be mapped from the file.

    With `skip_objects`, whatever else it holds beside plain data is read as a blank.
    """
    try:
        with path.open("rb") as file:
            head = file.read(9)
        if head[8:] == b"{":
            return load_file(path)
        if zipped := head.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:  # torch.load would accept a flipped bit
                if member := archive.testzip():
                    raise ValueError(f"wrong checksum in {member}")
        content = _load_skipping_objects(path, zipped) if skip_objects else _load(path, zipped)
        if skip_objects and isinstance(content, list | tuple):  # such as (state, epoch)
            return {str(number): part for number, part in enumerate(content)}
        return {} if isinstance(content, _Blank) else dict(content)
    except Failure:
        raise
    except OSError as error:
        raise_if_out_of_memory(error)
        if error.errno not in (None, 22):  # 22 is a seek past the end, which means damage
            raise UserError(f"Cannot read {path} ({error.strerror}). Check the path.") from None
        raise Damaged(f"{path} is damaged ({error}).") from None
    except Exception as error:
        raise_if_out_of_memory(error)
        reason = str(error).split(". ")[0].splitlines()[0] if str(error) else "cut short"
        raise Damaged(f"{path} is damaged, or is not a file of plain weights ({reason}).") from None


def _load(path: Path, zipped: bool) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)


def _load_skipping_objects(path: Path, zipped: bool) -> Any:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return _load(path, zipped)
    except pickle.UnpicklingError:
        if not zipped:  # torch reads parts of its old format without our unpickler
            raise
    module = SimpleNamespace(__name__="tensors only", Unpickler=_TensorsOnly)
    return torch.load(path, "cpu", module, weights_only=False, mmap=True)


class _TensorsOnly(pickle.Unpickler):
    """A pickle can run only what `find_class` gives it, and this imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_parameter"):
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        return type("Blank", (_Blank,), {})


class _Blank:
    """Takes the place of any class, function or object, and does nothing."""

    def _ignore(self, *arguments: object, **keywords: object) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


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
