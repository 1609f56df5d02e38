"""Normalised 224 px batches for each CPU-second of the whole process tree, with two workers."""

import statistics
import warnings
from collections.abc import Callable, Iterable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.harness import Options, in_turn, ratio

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
WORKERS, BATCH = 2, 32
Pass = Callable[[], Iterable[Any]]


def classic(root: Path, training: bool) -> Pass:
    from torchvision import transforms as T

    crop = [T.RandomResizedCrop(224, (0.35, 1)), T.RandomHorizontalFlip()]
    steps = [*(crop if training else [T.Resize(256), T.CenterCrop(224)]), T.ToTensor()]
    loader = _torch_loader(root, T.Compose([*steps, T.Normalize(MEAN, STD)]))
    return lambda: (images for images, _ in loader)


def tuned_v2(root: Path, training: bool) -> Pass:
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    warnings.simplefilter("ignore")  # torchvision deprecates its decoder
    crop = v2.Compose([v2.RandomResizedCrop(224, (0.35, 1)), v2.RandomHorizontalFlip()])
    loader = _torch_loader(root, crop, loader=lambda path: decode_image(path, "RGB"))
    normalize = v2.Normalize([255 * m for m in MEAN], [255 * s for s in STD], inplace=True)
    return lambda: (normalize(images.float()) for images, _ in loader)


def timm(root: Path, training: bool) -> Pass:
    import torch
    from timm.data import create_dataset, create_loader

    loader = create_loader(
        *(create_dataset("", str(root / "train")), (3, 224, 224), BATCH),
        is_training=True,
        scale=(0.35, 1),
        color_jitter=None,
        num_workers=WORKERS,
        device=torch.device("cpu"),
    )
    return lambda: (images for images, _ in loader)


def ours(root: Path, training: bool) -> Pass:
    """As the trainer does it. Evaluation is from the RAM cache."""
    from leanloop import load_config
    from leanloop.data.order import one_pass
    from leanloop.memory.allocator import reuse_freed_memory
    from leanloop.parts.data import open_loader
    from leanloop.recipe.data import build_data
    from leanloop.vision.images.normalize import Normalize

    cache, split = ("none", "train") if training else ("ram", "val")
    cfg = load_config(f"data.root={root}", f"loader.num_workers={WORKERS}", f"data.cache={cache}")
    data = build_data(cfg)
    loader, normalize = open_loader(cfg, data), Normalize(MEAN, STD, "zeros")
    _CLEAN_UP.append(loader.close)
    reuse_freed_memory(False)
    size = len(data.splits[split])
    return lambda: (normalize(b.data[0]) for b in loader.batches(split, one_pass(size, BATCH)))


CONTENDERS = {"ImageFolder": classic, "timm": timm, "tuned v2": tuned_v2, "leanloop": ours}
_CLEAN_UP: list[Callable[[], None]] = []


def rate(name: str, root: Path, training: bool) -> float:
    import torch

    torch.set_num_threads(1)  # idle threads spin, which would count as work
    one_pass = CONTENDERS[name](root, training)
    for _ in one_pass():  # starts the workers, and fills the page cache and ours
        pass
    images, began = 0, cpu_seconds()
    while (spent := cpu_seconds() - began) < 3:
        images += sum(map(len, one_pass()))
    for close in _CLEAN_UP:
        close()
    return images / spent


def some_photos(options: Options) -> list[Path]:
    from leanloop.vision.images.walk import Folder

    if options.data:
        found = [options.data.resolve() / name for name in Folder(options.data).images()]
        return found[:: max(1, len(found) // 640)]
    return [_generated(options.scratch / f"{n}.jpg", n) for n in range(64)]


def run(options: Options) -> None:
    photos = some_photos(options)
    small = _linked(options.scratch / "small", photos, 640)
    mosaics = [_mosaic(options.scratch / f"large{n}.jpg", photos[n::8]) for n in range(8)]
    large = _linked(options.scratch / "large", mosaics, 64)
    megabytes = statistics.mean(file.stat().st_size for file in mosaics) / 1e6
    for title, root, training, names in (
        ("Lazy loading", small, True, list(CONTENDERS)),
        (
            f"Lazy loading, 12-megapixel JPEGs of {megabytes:.1f} MB",
            large,
            True,
            ["ImageFolder", "leanloop"],
        ),
        ("Cached evaluation", small, False, ["ImageFolder", "leanloop"]),
    ):
        print(title)
        rates = in_turn(options.rounds, rate, names, root, training)
        for name, results in rates.items():
            median, gain = statistics.median(results), ratio(results, rates["ImageFolder"])
            print(f"  {name}: {median:,.1f} a CPU-second, {gain}", flush=True)


def _torch_loader(root: Path, transform: Any, **options: Any) -> Any:
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(root / "train", transform, **options)
    workers = {
        "num_workers": WORKERS,
        "persistent_workers": True,
        "multiprocessing_context": "fork",
    }
    return DataLoader(dataset, BATCH, shuffle=True, **workers)


def cpu_seconds() -> float:
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(times.user + times.system for times in (process.cpu_times() for process in tree))


def _linked(root: Path, files: list[Path], count: int) -> Path:
    for number, file in enumerate(islice(cycle(files), count)):
        for split in ("train", "val"):
            link = root / split / "ab"[number % 2] / f"{number}{file.suffix}"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    return root


def _generated(path: Path, seed: int) -> Path:
    coarse = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)
    Image.fromarray(coarse).resize((512, 384)).save(path)
    return path


def _mosaic(path: Path, photos: list[Path]) -> Path:
    """Tiled and not enlarged, so that it has a photo's detail, and with a sensor's noise."""
    canvas = Image.new("RGB", (4000, 3000))
    for number, photo in enumerate(islice(cycle(photos), 64)):
        canvas.paste(Image.open(photo).resize((500, 375)), (number % 8 * 500, number // 8 * 375))
    noisy = np.asarray(canvas) + np.random.default_rng(0).normal(0, 2, (3000, 4000, 1)).astype("f4")
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return path
