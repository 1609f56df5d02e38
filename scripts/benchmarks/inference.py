"""DenseNet-121's forward pass without gradients, against torchvision's in channels-last."""

import statistics
import time
from itertools import product

from benchmarks.harness import Options, in_turn, ratio


def seconds(activations: str, precision: str, keep_freed: bool) -> float:
    from leanloop.memory.allocator import prefer_huge_pages, reuse_freed_memory

    prefer_huge_pages()
    import torch

    from leanloop.vision.models.densenet import densenet

    model = densenet(6, "densenet121", activations).eval().to(memory_format=torch.channels_last)
    reuse_freed_memory(keep_freed)
    images = torch.randn(16, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    times = []
    with torch.inference_mode(), torch.autocast("cpu", enabled=precision == "bf16"):
        for _ in range(6):
            began = time.perf_counter()
            model(images)
            times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def run(options: Options) -> None:
    for precision, keep_freed in product(("fp32", "bf16"), (False, True)):
        times = in_turn(options.rounds, seconds, ["standard", "lean"], precision, keep_freed)
        print(
            f"Over torchvision, {precision}, batch 16, keep_freed={keep_freed} for both: "
            f"{ratio(*times.values())}, {16 / statistics.median(times['lean']):.0f} images/s",
            flush=True,
        )
