"""Setting torch up for a run: the device, the precision, the kernels and the threads."""

import os
import platform
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from leanloop.config.schema import Config
from leanloop.memory import gpu
from leanloop.memory.machine import memory_room, usable_cores
from leanloop.memory.sizes import format_size, parse_size
from leanloop.parts.devices import choose_device
from leanloop.system.console import log
from leanloop.system.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    threads: int

    def autocast(self) -> torch.autocast:
        reduced = self.precision != "fp32"
        return torch.autocast(
            self.device.type, DTYPES[self.precision] if reduced else None, reduced
        )

    def describe(self) -> dict[str, Any]:
        return {
            "device": str(self.device),
            "gpu": gpu.api().get_device_name(self.device) if gpu.is_gpu(self.device) else None,
            "precision": self.precision,
            "threads": self.threads,
            "cpu": _cpu_info("model name") or platform.processor(),
            "cores": usable_cores(),
            "memory_bytes": memory_room()[0],
            "system": f"{platform.system()} {platform.machine()}",
        }


def set_up_hardware(
    cfg: Config,
    ranks_on_machine: int = 1,
    undo: ExitStack | None = None,
    device: torch.device | None = None,
) -> Hardware:
    """Closing `undo` puts back what is set for the whole process."""
    trainer, undo = cfg.trainer, undo or ExitStack()
    if ranks_on_machine > 1 and trainer.device.startswith("cuda:"):
        raise UserError(f"Ranks cannot share {trainer.device}. Use trainer.device=auto.")
    if trainer.deterministic:
        _make_deterministic(undo)
    device = device or choose_device(trainer.device)
    if gpu.is_gpu(device):
        _set_up_gpu(device.index, cfg.memory.device_limit, undo)
    elif cfg.memory.device_limit != "auto":
        log.warning(f"memory.device_limit has no effect, since this run is on {device.type}.")
    precision = best_precision(device) if trainer.precision == "auto" else trainer.precision
    # Never a function of the worker count: the number of threads changes the result.
    threads = trainer.threads
    if threads == "auto":
        cores = min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())
        asked = os.environ.get("OMP_NUM_THREADS", "")
        threads = max(1, int(asked) if asked.isdecimal() else cores // ranks_on_machine)
    torch.set_num_threads(threads)
    return Hardware(device, precision, threads)


def best_precision(device: torch.device) -> str:
    """What the hardware has. Emulating a smaller type works, but is slower than fp32."""
    if gpu.is_gpu(device):
        if gpu.api().is_bf16_supported(including_emulation=False):
            return "bf16"
        card = gpu.api().get_device_capability(device)
        return "fp16" if card >= (7, 0) or card == (6, 0) else "fp32"
    flags = set((_cpu_info("flags") or _cpu_info("Features")).split())
    has_bf16 = device.type == "cpu" and flags & {"avx512_bf16", "amx_bf16", "bf16"}
    return "bf16" if has_bf16 else "fp32"


def _set_up_gpu(index: int, limit: str | int, undo: ExitStack) -> None:
    cuda, cudnn = gpu.api(), torch.backends.cudnn
    cuda.set_device(index)  # before any pinning, which opens a context on the current device
    # cuDNN times its kernels and takes the fastest, which may be another one in the next run.
    undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
    cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
    if limit != "auto":
        if parse_size(limit) <= gpu.CONTEXT:
            raise UserError(
                f"Raise memory.device_limit: {format_size(gpu.CONTEXT)} of it are for CUDA itself."
            )
        before = cuda.get_per_process_memory_fraction(index)
        undo.callback(cuda.set_per_process_memory_fraction, before, index)
        share = (parse_size(limit) - gpu.CONTEXT) / gpu.total(index)
        cuda.set_per_process_memory_fraction(min(1.0, share), index)


def _make_deterministic(undo: ExitStack) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older cuBLAS needs it to repeat
    undo.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True)
    # Otherwise torch.empty would write to, and so commit, all of its memory.
    flags: Any = torch.utils.deterministic
    undo.callback(setattr, flags, "fill_uninitialized_memory", flags.fill_uninitialized_memory)
    flags.fill_uninitialized_memory = False


def _cpu_info(key: str) -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(key):
                return line.partition(":")[2].strip()
    return ""
