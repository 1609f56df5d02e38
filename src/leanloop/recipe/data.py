"""How the data is built."""

from leanloop.config import Config
from leanloop.data.source import Data, Machine
from leanloop.parts import open_data

from .tasks import label_kind


def build_data(cfg: Config, machine: Machine | None = None) -> Data:
    """An image folder, a stream or Datasets, as `cfg.data` says. Any other `Data` will do too."""
    return open_data(cfg, machine or Machine(), label_kind(cfg))
