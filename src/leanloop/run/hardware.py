"""Resolving `auto` for the device, the precision and the thread count."""

import os
import platform
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from leanloop.config import TrainerConfig
from leanloop.console import log
from leanloop.errors import UserError
from leanloop.memory.machine import memory_room, usable_cores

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
        is_cuda = self.device.type == "cuda"
        return {
            "device": str(self.device),
            "gpu": torch.cuda.get_device_name(self.device) if is_cuda else None,
            "precision": self.precision,
            "threads": self.threads,
            "cpu": _cpu_info("model name") or platform.processor(),
            "cores": usable_cores(),
            "memory_bytes": memory_room()[0],
            "system": f"{platform.system()} {platform.machine()}",
        }


def set_up_hardware(cfg: TrainerConfig, ranks_on_machine: int = 1) -> Hardware:
    if ranks_on_machine > 1 and cfg.device.startswith("cuda:"):
        raise UserError(f"Ranks cannot share {cfg.device}. Use trainer.device=auto.")
    device = _choose_device(cfg.device)
    if device.type == "cuda":
        # Before any pinning, which opens a context on the current device.
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    precision = cfg.precision
    if precision == "auto":
        precision = "bf16" if has_bf16(device) else "fp32"
    # Never a function of the worker count: the number of threads changes the result.
    threads = cfg.threads
    if threads == "auto":
        cores = min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())
        asked = os.environ.get("OMP_NUM_THREADS", "")
        threads = max(1, int(asked) if asked.isdecimal() else cores // ranks_on_machine)
    torch.set_num_threads(threads)
    return Hardware(device, precision, threads)


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware has bf16. Emulating it works, but is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    flags = set((_cpu_info("flags") or _cpu_info("Features")).split())
    return device.type == "cpu" and bool(flags & {"avx512_bf16", "amx_bf16", "bf16"})


def _choose_device(wanted: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "auto":
        wanted = "cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    if wanted == "cuda" and gpus:
        wanted = f"cuda:{os.environ.get('LOCAL_RANK') or _emptiest_gpu(gpus)}"
    device = torch.device(wanted)
    present = {"cpu": 1, "cuda": gpus, "mps": torch.backends.mps.is_available()}
    if (device.index or 0) >= present[device.type]:
        raise UserError(
            f"There is no {wanted} here. Use trainer.device=auto, with a rank a GPU at most."
        )
    return device


def _emptiest_gpu(gpus: int) -> int:
    """Asks nvidia-smi, because asking CUDA would open a context on every GPU, even a full one."""
    query = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
    if gpus > 1:
        with suppress(OSError, subprocess.SubprocessError, KeyError, ValueError):
            lines = subprocess.check_output(query, text=True, timeout=20).splitlines()
            free = dict(line.removeprefix("GPU-").split(", ") for line in lines)
            uuids = [str(torch.cuda.get_device_properties(n).uuid) for n in range(gpus)]
            return max(range(gpus), key=lambda n: int(free[uuids[n]]))
        log.warning(
            "nvidia-smi did not tell the free memory, so cuda:0 is used. See trainer.device."
        )
    return 0


def _cpu_info(key: str) -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(key):
                return line.partition(":")[2].strip()
    return ""
