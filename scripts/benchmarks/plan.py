"""The prediction against the real run, on settings that were not used to tune it.

Each also runs under a limit a quarter above its peak, where `memory.fit` must leave it alone.
"""

from pathlib import Path

from observer import large_photos

from benchmarks.harness import MIB, Options, finish
from leanloop.store.files import read_rows

SMALL, TIMM = "model=densenet_small", "model=timm model.name"
SETTINGS = (
    "model=densenet201 data.image_size=128 loader.batch_size=12 loader.num_workers=3",
    "data.image_size=208 loader.batch_size=18 loader.num_workers=4",
    "data.image_size=144 loader.batch_size=14 model.activations=standard",
    f"{SMALL} data.image_size=192 loader.batch_size=48 data.cache=ram",
    f"{SMALL} data.image_size=72 loader.batch_size=96 loader.start_method=spawn",
    f"{TIMM}=resnet34 data.image_size=160 loader.batch_size=20 trainer.ema=0.99",
    f"{TIMM}=regnety_008 data.image_size=128 loader.batch_size=24 model.activations=checkpoint",
    f"{TIMM}=efficientnet_b0 data.image_size=112 loader.batch_size=16",
    "model=torchvision model.name=resnet50 data.image_size=128 loader.batch_size=12",
    f"{TIMM}=deit_tiny_patch16_224 data.image_size=192 loader.batch_size=24",
    f"{SMALL} data.root={{png}} data.image_size=96 loader.batch_size=6 loader.num_workers=3",
    f"{TIMM}=resnet14t data.root={{webp}} data.image_size=112 loader.batch_size=6",
)
COMMON = "trainer.max_steps=5 data.val_fraction=0.04 model.pretrained=false"


def run(options: Options) -> None:
    roots = {
        suffix: large_photos(options.scratch / suffix, 36, width, suffix)
        for suffix, width in (("png", 5200), ("webp", 3300))
    }
    for number, template in enumerate(SETTINGS):
        settings = f"{template.format(**roots)} {COMMON}"
        plan, off, roomy = (options.scratch / f"{name}{number}" for name in ("a", "b", "c"))
        planned = finish("plan", settings, plan, "plan.json")["peak_bytes"]
        real = finish("train", f"{settings} memory.fit=off", off)["peak_bytes"]
        fitted = finish("train", f"{settings} memory.limit={real * 5 // 4}", roomy)["fitted"]
        print(
            f"{planned / real - 1:+6.1%} of {real / MIB:5,.0f} MiB; the check added "
            f"{_fit_seconds(roomy) - _fit_seconds(off):.1f} s and changed {fitted}  {template}",
            flush=True,
        )


def _fit_seconds(run_dir: Path) -> float:
    rows = read_rows(run_dir / "memory.jsonl")
    times = {row["stage"]: row["time"] for row in rows}
    return times["workers"] - times["model"]
