"""A PyTorch training template that shows where its memory goes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leanloop.data.generated import GeneratedDataset
    from leanloop.data.packed import PackedList
    from leanloop.data.sampler import InfiniteSampler
    from leanloop.images.decode import read_image
    from leanloop.memory.buffers import allocate
    from leanloop.memory.monitor import MemoryMonitor
    from leanloop.overrides import load_config
    from leanloop.preview import open_batches
    from leanloop.recipe.model import build_model

__version__ = "0.1.0"
__all__ = [
    "GeneratedDataset",
    "InfiniteSampler",
    "MemoryMonitor",
    "PackedList",
    "allocate",
    "build_model",
    "load_config",
    "open_batches",
    "read_image",
]

# Imported on first use, so that `--help` and a mistyped setting do not wait for torch.
_HOMES = {
    "GeneratedDataset": "data.generated",
    "InfiniteSampler": "data.sampler",
    "MemoryMonitor": "memory.monitor",
    "PackedList": "data.packed",
    "allocate": "memory.buffers",
    "build_model": "recipe.model",
    "load_config": "overrides",
    "open_batches": "preview",
    "read_image": "images.decode",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
