"""Loading from archives and a bucket, beside a folder, webdataset and timm's tar reader."""

import asyncio
import io
import multiprocessing
import os
import re
import statistics
import tarfile
import time
import zipfile
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.harness import MIB, Options, fresh, in_turn, private_anonymous, ratio, tree_held
from benchmarks.loader import BATCH, MEAN, STD, WORKERS, cpu_seconds, some_photos

IMAGES, SHARDS, LATENCY = 2560, 8, 0.02
MEMBERS, MANY_SHARDS = 1_281_167, 1000


def ours(root: str, skip: int = 0) -> Iterator[Any]:
    from leanloop import load_config
    from leanloop.data.order import one_pass
    from leanloop.memory.allocator import reuse_freed_memory
    from leanloop.parts.data import open_loader
    from leanloop.recipe.data import build_data
    from leanloop.vision.images.normalize import Normalize

    words = [f"data.root={root}", f"loader.num_workers={WORKERS}", "data.val_fraction=0"]
    cfg = load_config(*words, "data.as_is=[copies]")
    data, normalize = build_data(cfg), Normalize(MEAN, STD, "zeros")
    reuse_freed_memory(False)  # as the trainer does
    spans = islice(one_pass(len(data.splits["train"]), BATCH), skip, None)
    return (normalize(batch.data[0]) for batch in open_loader(cfg, data).batches("train", spans))


def webdataset(root: str, skip: int = 0) -> Iterator[Any]:
    import webdataset as wds
    from torch.utils.data import DataLoader

    shards = sorted(map(str, Path(root).glob("*.tar")))
    samples = wds.WebDataset(shards, shardshuffle=SHARDS, seed=0).shuffle(1000).decode("pil")
    samples = samples.to_tuple("jpg", "cls").map_tuple(_transform(), int)
    return islice(
        (images for images, _ in DataLoader(samples, BATCH, num_workers=WORKERS)), skip, None
    )


def timm(root: str, skip: int = 0) -> Iterator[Any]:
    from timm.data import ImageDataset
    from timm.data.readers.reader_image_in_tar import ReaderImageInTar
    from torch.utils.data import DataLoader

    reader = ReaderImageInTar(root, cache_tarinfo=False)
    samples = ImageDataset(root, reader=reader, transform=_transform())
    return islice(
        (images for images, _ in DataLoader(samples, BATCH, True, num_workers=WORKERS)), skip, None
    )


PEERS = {"leanloop": ours, "webdataset": webdataset, "timm": timm}


def _transform() -> Any:
    from torchvision import transforms as T

    steps = T.RandomResizedCrop(224, (0.35, 1)), T.RandomHorizontalFlip(), T.ToTensor()
    return T.Compose([*steps, T.Normalize(MEAN, STD)])


