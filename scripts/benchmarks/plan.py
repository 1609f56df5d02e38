"""`leanloop plan` against the peak of the real run. None of these settings was used to tune it."""

import time

from benchmarks.harness import MIB, Options, finish

SETTINGS = (
    "data.image_size=224 loader.batch_size=24",
    "data.image_size=160 loader.batch_size=12 model.activations=standard",
    "data.image_size=144 loader.batch_size=18 model.activations=checkpoint loader.num_workers=0",
    "data.image_size=128 loader.batch_size=20 trainer.precision=bf16",
    "data.image_size=96 loader.batch_size=20 trainer.precision=bf16 model.activations=standard",
    "model=densenet169 data.image_size=96 loader.batch_size=48 loader.num_workers=8",
    "model=densenet201 data.image_size=64 loader.batch_size=16 trainer.ema=0.99",
    "model=densenet_small data.image_size=224 loader.batch_size=96 data.cache=ram",
    "model=densenet_small data.image_size=320 loader.batch_size=16 data.cache=disk "
    "loader.num_workers=16",
    "model=densenet_small loader.batch_size=256 loader.start_method=spawn loader.num_workers=3",
    "model=timm model.name=resnet34 data.image_size=128 loader.batch_size=48",
    "model=timm model.name=vit_tiny_patch16_224 data.image_size=160 loader.batch_size=40",
)


def run(options: Options) -> None:
    for number, settings in enumerate(SETTINGS):
        settings += " trainer.max_steps=5 data.val_fraction=0.04"
        began = time.monotonic()
        planned = finish("plan", settings, options.scratch / f"plan{number}", "plan.json")[
            "peak_bytes"
        ]
        seconds = time.monotonic() - began
        real = finish("train", settings, options.scratch / f"run{number}")["peak_bytes"]
        print(
            f"{planned / real - 1:+6.1%}  {planned / MIB:6,.0f} planned in {seconds:2.0f} s, "
            f"{real / MIB:6,.0f} MiB measured  {SETTINGS[number]}",
            flush=True,
        )
