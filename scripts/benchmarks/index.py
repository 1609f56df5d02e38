"""What a large index costs: in each worker, in the sampler, and while it is built."""

import os
import shutil
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import (
    MIB,
    Options,
    fresh,
    in_turn,
    private_anonymous,
    proc_bytes,
    ratio,
    tree_held,
)

IMAGENET = 1_281_167


def entries(kind: str, count: int) -> Iterator[Any]:
    for n in range(count):
        if kind == "integers":
            yield 1000 + n
        elif kind == "paths":
            yield f"train/n{n % 1000:08}/n{n % 1000:08}_{n}.JPEG", n % 1000
        else:
            yield {"file": f"{n}.jpg", "boxes": [[n + 0.5, 1.5, 2.5, 3.5] for _ in range(n % 4)]}


class Reader:
    """Request k of n reads every n-th entry, so that each worker's reads span the whole index."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, span: range) -> int:
        return sum(bool(deepcopy(self.items[n])) for n in span)  # reads every part of an entry


def whole_pass(
    kind: str, count: int, storage: str, workers: int, method: str
) -> tuple[float, float]:
    """MiB: the most private anonymous memory in any worker, and what the tree holds."""
    from leanloop import PackedList
    from leanloop.data.pool import WorkerPool
    from leanloop.data.workers import WorkerSettings

    items = PackedList(entries(kind, count), storage)
    with closing(
        WorkerPool(Reader(items), WorkerSettings(workers, 2, method), 600).start()
    ) as pool:
        assert sum(pool.map(range(k, count, 4 * workers) for k in range(4 * workers))) == count
        return max(map(private_anonymous, pool.pids)) / MIB, tree_held() / MIB


def sampler() -> tuple[float, int]:
    from leanloop import InfiniteSampler

    tracemalloc.start()
    began = time.perf_counter()
    indices = iter(InfiniteSampler(2**40))
    next(indices)
    seconds = time.perf_counter() - began
    sum(islice(indices, 10_000))
    return seconds, tracemalloc.get_traced_memory()[1]


def label(n: int, layout: str) -> str:
    """Few files have the same several labels, so that sharing them cannot help."""
    if layout == "multilabel":
        return "|".join(f"class{n % each}" for each in (97, 101, 103, 107))
    return f"class{n % 10}"


def add_files(root: Path, numbers: range, layout: str) -> None:
    """Empty ones, since indexing decodes nothing: in ten class folders, or beside a table."""
    flat = layout != "classes"
    folders = [root if flat else root / f"class{n}" for n in range(10)]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    for n in numbers:
        os.mknod(folders[n % 10] / f"image_{n:08}.jpg")
    if flat:
        with (root / "labels.csv").open("a") as table:
            table.writelines(f"image_{n:08}.jpg,{label(n, layout)}\n" for n in numbers)


def build(root: Path, overrides: list[str]) -> tuple[float, int, int]:
    """The seconds, the peak, and a forked worker's private memory once it has read every label."""
    import torchvision  # noqa: F401  (or its import would be counted as the index's memory)

    from leanloop import load_config
    from leanloop.data.pool import WorkerPool
    from leanloop.data.workers import WorkerSettings
    from leanloop.recipe.data import build_data

    cfg = load_config(f"data.root={root}", *overrides)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, began = proc_bytes("self", "status", "VmRSS"), time.perf_counter()
    index = build_data(cfg).indexes[0]
    seconds, peak = time.perf_counter() - began, proc_bytes("self", "status", "VmHWM") - before
    with closing(WorkerPool(Reader(index), WorkerSettings(1, 2, "fork"), 600).start()) as pool:
        assert sum(pool.map([range(len(index))])) == len(index)
        return seconds, peak, private_anonymous(pool.pids[0])


def indexing_seconds(name: str, scratch: Path) -> float:
    from torchvision.datasets import ImageFolder

    from leanloop import load_config
    from leanloop.recipe.data import build_data

    root = scratch / ("classes" if name == "ImageFolder" else name)
    cfg, began = load_config(f"data.root={root}"), time.perf_counter()
    ImageFolder(root) if name == "ImageFolder" else build_data(cfg)
    return time.perf_counter() - began


def against_image_folder(options: Options) -> None:
    layouts = ["classes", "table"]
    for layout in layouts:
        add_files(options.scratch / layout, range(200_000), layout)
    times = in_turn(options.rounds, indexing_seconds, ["ImageFolder", *layouts], options.scratch)
    for layout in layouts:
        print(
            f"Indexing 200,000 files, {layout}: {median(times[layout]):.1f} s, "
            f"{ratio(times[layout], times['ImageFolder'])} of ImageFolder's time",
            flush=True,
        )
        shutil.rmtree(options.scratch / layout)


def building(options: Options) -> None:
    several = ["task=multilabel", "data.label_separator=|"]
    for layout, settings in {
        "classes": [[]],
        "table": [[]],
        "multilabel": [several, [*several, "data.folds=5"]],
    }.items():
        root = options.scratch / layout
        for start, count in pairwise((0, 100_000, 1_000_000)):
            add_files(root, range(start, count), layout)
            for overrides in settings:
                seconds, peak, worker = fresh(build, root, overrides)
                print(
                    f"Indexing {count:,} files, {' '.join([layout, *overrides[2:]])}: "
                    f"{seconds:.1f} s, "
                    f"{peak / count:.0f} bytes a file at peak, {worker / MIB:.1f} MiB in a worker",
                    flush=True,
                )
        shutil.rmtree(root)


def run(options: Options) -> None:
    print(f"Private anonymous MiB in a worker after a pass over {IMAGENET:,} entries:")
    for kind in ("paths", "dicts"):
        for storage in ("list", "numpy", "tensor", "mmap"):
            each, tree = fresh(whole_pass, kind, IMAGENET, storage, 16, "fork")
            print(
                f"  {kind}, {storage}, 16 forked: {each:.1f} (the tree holds {tree:,.0f})",
                flush=True,
            )
        for storage in ("tensor", "mmap"):
            tiny, large = (
                fresh(whole_pass, kind, n, storage, 2, "spawn")[0] for n in (100, IMAGENET)
            )
            print(
                f"  {kind}, {storage}, 2 spawned: {large - tiny:+.1f} over a tiny index", flush=True
            )

    seconds, size = fresh(sampler)
    print(
        f"InfiniteSampler(2**40): first index in {seconds * 1e3:.2f} ms, peak {size / 1024:.0f} KiB"
    )

    against_image_folder(options)
    building(options)