def one_epoch(name: str, roots: dict[str, str]) -> dict[str, float]:
    """From the first batch to the last but one, while the workers are still alive."""
    import torch

    torch.set_num_threads(1)
    batches = PEERS.get(name, ours)(roots[name])
    next(batches)
    began, cpu = time.perf_counter(), cpu_seconds()
    count = sum(map(len, islice(batches, IMAGES // BATCH - 6)))
    seconds, cpu = time.perf_counter() - began, cpu_seconds() - cpu
    return {"a second": count / seconds, "a CPU-second": count / cpu, "MiB": tree_held() / MIB}


def seconds_to_resume(name: str, roots: dict[str, str]) -> float:
    """To the batch in the middle of the epoch. The others have no state, so they replay."""
    import torchvision  # noqa: F401

    if name != "leanloop":
        __import__(name)
    else:
        import leanloop.recipe  # noqa: F401
    began = time.perf_counter()
    next(PEERS[name](roots[name], IMAGES // BATCH // 2))
    return time.perf_counter() - began


def serve(file: Path, ports: Any) -> None:
    """As much of S3 as one object needs. A whole server would take both cores for itself."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while request := await reader.read(2**14):
            await asyncio.sleep(LATENCY)
            span = re.search(rb"(?i)range: bytes=(\d+)-(\d+)", request)
            body = content[int(span[1]) : int(span[2]) + 1] if span else b""
            size, status = (len(body), 206) if span else (len(content), 200)
            writer.write(
                b'HTTP/1.1 %d OK\r\nETag: "1"\r\nContent-Length: %d\r\n\r\n' % (status, size) + body
            )

    async def listen() -> None:
        asyncio.get_running_loop().set_exception_handler(lambda *_: None)  # for killed workers
        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        ports.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    content = file.read_bytes()
    asyncio.run(listen())


def many_members(root: str) -> tuple[float, float]:
    """The seconds to index, and the most that a worker holds of its own after 20,000 samples."""
    from leanloop import load_config
    from leanloop.data.order import one_pass
    from leanloop.parts.data import open_loader
    from leanloop.recipe.data import build_data

    cfg = load_config(f"data.root={root}", "data.image_size=32", "data.as_is=[copies]")
    began = time.perf_counter()
    data = build_data(cfg)
    for source in data.splits.values():
        source.contents()  # as a run does before it starts
    seconds = time.perf_counter() - began
    loader = open_loader(cfg, data)
    for _ in loader.batches("train", one_pass(20_000, BATCH)):
        pass
    return seconds, max(private_anonymous(pid) for pid in loader.pool.current.pids) / MIB


def _write_tar(path: Path, files: Iterator[tuple[str, bytes]]) -> None:
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in files:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def _write_forms(options: Options) -> None:
    photos = islice(cycle(path.read_bytes() for path in some_photos(options)), IMAGES)
    files, scratch = (
        [(f"{n % 2}/{n:05}.jpg", photo) for n, photo in enumerate(photos)],
        options.scratch,
    )
    with zipfile.ZipFile(scratch / "all.zip", "w") as archive:
        for name, content in files:
            archive.writestr(name, content)
        archive.extractall(scratch / "folder")
    _write_tar(scratch / "all.tar", iter(files))
    size = IMAGES // SHARDS
    for n in range(SHARDS):
        part = files[n * size : (n + 1) * size]
        pairs = ([each, (each[0].replace(".jpg", ".cls"), each[0][:1].encode())] for each in part)
        _write_tar(scratch / f"shards/part-{n:06}.tar", (each for pair in pairs for each in pair))


def forms(options: Options) -> None:
    scratch, ports = options.scratch, multiprocessing.Queue()
    server = multiprocessing.Process(target=serve, args=(scratch / "all.tar", ports), daemon=True)
    server.start()
    os.environ |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports.get()}", "NO_PROXY": "127.0.0.1"}
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    roots = {name: str(scratch / name) for name in ("folder", "all.tar", "all.zip")}
    roots |= {"bucket": "s3://data/all.tar"} if find_spec("s3fs") else {}
    results = in_turn(options.rounds, one_epoch, list(roots), roots)
    server.kill()
    speeds = {name: [each["a second"] for each in rounds] for name, rounds in results.items()}
    for name, each in speeds.items():
        print(f"{name}: {statistics.median(each):,.0f} a second, {ratio(each, speeds['folder'])}")


def peers(options: Options) -> None:
    roots = {name: str(options.scratch / "shards") for name in PEERS if find_spec(name)}
    results = in_turn(options.rounds, one_epoch, list(roots), roots)
    resumes = in_turn(options.rounds, seconds_to_resume, list(roots), roots)
    for name, rounds in results.items():
        speed, size = (
            statistics.median(each[key] for each in rounds) for key in ("a CPU-second", "MiB")
        )
        resume = statistics.median(resumes[name])
        print(f"{name}: {speed:,.0f} a CPU-second, {size:,.0f} MiB, {resume:.2f} s to resume")


def at_scale(options: Options) -> None:
    from PIL import Image

    Image.new("RGB", (8, 8)).save(tiny := io.BytesIO(), "PNG")
    for n in range(MANY_SHARDS):
        names = (f"n{n:08}_{m}.JPEG" for m in range(n, MEMBERS, MANY_SHARDS))
        _write_tar(
            options.scratch / f"many/n{n:08}.tar", ((name, tiny.getvalue()) for name in names)
        )
    for start in ("first", "second"):
        seconds, worker = fresh(many_members, str(options.scratch / "many"))
        print(f"{MEMBERS:,} members, {start} start: {seconds:.1f} s, {worker:.1f} MiB a worker")


def run(options: Options) -> None:
    os.environ["XDG_CACHE_HOME"] = str(options.scratch / "cache")
    _write_forms(options)
    for part in (forms, peers, at_scale):
        part(options)
