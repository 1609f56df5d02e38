"""The workers of torch's own DataLoaders, which a run has no handle on."""

import gc
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling

from leanloop.system.patching import patched
from leanloop.system.signals import ignoring_child_exits


@contextmanager
def outliving_workers() -> Iterator[None]:
    """A scheduler's signal kills torch's workers too, and torch would raise that inside a step.

    In this block it shows only when the next batch is fetched, where the run can still save.
    """
    has_handler = signal_handling._SIGCHLD_handler_set
    with (
        patched(signal_handling, "_SIGCHLD_handler_set", True),
        ignoring_child_exits() if has_handler else nullcontext(),
    ):
        yield


class PersistentLoaders:
    """Only the first pass of such a loader draws a seed, and a resumed run must not draw it again.

    This is for those that `run.steps` never sees, such as a validation loader.
    """

    def __init__(self) -> None:
        self._not_ours = WeakSet(_started())  # the set-up starts these again by itself

    def state(self, stepped: list[Any]) -> list[str]:
        known = {*map(id, stepped), *map(id, self._not_ours)}
        return [_signature(each) for each in _started() if id(each) not in known]

    def start(self, state: list[str]) -> None:
        for loader in _persistent() if state else ():
            if loader._iterator is None and _signature(loader) in state:
                iter(loader)


def _started() -> list[DataLoader[Any]]:
    loaders = _persistent() if multiprocessing.active_children() else []
    return [each for each in loaders if each._iterator is not None]


def _persistent() -> list[DataLoader[Any]]:
    # gc.get_objects() would write to every object's page, and so copy it away from the workers.
    loaders = (each for each in gc.get_referrers(DataLoader) if type(each) is DataLoader)
    return [each for each in loaders if hasattr(each, "_iterator") and each.persistent_workers]


def _signature(loader: Any) -> str:
    length = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    return f"{type(loader.dataset).__name__} {length} {loader.batch_size} {loader.num_workers}"
