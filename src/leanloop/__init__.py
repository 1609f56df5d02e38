"""A PyTorch training template that shows where its memory goes."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leanloop.api import load_model as load_model
    from leanloop.api import train as train
    from leanloop.data.generated import GeneratedDataset as GeneratedDataset
    from leanloop.data.packed import PackedList as PackedList
    from leanloop.data.sampler import InfiniteSampler as InfiniteSampler
    from leanloop.images.decode import read_image as read_image
    from leanloop.memory.buffers import allocate as allocate
    from leanloop.memory.monitor import MemoryMonitor as MemoryMonitor
    from leanloop.overrides import load_config as load_config
    from leanloop.preview import open_batches as open_batches
    from leanloop.recipe.model import build_model as build_model

__version__ = "0.2.0"

# Imported on first use, so that `--help` and a mistyped setting do not wait for torch.
_MODULES = {
    "GeneratedDataset": "data.generated",
    "InfiniteSampler": "data.sampler",
    "MemoryMonitor": "memory.monitor",
    "PackedList": "data.packed",
    "allocate": "memory.buffers",
    "build_model": "recipe.model",
    "load_config": "overrides",
    "load_model": "api",
    "open_batches": "preview",
    "read_image": "images.decode",
    "train": "api",
}
__all__ = list(_MODULES)


def has_part(folder: str) -> bool:
    """False once a fork has deleted that folder, even if git has left its __pycache__."""
    return os.path.exists(os.path.join(__path__[0], folder, "__init__.py"))


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
