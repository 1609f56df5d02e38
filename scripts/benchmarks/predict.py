"""`leanloop predict` on ten times the images, and on one 200-megapixel photo."""

import time

from PIL import Image

from benchmarks.harness import MIB, Options, finish, start, tree_held


def run(options: Options) -> None:
    trained = options.scratch / "trained"
    finish("train", "model=densenet_small trainer.max_steps=1", trained)
    for name, count, size in (
        ("a", 500, (64, 48)),
        ("b", 5000, (64, 48)),
        ("c", 1, (16320, 12240)),
    ):
        (folder := options.scratch / name).mkdir()
        for number in range(count):
            Image.new("RGB", size, number).save(folder / f"{number}.jpg")
        overrides = f"checkpoint={trained} data.root={folder} predict.save=embeddings"
        job, peak = start("predict", overrides, options.scratch / f"out_{name}"), 0
        while job.poll() is None:
            peak = max(peak, tree_held(job.pid))
            time.sleep(0.05)
        assert job.returncode == 0
        print(f"{count:,} images of {size[0]}x{size[1]}: peak {peak / MIB:,.0f} MiB", flush=True)
