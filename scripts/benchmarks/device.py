"""The measurements of `make gpu-check`. Each needs a GPU, and a process of its own."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.harness import MIB
from leanloop import load_config
from leanloop.memory import gpu
from leanloop.parts.hardware import Hardware, set_up_hardware
from leanloop.recipe.tasks import Classification
from leanloop.vision.models.densenet import densenet

WAYS = ("standard", "lean", "checkpoint")


class Workload(NamedTuple):
    model: str
    side: int
    batch: int
    timed_steps: int


def describe() -> dict[str, Any]:
    hardware = _hardware("auto")
    torch.ones(8, 8, device=hardware.device).sum().item()
    free, total = gpu.api().mem_get_info(hardware.device)
    return {
        "gpu": hardware.describe()["gpu"],
        "precision": hardware.precision,
        "total_bytes": total,
        "free_bytes": free,
        "torch": str(torch.__version__),
    }


def steps(work: Workload, precision: str) -> dict[str, dict[str, float]]:
    """Each way's peak and median time, once cuDNN has chosen its kernels. The ways take turns."""
    hardware, cuda = _hardware(precision), gpu.api()
    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    peaks = {}
    for way in (*WAYS, *reversed(WAYS)):
        model, images, labels = _problem(work, way, hardware.device, work.batch)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for step in range(2 + work.timed_steps):
            cuda.synchronize()
            cuda.reset_peak_memory_stats()
            began = time.perf_counter()
            _backward(model, images, labels, hardware)
            optimizer.step()
            optimizer.zero_grad()
            cuda.synchronize()
            seconds[way] += [time.perf_counter() - began] if step >= 2 else []
        peaks[way] = cuda.max_memory_allocated()
        del model, images, labels, optimizer
    return {w: {"peak_bytes": peaks[w], "seconds": statistics.median(seconds[w])} for w in WAYS}


def gradient_errors(work: Workload) -> dict[str, dict[str, float]]:
    """Relative to standard in float64: each way in float64, and each in the `auto` precision."""
    exact, reduced = _hardware("fp32"), _hardware("auto")
    torch.backends.cudnn.benchmark = False  # its search would take longer than these few steps

    def gradient(way: str, hardware: Hardware, dtype: torch.dtype) -> torch.Tensor:
        model, images, labels = _problem(work, way, hardware.device, 8)
        _backward(model.to(dtype), images.to(dtype), labels, hardware)
        return torch.cat([p.grad.flatten() for p in model.parameters()]).double()

    truth = gradient("standard", exact, torch.float64)
    kinds = {"float64": (exact, torch.float64), "auto": (reduced, torch.float32)}
    return {
        name: {way: ((gradient(way, *kind) - truth).norm() / truth.norm()).item() for way in WAYS}
        for name, kind in kinds.items()
    }


def pinning_trap(wrong: bool) -> str:
    """With a second GPU, the trap is the context that pinning opens on GPU 0."""
    cuda = gpu.api()
    last = cuda.device_count() - 1
    if not wrong:
        cuda.set_device(last)
    torch.zeros(33 * MIB, dtype=torch.uint8).pin_memory()
    took = f"33 MiB pinned took {gpu.pinned('peak') / MIB:.0f}"
    if not last:
        return f"{took}; one GPU cannot show a stray context"
    contexts = [n for n in range(last + 1) if torch._C._cuda_hasPrimaryContext(n)]
    return f"{took}; training on GPU {last}, contexts on {contexts}"


def copy_speeds() -> dict[str, float]:
    """Bytes a second from the host to the GPU."""
    device, batch = _hardware("fp32").device, torch.zeros(32 * MIB, dtype=torch.uint8)
    return {
        name: source.nbytes / _fastest(lambda source=source: source.to(device, non_blocking=True))
        for name, source in (("pageable", batch), ("pinned", batch.pin_memory()))
    }


class Crowded(Classification):
    """Takes memory that no prediction can see, as a job that starts on the same GPU would."""

    ballast: torch.Tensor | None = None  # on the class, so that it stays when the run starts over

    def __init__(self, cfg: Any, classes: list[str], normalize: Any) -> None:
        super().__init__(cfg, classes, normalize)
        self._size = cfg.task.options["bytes"]

    def loss(self, model: torch.nn.Module, batch: Any) -> Any:
        if gpu.is_gpu(batch[0].device) and Crowded.ballast is None:
            Crowded.ballast = batch[0].new_empty(self._size, dtype=torch.uint8)
        return super().loss(model, batch)


def _hardware(precision: str) -> Hardware:
    return set_up_hardware(load_config("trainer.device=cuda:0", f"trainer.precision={precision}"))


def _problem(work: Workload, way: str, device: torch.device, batch: int) -> tuple[Any, ...]:
    torch.manual_seed(0)
    model = densenet(6, work.model, way).to(device, memory_format=torch.channels_last)
    images = torch.randn(batch, work.side, work.side, 3).permute(0, 3, 1, 2)
    return model, images.to(device), (torch.arange(batch) % 6).to(device)


def _backward(model: Any, images: torch.Tensor, labels: torch.Tensor, hardware: Hardware) -> None:
    with hardware.autocast():
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()


def _fastest(action: Callable[[], Any]) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        action()
        gpu.api().synchronize()
        times.append(time.perf_counter() - began)
    return min(times)
