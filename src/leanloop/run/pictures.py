"""Writing what `Run.log_image` is given as a PNG."""

import re
from pathlib import Path
from typing import Any

import torch

from leanloop.store.files import writing
from leanloop.store.outputs import copy_foreign_aside
from leanloop.system.errors import UserError


def save_picture(images: Any, folder: Path, name: str) -> torch.Tensor:
    """Channels may come first or last. uint8 is shown as it is, and other types are stretched."""
    from torchvision.utils import make_grid, save_image  # slow, and few runs log pictures

    batch = torch.as_tensor(images).detach().cpu()
    shape, is_bytes = tuple(batch.shape), batch.dtype == torch.uint8
    if batch.dim() > 2 and shape[-3] not in (1, 3) and shape[-1] in (1, 3):
        batch = batch.movedim(-1, -3)
    elif batch.dim() in (2, 3) and shape[:-2] != (3,):  # one grey map or several, such as masks
        batch = batch.unsqueeze(-3)
    if batch.dim() not in (3, 4) or batch.shape[-3] not in (1, 3):
        raise UserError(f"Cannot log a shape of {shape} as an image. Give it 1 or 3 channels.")
    grid: torch.Tensor = make_grid(
        batch / 255 if is_bytes else batch.float(), normalize=not is_bytes
    )
    folder.mkdir(exist_ok=True)
    file_name = re.sub(r"[^\w-]", "_", name) + ".png"
    copy_foreign_aside(folder, file_name)
    with writing(folder / file_name) as file:
        save_image(grid, file, format="png")
    return grid
