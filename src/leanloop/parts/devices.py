"""Choosing the device, and saying why a GPU that is there cannot be used."""

import os
import re
import subprocess
import warnings
from contextlib import ExitStack, suppress
from itertools import product

import torch
from filelock import FileLock

from leanloop.memory import gpu
from leanloop.store.files import cache_folder
from leanloop.system import signals
from leanloop.system.console import log
from leanloop.system.errors import UserError

_BUILDS = "https://pytorch.org/get-started/locally/"
MOST_RUNS_ON_A_CARD = 16
_claim = ExitStack()  # this process's place on a card, which it keeps as long as its context there


def on_mps(wanted: str) -> bool:
    return wanted == "mps" or (wanted == "auto" and torch.backends.mps.is_available())


def on_gpu(wanted: str) -> bool:
    """Whether `trainer.device=wanted` means CUDA. This starts nothing on a GPU."""
    return wanted.startswith("cuda") or (wanted == "auto" and gpu.api().is_available())


def choose_device(wanted: str) -> torch.device:
    if on_mps(wanted):
        if not torch.backends.mps.is_available():
            raise UserError("There is no mps here. Use trainer.device=auto.")
        return torch.device("mps")
    if wanted == "cpu":
        if signals.owns_process:  # autograd, the compiler and libraries all probe a visible GPU
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        return torch.device("cpu")

    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        count = gpu.api().device_count() if gpu.api().is_available() else 0
    why = "" if count else _why_unused([str(each.message) for each in complaints])
    if wanted == "auto" and not count:
        if why:
            log.warning(f"{why} This run uses the CPU, which trainer.device=cpu does quietly.")
        return torch.device("cpu")
    named = wanted.partition(":")[2] or os.environ.get("LOCAL_RANK")
    if int(named or 0) >= count:
        fix = why or "Use trainer.device=auto, with a rank a GPU at most."
        raise UserError(f"There is no cuda{f':{named}' if named else ''} here. {fix}")
    candidates = [int(named)] if named else list(range(count))
    if not (usable := list(filter(_has_kernels, candidates))):
        raise _no_kernels(candidates[0])
    return torch.device(gpu.KIND, _claim_emptiest(usable))


def _why_unused(complaints: list[str]) -> str:
    """Empty if there is no GPU. torch complains only once, so the driver is asked as well."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    cards = [] if is_hidden else _ask_driver("name", "driver_version")
    card = f"The {cards[0][0]} (driver {cards[0][1]})" if cards else "The GPU"
    if any("too old" in each for each in complaints) or (cards and _needs_newer(cards[0][1])):
        return (
            f"{card} is unused, because its driver is too old for this torch's CUDA "
            f"{torch.version.cuda}. Update the driver, or install a torch that is built for an "
            f"older CUDA from {_BUILDS}"
        )
    if cards and not torch.version.cuda:
        return f"{card} is unused, because this torch has no CUDA. Install one from {_BUILDS}"
    if cards:
        said = complaints[0].partition(" (Triggered")[0] if complaints else "no device is visible"
        return f"{card} is unused ({said}). Check the driver and CUDA_VISIBLE_DEVICES."
    return ""


def _needs_newer(driver: str) -> bool:
    first_driver = {"12": 525, "13": 580}.get((torch.version.cuda or "").partition(".")[0], 0)
    return (series := driver.partition(".")[0]).isdecimal() and int(series) < first_driver


def _has_kernels(index: int) -> bool:
    """`sm_86` runs on 8.6 and later cards of generation 8. `compute_86` runs on any later card."""
    card = gpu.api().get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(gpu.api().get_arch_list()))
    return not built or any(  # ROCm names its cards in another way
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in built
    )


def _no_kernels(index: int) -> UserError:
    major, minor = gpu.api().get_device_capability(index)
    return UserError(
        f"This torch has no kernels for the {gpu.api().get_device_name(index)}, which is "
        f"sm_{major}{minor}. It has {', '.join(gpu.api().get_arch_list())}. Use "
        f"trainer.device=cpu, or install a torch that is built for another CUDA from {_BUILDS}"
    )


def _claim_emptiest(indexes: list[int]) -> int:
    """The card with the most free memory for each run on it.

    Runs that start together, as a sweep's do, all see the same free memory. So each takes a
    numbered place on its card, with a lock that the kernel drops when the process ends.
    """
    if len(indexes) == 1:
        return indexes[0]
    uuids = {index: str(gpu.api().get_device_properties(index).uuid) for index in indexes}
    free = _free_memory(uuids)
    places = product(range(1, MOST_RUNS_ON_A_CARD + 1), indexes)
    _claim.close()
    for runs, index in sorted(places, key=lambda place: -free[place[1]] / place[0]):
        with suppress(OSError, UserError, NotImplementedError):  # it is taken, or cannot be locked
            path = cache_folder(None) / "gpus" / f"{uuids[index]}.{runs}.lock"
            _claim.enter_context(FileLock(path, timeout=0, thread_local=False))
            return index
    return max(indexes, key=free.__getitem__)


def _free_memory(uuids: dict[int, str]) -> dict[int, int]:
    """Asks the driver, because asking CUDA would open a context on every GPU, even a full one."""
    free = {uuid.removeprefix("GPU-"): size for uuid, size in _ask_driver("uuid", "memory.free")}
    try:
        return {index: int(free[uuid]) for index, uuid in uuids.items()}
    except (KeyError, ValueError):
        log.warning(
            "nvidia-smi did not tell the free memory, so the cards are taken to be equally free. "
            "See trainer.device."
        )
        return dict.fromkeys(uuids, 1)


def _ask_driver(*fields: str) -> list[list[str]]:
    """A row for each GPU."""
    query = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.check_output(query, text=True, timeout=20, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.split(", ") for line in answer.splitlines())
    return [row for row in rows if len(row) == len(fields)]
