"""logger=tensorboard: event files in the run directory."""

from pathlib import Path
from typing import Any

import yaml

from leanloop.system.errors import needing_extra

with needing_extra("tensorboard"):
    from torch.utils.tensorboard import SummaryWriter


class TensorBoard:
    def __init__(self, run_dir: Path, step: int, log_dir: str = "tensorboard") -> None:
        # The steps after the checkpoint happen again, so their first values are hidden.
        self._writer = SummaryWriter(str(run_dir / log_dir), purge_step=step + 1)
        self._first_step = step

    def log_hyperparams(self, params: dict[str, Any]) -> None:
        lines = yaml.safe_dump(params, sort_keys=False, allow_unicode=True).splitlines()
        # Indented lines are shown as they are, and not read as Markdown.
        self._writer.add_text("settings", "\n".join(f"    {n}" for n in lines), self._first_step)

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def log_image(self, name: str, image: Any, step: int) -> None:
        self._writer.add_image(name, image, step)

    def finalize(self, status: str) -> None:
        self._writer.close()
