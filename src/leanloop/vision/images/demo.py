"""The demo data: four patterns in random colours, as files or as a stream."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from leanloop.vision.images.framing import Framing

CLASSES = ("checks", "columns", "plain", "rows")
FILES_PER_CLASS = 300


def draw(label: int, rng: np.random.Generator, shape: tuple[int, int]) -> NDArray[np.uint8]:
    y, x = np.mgrid[: shape[0], : shape[1]] / max(shape)
    tilt, waves = rng.uniform(-0.3, 0.3), rng.uniform(3, 6) * 2 * np.pi
    columns = np.sin((x + tilt * y) * waves + rng.uniform(0, 7))
    rows = np.sin((y - tilt * x) * waves + rng.uniform(0, 7))
    pattern = (columns * rows, columns, x - y, rows)[label]
    dark, light = rng.uniform(0, 110, 3), rng.uniform(145, 255, 3)
    pixels = np.where(pattern[..., None] > 0, dark, light) + rng.normal(0, 25, (*shape, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def draw_sample(rng: np.random.Generator, framing: Framing) -> tuple[torch.Tensor, int]:
    label = int(rng.integers(len(CLASSES)))
    return framing.with_channels(torch.from_numpy(draw(label, rng, framing.shape))), label


def demo_folder(cache: Path) -> Path:
    """Class folders of JPEG files, written on first use."""
    folder = cache / "demo-v1"
    if folder.is_dir():
        return folder
    draft = Path(tempfile.mkdtemp(prefix=".demo-", dir=cache))
    try:
        rng = np.random.default_rng(0)
        for label, name in enumerate(CLASSES):
            (draft / name).mkdir()
            for number in range(FILES_PER_CLASS):
                Image.fromarray(draw(label, rng, (64, 64))).save(draft / name / f"{number:03}.jpg")
        with suppress(OSError):  # another run got there first
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder
