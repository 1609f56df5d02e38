"""Whole commands with a frozen body, against one plain inference pass over the same photos."""

import time
from pathlib import Path

from benchmarks.harness import MIB, Options, finish, fresh, start


def plain_pass(root: Path) -> float:
    """DenseNet-121 as torchvision's documentation runs it. The imports are not timed."""
    import torch
    import torchvision

    model = torchvision.models.densenet121().eval()
    transform = torchvision.models.DenseNet121_Weights.DEFAULT.transforms()
    images = torchvision.datasets.ImageFolder(root, transform)
    began = time.perf_counter()
    with torch.inference_mode():
        for batch, _ in torch.utils.data.DataLoader(images, 32, num_workers=2):
            model(batch)
    return time.perf_counter() - began


def run(options: Options) -> None:
    if not options.data:
        print("This needs --data with train, val and test folders.")
        return
    one_pass = fresh(plain_pass, options.data)
    print(f"One plain pass: {one_pass:.0f} s", flush=True)
    folds = "model.freeze=true data.folds=5"
    commands = {"frozen": "model.freeze=true", "quick": "experiment=quick"}
    for name, words in commands.items():
        began = time.perf_counter()
        summary = finish("train", f"{words} {_data(options, name)}", options.scratch / name)
        seconds = time.perf_counter() - began
        print(
            f"{words}: {seconds:.0f} s, {seconds / one_pass:.2f} passes; "
            f"val {summary['val_accuracy']:.1%}, test {summary['test_accuracy']:.1%}",
            flush=True,
        )

    seconds = {}
    for name, words in (("one", "data.fold=0"), ("five", "--multirun data.fold=0,1,2,3,4")):
        began, folder = time.perf_counter(), options.scratch / name
        assert start("train", f"{words} {folds} {_data(options, name)}", folder).wait() == 0
        seconds[name] = time.perf_counter() - began
    one, five = seconds.values()
    print(f"Five folds: {five:.0f} s, {five / one:.2f} times one fold's {one:.0f} s", flush=True)

    for count in (10_000, 100_000):
        words = "model=densenet_small model.pretrained=false model.freeze=true data.image_size=16"
        words += f" data.root={_distinct_files(options.scratch / f'files{count}', count)}"
        words += f" trainer.epochs=1 data.cache_dir={options.scratch / 'cache'}"
        peak = finish("train", words, options.scratch / f"flat{count}")["peak_bytes"]
        print(f"The peak with {count:,} images: {peak / MIB:.0f} MiB", flush=True)


def _data(options: Options, name: str) -> str:
    """With a cache that is still empty."""
    return f"data.root={options.data} data.cache_dir={options.scratch / f'cache_{name}'}"


def _distinct_files(root: Path, count: int) -> Path:
    for number in range(count):
        (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.ppm").write_bytes(b"P6 2 2 255 " + number.to_bytes(4) * 3)
    return root
