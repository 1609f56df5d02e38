"""DenseNet-121's training step at 224 px against torchvision's: memory and speed."""

import statistics
import time
from typing import NamedTuple

from benchmarks.harness import MIB, Options, fresh, in_turn, proc_bytes, ratio


class Step(NamedTuple):
    seconds: float
    peak: int  # over what the process held before the model was built
    first_seconds: float


def step(contender: str, batch: int, precision: str, keep_freed: bool) -> Step:
    """The tutorial is fp32, NCHW and the stock allocator. All the others share our settings."""
    from leanloop.memory.allocator import prefer_huge_pages, reuse_freed_memory

    tuned = contender != "tutorial"
    if tuned:
        prefer_huge_pages()
    import torch
    import torchvision

    from leanloop import load_config
    from leanloop.memory import gpu
    from leanloop.parts.hardware import set_up_hardware
    from leanloop.vision.models.densenet import densenet
    from leanloop.vision.models.recompute import recompute_blocks

    hardware = set_up_hardware(load_config(f"trainer.precision={precision if tuned else 'fp32'}"))
    device, on_gpu = hardware.device, gpu.is_gpu(hardware.device)
    before = proc_bytes("self", "status", "RssAnon")
    if contender == "memory_efficient":
        model = torchvision.models.densenet121(num_classes=6, memory_efficient=True)
    elif contender.startswith("resnet50"):
        model = torchvision.models.resnet50(num_classes=6)
        if contender.endswith("recomputed"):
            recompute_blocks(model)
    else:
        way = contender if contender in ("lean", "checkpoint") else "standard"
        model = densenet(6, "densenet121", way)
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = model.to(device, memory_format=layout)
    if tuned:
        reuse_freed_memory(keep_freed)
    optimizer = torch.optim.AdamW(model.parameters(), fused=tuned or None)
    model = torch.compile(model) if contender == "compiled" else model
    images = torch.empty(batch, 3, 224, 224, device=device, memory_format=layout).normal_()
    labels = torch.arange(batch, device=device) % 6
    times = []
    for _ in range(12 if on_gpu else 4):
        began = time.perf_counter()
        with hardware.autocast():
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        times.append(time.perf_counter() - began)
    peak = proc_bytes("self", "status", "VmHWM") - proc_bytes("self", "status", "RssFile") - before
    return Step(
        statistics.median(times[1:]),
        gpu.api().max_memory_allocated() if on_gpu else peak,
        times[0],
    )


def _as_by_default(contender: str, precision: str) -> Step:
    return step(contender, 32, precision, keep_freed=contender != "lean")


def run(options: Options) -> None:
    print("Peak for each extra image, bf16, batch 16 to 32, large blocks returned:")
    slopes = {}
    for name in ("torchvision", "memory_efficient", "lean"):
        small, large = (fresh(step, name, batch, "bf16", False).peak for batch in (16, 32))
        slopes[name] = (large - small) / 16
        share = slopes[name] / slopes["torchvision"]
        print(f"  {name}: {slopes[name] / MIB:.1f} MiB, {share:.2f} of torchvision's", flush=True)

    # Each has what memory.keep_freed=auto gives it.
    for precision in ("auto", "fp32"):
        steps = in_turn(options.rounds, _as_by_default, ["torchvision", "lean"], precision)
        theirs, ours = ([s.seconds for s in results] for results in steps.values())
        print(f"Over torchvision, {precision}, batch 32: {ratio(theirs, ours)}", flush=True)

    tutorial, defaults = in_turn(
        options.rounds, step, ["tutorial", "lean"], 32, "auto", False
    ).values()
    print(
        f"Our defaults over the tutorial loop, batch 32: "
        f"speed {ratio([s.seconds for s in tutorial], [s.seconds for s in defaults])}, "
        f"memory {ratio([s.peak for s in defaults], [s.peak for s in tutorial])}; "
        f"{defaults[0].seconds:.2f} s and {defaults[0].peak / MIB:,.0f} MiB "
        f"against {tutorial[0].seconds:.2f} s and {tutorial[0].peak / MIB:,.0f} MiB"
    )
