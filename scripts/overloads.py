"""Input that is too large for a limit of 900 MiB, outside the training step and in every verb."""

import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from observer import MIB, Watched, leaking, watched
from PIL import Image
from torch import nn

LIMIT = 900
QUICK = (
    "model=densenet_small data.image_size=32 loader.batch_size=8 trainer.max_steps=3 "
    "trainer.device=cpu loader.num_workers=2"
)
OWN_DATA = "+data.datasets.train._target_=overloads.Samples +data.datasets.train.fault="


class Case(NamedTuple):
    verb: str
    settings: str
    status: int
    said: str = ""  # a pattern that the output must have
    add_files: Callable[[Path], object] = lambda photos: None
    ranks: int = 0  # under torchrun, which exits with 1 if a rank does not finish


class Samples(torch.utils.data.Dataset[Any]):
    classes = ("even", "odd")

    def __init__(self, fault: str) -> None:
        self.fault = fault
        if fault == "array":
            self.kept: Any = np.ones(2000 * MIB, np.uint8)
        elif fault == "list":
            self.kept = [b"x" * (MIB + n) for n in range(2000)]
        elif fault == "mapped":
            with open("sparse", "wb") as file:
                file.truncate(2000 * MIB)
            self.kept = torch.from_file("sparse", size=2000 * MIB, dtype=torch.uint8)

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.fault == "sample" and torch.utils.data.get_worker_info():
            torch.ones(500 * MIB)
        return torch.full((3, 32, 32), index, dtype=torch.uint8), index % 2


def wide_model(num_classes: int, width: int = 100_000) -> nn.Module:
    layers = [nn.Linear(3 * 32 * 32, width), nn.Linear(width, num_classes)]
    return nn.Sequential(nn.Flatten(), *layers)


def unrelated_csv(photos: Path) -> None:
    rows = "".join(f"sensor{n},{n / 7},{n % 13}\n" for n in range(40_000)).encode()
    with (photos / "readings.csv").open("wb") as file:
        file.writelines([rows] * (2**30 // len(rows)))


def inflating_workbook(photos: Path) -> None:
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["note"])
    book.save(small := photos.parent / "small.xlsx")
    with (
        zipfile.ZipFile(small) as source,
        zipfile.ZipFile(photos / "notes.xlsx", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            before, note, after = source.read(name).partition(b">note<")
            with target.open(name, "w") as member:
                filling = [b">", *[b"x" * MIB] * 1500, b"<"] if note else []
                member.writelines([before, *filling, after])


def claiming(name: str, content: bytes) -> Callable[[Path], object]:
    """Enough of them, each unlike the others, that a short run meets one."""
    return lambda photos: [
        (photos / "a" / f"{n}{name}").write_bytes(content + bytes(n)) for n in range(12)
    ]


def lossless_webp(side: int) -> bytes:
    data = b"\x2f" + struct.pack("<I", (side - 1) | (side - 1) << 14) + b"\x88\x88\x08" + bytes(8)
    return b"RIFF" + struct.pack("<I4s4sI", 12 + len(data), b"WEBP", b"VP8L", len(data)) + data


def png_header(side: int) -> bytes:
    def chunk(content: bytes) -> bytes:
        return (len(content) - 4).to_bytes(4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(bytes(99)))


def gif_header(side: int) -> bytes:
    size = struct.pack("<HH", side, side)
    control = b"\x21\xf9\x04\x08\0\0\0\0"  # has the decoder fill a background
    return b"GIF89a" + size + bytes(3) + control + b"\x2c" + bytes(4) + size + b"\0\x02\x01\0\0;"


def huge(name: str, **options: Any) -> Callable[[Path], object]:
    return lambda photos: Image.new("RGB", (14_000, 14_000)).save(photos / "a" / name, **options)


HERE = r"stage {}, at \S*overloads.py:\d+"
LEAK = f"{leaking(1)} loader.num_workers=0 trainer.max_steps=200"
WIDE = "+model._target_=overloads.wide_model"
CASES = {
    "unrelated csv": Case("train", "", 0, add_files=unrelated_csv),
    "inflating xlsx": Case("train", "", 0, add_files=inflating_workbook),
    "array in a Dataset": Case("train", OWN_DATA + "array", 3, HERE.format("index")),
    "list in a Dataset": Case("train", OWN_DATA + "list", 3, HERE.format("index")),
    "mapped file in a Dataset": Case("train", OWN_DATA + "mapped", 0),
    "sample in a worker": Case("train", OWN_DATA + "sample", 3, r"worker.*overloads.py:\d+"),
    "model": Case("train", WIDE, 3, HERE.format("model")),
    "optimizer": Case("train", f"{WIDE} +model.width=12000 memory.fit=off", 3, "stage"),
    "webp": Case("train", "", 3, r"\.webp: 16000x", claiming(".webp", lossless_webp(16_000))),
    "two ranks": Case("train", "", 1, "each of 2 ranks, and the launcher", ranks=2),
    "a leak under torchrun": Case("train", LEAK, 1, "launcher holds(?s:.*)too near", ranks=1),
    "predict a jpeg": Case("predict", "", 3, r"huge\.jpg: 14000x14000", huge("huge.jpg")),
    "predict a png": Case("predict", "", 3, r"\.png: 16000x", claiming(".png", png_header(16_000))),
    "evaluate a gif": Case(
        "evaluate", "", 3, r"\.gif: 16000x", claiming(".gif", gif_header(16_000))
    ),
    "check a progressive jpeg": Case(
        "check", "", 3, r"huge\.jpg", huge("huge.jpg", progressive=True)
    ),
    "check beside a csv": Case("check", "", 0, add_files=unrelated_csv),
    "plan a model": Case("plan", WIDE, 3, HERE.format("plan")),
    "plan a Dataset": Case("plan", OWN_DATA + "array", 3, HERE.format("plan")),
    "export": Case("export", "model=densenet121 model.pretrained=false", 0),
    "export a large model": Case("export", f"{WIDE} +model.width=60000", 3, "stage export"),
    "compare": Case("compare", f"{WIDE} +model.width=10,100000", 0, HERE.format("model")),
    "compare loaders": Case(
        "compare", f"{OWN_DATA}none,array compare.loader_only=true", 0, HERE.format("loading")
    ),
    "report": Case("report", "", 0),
}


def attempt(case: Case, scratch: Path) -> Watched:
    photos = scratch / "photos"
    for number in range(24):
        (folder := photos / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 40), (number * 9, 0, 0)).save(folder / f"{number}.png")
    words = [*QUICK.split(), *case.settings.split(), f"data.cache_dir={scratch / 'cache'}"]
    words += [] if OWN_DATA in case.settings else [f"data.root={photos}", "data.val_fraction=0.25"]
    out = scratch / "out"
    if case.verb in ("evaluate", "predict", "export", "report"):
        run = watched("train", words, scratch / "run")
        assert run.status == 0, run.output
        words = [word for word in words if word.startswith((WIDE, "data.root", "loader"))]
        words += [f"checkpoint={run.folder}", "evaluate.split=all"]
        out = run.folder if case.verb == "report" else out
    case.add_files(photos)
    return watched(case.verb, words, out, LIMIT, case.ranks)
