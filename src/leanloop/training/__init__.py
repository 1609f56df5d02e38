"""A `Run` that settings drive: its steps, its fitting to memory, and its resume checks."""

from leanloop.data.batch import Batch
from leanloop.run.world import add_totals
from leanloop.training.features import open_features
from leanloop.training.run import TrainingRun

__all__ = ["Batch", "TrainingRun", "add_totals", "open_features"]
