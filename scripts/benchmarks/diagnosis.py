"""Healthy runs get no growth finding, and a long run stays flat. The tests plant the faults."""

from benchmarks.harness import MIB, Options, finish
from leanloop.store.files import read_rows

SMALL = "model=densenet_small trainer.max_steps=120 trainer.log_every=2"
HEALTHY = (
    SMALL,
    f"{SMALL} data.cache=ram data.image_size=64 memory.preallocate=empty trainer.max_steps=40",
    f"{SMALL} data.cache=ram data.image_size=128 loader.batch_size=8 memory.preallocate=none",
    f"{SMALL} data.cache=disk data.image_size=96 loader.batch_size=8",
    f"{SMALL} data.storage=numpy loader.num_workers=16",
    f"{SMALL} data.storage=tensor loader.start_method=spawn loader.sampling=infinite",
    f"{SMALL} data=stream loader.num_workers=0",
    f"{SMALL} model.activations=standard augment.policy=trivial augment.mixup=0.2 trainer.ema=0.9",
    f"{SMALL} data.repeat_to=500000 model.activations=checkpoint trainer.accumulate_steps=2",
    "trainer.max_steps=40 trainer.log_every=2",
    "model=torchvision model.name=resnet50 data.image_size=224 data.cache=ram trainer.ema=0.99 "
    "memory.keep_freed=true trainer.max_steps=35",  # each step takes seconds
)
LONG = "model=densenet_small loader.sampling=infinite loader.batch_size=2 loader.num_workers=1 "
LONG += "trainer.threads=1 trainer.max_steps=20000 trainer.eval_every=1000 trainer.log_every=100"


def run(options: Options) -> None:
    for number, overrides in enumerate(HEALTHY):
        folder = options.scratch / str(number)
        findings = finish("train", overrides, folder)["findings"]
        # The rows also have those that were withdrawn before the end.
        rows = read_rows(folder / "memory.jsonl")
        findings += [finding for row in rows for finding in row.get("findings", [])]
        growth = [finding["message"] for finding in findings if "growth" in finding["kind"]]
        print(f"{growth or 'no growth'}: {overrides.replace(SMALL, 'small')}", flush=True)

    finish("train", LONG, options.scratch / "long")
    rows = read_rows(options.scratch / "long/memory.jsonl")
    held = {row["step"]: row["held_bytes"] for row in rows if row["stage"] == "train"}
    print(
        f"20,000 steps: {held[2000] / MIB:.1f} MiB at step 2,000 and "
        f"{held[20000] / MIB:.1f} at the end, {held[20000] / held[2000] - 1:+.2%}"
    )
