"""Run each classic memory trap the wrong way and leanloop's way: make traps

Every figure comes from a fresh process. docs/traps.md explains them. Linux only.
"""

import copy
import io
import itertools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jobs  # noqa: F401  (puts this clone's src/ first)
import numpy as np
import psutil
import torch
from benchmarks.device import pinning_trap
from benchmarks.harness import MIB, fresh, tree_held
from benchmarks.index import whole_pass
from benchmarks.model import step
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler

import leanloop
from leanloop.memory import gpu


def gained(action: Callable[[], Any]) -> str:
    before = tree_held()
    _kept = action()
    return f"{max(0, tree_held() - before) / MIB:,.0f} MiB"


def python_list() -> None:
    workers = 18
    count = min(10**7, psutil.virtual_memory().available // 2 // (40 * (workers + 1)))
    print(f"1. A Python list in a Dataset: {count:,} integers, {workers} workers, one pass")
    for storage in ("list", "mmap"):
        each, tree = fresh(whole_pass, "integers", count, storage, workers, "fork")
        show(f"storage={storage}", f"{tree:,.0f} MiB held, {each:,.0f} MiB private a worker")


def shuffling(wrong: bool) -> str:
    sampler = RandomSampler(range(2**25)) if wrong else leanloop.InfiniteSampler(2**25)
    indices = iter(sampler)
    return gained(lambda: next(indices))


def cycling(wrong: bool) -> str:
    data = leanloop.GeneratedDataset(lambda: torch.rand(3, 128, 128))
    if wrong:
        batches = itertools.cycle(itertools.islice(DataLoader(data, 16), 100))
    else:
        batches = iter(DataLoader(data, 16))
    firsts: set[float] = set()
    size = gained(
        lambda: firsts.update(float(b[0, 0, 0, 0]) for b in itertools.islice(batches, 200))
    )
    return f"{size}, {200 - len(firsts)} of 200 batches replayed"


class Noise(Dataset[float]):
    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> float:
        return np.random.random()


def seeding(wrong: bool) -> str:
    workers: dict[str, Any] = {
        "num_workers": 2,
        "multiprocessing_context": "fork",
        "batch_size": None,
    }
    if wrong:
        loader = DataLoader(Noise(), worker_init_fn=np.random.seed, **workers)
        draws = [draw for _ in range(3) for draw in loader]
    else:
        loader = DataLoader(leanloop.GeneratedDataset(np.random.random), **workers)
        draws = list(itertools.islice(loader, 300))
    return f"{300 - len(set(draws))} of 300 draws replayed"


def images(wrong: bool) -> str:
    photo = Image.effect_noise((512, 384), 40).convert("RGB")
    if wrong:
        return gained(lambda: [np.asarray(photo) / 255.0 for _ in range(200)])
    file = io.BytesIO()
    photo.save(file, "JPEG")
    with tempfile.TemporaryDirectory() as folder:
        for number in range(200):
            Path(folder, f"{number}.jpg").write_bytes(file.getvalue())
        read = leanloop.read_image
        return gained(
            lambda: sum(read(path).size for path in leanloop.PackedList(Path(folder).iterdir()))
        )


def activations(wrong: bool) -> str:
    peak = step("torchvision" if wrong else "lean", 16, "fp32", keep_freed=False).peak
    return f"{peak / MIB:,.0f} MiB at the peak"


def slices(wrong: bool) -> str:
    whole = torch.ones(1000, 2**16)
    part, file = whole[:10] if wrong else whole[:10].clone(), io.BytesIO()
    torch.save(part, file)
    sizes = (part.to("cpu", copy=True), copy.deepcopy(part))
    moved, copied = (tensor.untyped_storage().nbytes() / MIB for tensor in sizes)
    return (
        f"saved {file.tell() / MIB:.1f} MiB, deep-copied {copied:.1f}, copied by to() {moved:.1f}"
    )


def preallocating(wrong: bool) -> str:
    buffers: list[torch.Tensor] = []
    strategy = "empty" if wrong else "zeros"
    now = gained(lambda: buffers.append(leanloop.allocate(2**30, torch.uint8, strategy)))
    return f"{now} at once, {gained(lambda: buffers[0].fill_(1))} more when written"


def show(way: str, result: str) -> None:
    print(f"     {way:34}{result}", flush=True)


def contrast(title: str, measure: Callable[[bool], str], wrong: str, right: str) -> None:
    print(f"   {title}")
    show(wrong, fresh(measure, True))
    show(right, fresh(measure, False))


def main() -> None:
    if sys.platform != "linux":
        sys.exit("The traps are measured through /proc, which only Linux has.")
    python_list()
    print("2. An endless loader")
    contrast("The first index of 2**25", shuffling, "shuffle=True", "InfiniteSampler")
    contrast("Twice through 100 batches", cycling, "itertools.cycle", "one endless iterator")
    contrast("Three epochs of 100 draws", seeding, "seeded by worker id", "seeded by position")
    print("3. Eager images, and DenseNet")
    contrast(
        "200 photos of 512x384", images, "asarray(image) / 255.0", "a packed index, read lazily"
    )
    contrast("DenseNet-121, batch 16, fp32", activations, "torchvision", "model.activations=lean")
    contrast("10 rows of a 250 MiB tensor", slices, "tensor[:10]", "tensor[:10].clone()")
    print("4. Pinned memory")
    if gpu.api().is_available():
        contrast("Pinning a batch", pinning_trap, "before choosing the device", "after choosing it")
    else:
        print("   Skipped: there is no GPU.")
    print("5. torch.empty allocates nothing")
    contrast("A buffer of 1 GiB", preallocating, "empty", "zeros")


if __name__ == "__main__":
    main()
