"""The GPU's memory. Every call to `torch.cuda` goes through `api()`, so tests can simulate it.

Nothing here imports torch or starts CUDA: a process that has not done so has nothing to measure.
"""

import re
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from .sizes import MIB, format_size
from .terms import term

KIND = "cuda"  # the type of a GPU's `torch.device`
CONTEXT = 600 * MIB  # assumed for each process: the driver's state and the loaded kernels
# Only torch's own allocator raises `torch.OutOfMemoryError`. The libraries use these words.
_SHORTAGE = re.compile(r"(CUDA|Cuda|HIP|MPS)\b.*out of memory|_STATUS_\w*ALLOC\w*_FAILED")
# cuDNN and cuBLAS say this when their workspace does not fit, but also for other reasons.
_MAY_BE_SHORTAGE = re.compile("unable to find an engine|_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)")


def api() -> Any:
    """`torch.cuda`, or None until torch is imported."""
    return getattr(sys.modules.get("torch"), KIND, None)


def is_gpu(device: Any) -> bool:
    return bool(device.type == KIND)


def current() -> int | None:
    """The card in use: this thread's own, unless the process has memory only on others.

    A new thread starts on card 0, and a script may use `cuda:1` without ever leaving card 0.
    """
    if not ((cuda := api()) and cuda.is_initialized()):
        return None
    own, count = int(cuda.current_device()), cuda.device_count()
    return next(filter(cuda.memory_reserved, (own, *range(count))), own) if count > 1 else own


def using(index: int | None) -> AbstractContextManager[Any]:
    """For a thread of ours. It starts on card 0, and a call there would open a second context."""
    return nullcontext() if index is None else api().device(index)


def at_work() -> int | None:
    """The card in use, if the process has memory on it. An event elsewhere would open a context."""
    index = current()
    return index if index is not None and api().memory_reserved(index) else None


def timing_event(index: int) -> Any:
    """It goes to the end of the card's queue, and the host does not wait for it."""
    event = api().Event(enable_timing=True)
    event.record(api().current_stream(index))
    return event


def read(index: int | None) -> dict[str, int]:
    """The accelerator's figures, if this process is already using one."""
    torch, cuda = sys.modules.get("torch"), api()
    with suppress(AttributeError):  # torch is absent, or half imported by another thread
        if index is not None:
            return _read_card(cuda, index) | {"pinned_bytes": pinned("current")}
        if torch and torch.backends.mps.is_available():
            return {
                "allocated_bytes": torch.mps.current_allocated_memory(),
                "reserved_bytes": torch.mps.driver_allocated_memory(),
                "limit_bytes": torch.mps.recommended_max_memory(),
            }
    return {}


def cards() -> list[dict[str, int]]:
    """The same figures for each card on which this process has memory."""
    with suppress(AttributeError, KeyError):  # torch is absent, half imported, or has no card
        backend = _backend()
        used = range(backend.device_count() if backend.is_initialized() else 0)
        return [_read_card(backend, index) for index in used if backend.memory_reserved(index)]
    return []


def allocator_snapshot() -> bytes | None:
    """Of every card, as the file that pytorch.org/memory_viz opens."""
    import pickle

    with suppress(AttributeError, KeyError, RuntimeError):
        return pickle.dumps(_backend().memory._snapshot())
    return None


def _backend() -> Any:
    """Under `leanloop watch`, the probe has its own copy of this module, so it asks torch."""
    torch = sys.modules["torch"]
    return getattr(torch, torch.accelerator.current_accelerator().type)


def _read_card(cuda: Any, index: int) -> dict[str, int]:
    size = cuda.get_device_properties(index).total_memory
    with cuda.device(index):  # see `using`
        fraction = cuda.get_per_process_memory_fraction(index)
    return {
        "allocated_bytes": cuda.memory_allocated(index),
        "reserved_bytes": cuda.memory_reserved(index),
        "peak_bytes": cuda.max_memory_allocated(index),
        "limit_bytes": int(size * fraction),
    }


def pinned(which: str) -> int:
    """The "current" or "peak" pinned memory, with cached blocks, which torch 2.9 lists apart."""
    stats = api().host_memory_stats()
    return int(stats.get(f"reserved_bytes.{which}", stats.get(f"allocated_bytes.{which}", 0)))


def total(index: int) -> int:
    return int(api().get_device_properties(index).total_memory)


def limit(index: int) -> int:
    """The most that torch's allocator will take."""
    return _read_card(api(), index)["limit_bytes"]


def free(index: int) -> int:
    """A card that shares the host's memory counts the page cache as used, though it gives way."""
    unused = int(api().mem_get_info(index)[0])
    if not api().get_device_properties(index).is_integrated:
        return unused
    import psutil  # the probe also runs in programs that do not have it

    return max(unused, min(total(index), psutil.virtual_memory().available))


def room(index: int) -> int:
    """What this process's tensors may take, beside what other processes hold now."""
    return int(min(limit(index), free(index) + api().memory_reserved(index)))


def is_shortage(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError) or "CPUAllocator" in str(error):
        return False
    if type(error).__name__ == "OutOfMemoryError" or _SHORTAGE.search(str(error)):
        return True
    if (index := current()) is None or not _MAY_BE_SHORTAGE.search(str(error)):
        return False
    try:
        return bool(room(index) - api().memory_allocated(index) < CONTEXT)
    except RuntimeError as refusal:
        return bool(_SHORTAGE.search(str(refusal)))


def holders() -> str | None:
    """Who holds the device's memory, as sentences. None if CUDA had no room even to start."""
    index = current()
    if not (ours := read(index)):
        return ""
    reserved, tensors = (format_size(ours[f"{key}_bytes"]) for key in ("reserved", "allocated"))
    text = f"This process holds {reserved} there ({tensors} in tensors)"
    if index is None:
        return f"{text}."
    try:
        unused = free(index)
    except RuntimeError:
        return None
    outside = max(0, total(index) - unused - ours["reserved_bytes"])
    text += (
        f", other processes and CUDA itself hold {format_size(outside)}, and "
        f"{format_size(unused)} of {format_size(total(index))} are free."
    )
    if (elsewhere := sum(card["reserved_bytes"] for card in cards()) - ours["reserved_bytes"]) > 0:
        text += f" It holds {format_size(elsewhere)} on other cards."
    if limit(index) < total(index):
        text += f" {term('set_per_process_memory_fraction')} leaves it {format_size(limit(index))}."
    if outside > 2 * CONTEXT:
        text += f" nvidia-smi lists the others, and {term('the device')} may name another GPU."
    return text
