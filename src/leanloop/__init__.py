"""A memory guard and exact resuming for any PyTorch loop, and a training template on top."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leanloop.__main__ import main as main
    from leanloop.api import build_model as build_model
    from leanloop.api import load_config as load_config
    from leanloop.api import load_model as load_model
    from leanloop.api import open_batches as open_batches
    from leanloop.api import train as train
    from leanloop.data.dataloader import DataLoader as DataLoader
    from leanloop.data.generated import GeneratedDataset as GeneratedDataset
    from leanloop.data.packed import PackedList as PackedList
    from leanloop.data.packing import pack as pack
    from leanloop.data.sampler import InfiniteSampler as InfiniteSampler
    from leanloop.memory.buffers import allocate as allocate
    from leanloop.memory.monitor import MemoryMonitor as MemoryMonitor
    from leanloop.run.peak import predict_peak as predict_peak
    from leanloop.run.run import Run as Run
    from leanloop.system.errors import UserError as UserError
    from leanloop.vision.images.decode import read_image as read_image

__version__ = "0.2.0"

# Imported on first use, so that `--help` and a mistyped setting do not wait for torch.
_MODULES = {
    "DataLoader": "data.dataloader",
    "GeneratedDataset": "data.generated",
    "InfiniteSampler": "data.sampler",
    "MemoryMonitor": "memory.monitor",
    "PackedList": "data.packed",
    "Run": "run.run",
    "UserError": "system.errors",
    "allocate": "memory.buffers",
    "build_model": "api",
    "load_config": "api",
    "load_model": "api",
    "main": "__main__",
    "open_batches": "api",
    "pack": "data.packing",
    "predict_peak": "run.peak",
    "read_image": "vision.images.decode",
    "train": "api",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
