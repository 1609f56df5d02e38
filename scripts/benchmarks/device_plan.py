"""What `plan` gives a GPU for each image, against the same step on the CPU."""

from itertools import accumulate

from benchmarks.harness import MIB, Options, finish, fresh
from benchmarks.model import step

SETTINGS = "data=stream data.image_size=224 trainer.precision=fp32 memory.device_limit=8GiB"


def allocated(way: str, batch: int) -> int:
    """The peak by torch's profiler. Like a GPU's figure, it leaves out the holes in the heap."""
    import torch

    from leanloop.vision.models.densenet import densenet

    model = densenet(6, "densenet121", way).to(memory_format=torch.channels_last)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(torch.randn(batch, 224, 224, 3).permute(0, 3, 1, 2)).sum().backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def resident(way: str, batch: int) -> int:
    return step(way, batch, "fp32", False).peak


def run(options: Options) -> None:
    plan = finish("plan", SETTINGS, options.scratch / "plan", "plan.json")
    for way, planned in plan["device"]["bytes_per_sample"].items():
        print(f"{way}: {planned / MIB:.1f} MiB planned")
        for measure in (allocated, resident):
            each = (fresh(measure, way, 64) - fresh(measure, way, 32)) / 32
            print(f"  {measure.__name__}: {each / MIB:.1f} ({planned / each - 1:+.1%})", flush=True)
