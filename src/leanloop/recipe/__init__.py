"""How the model is trained. Start with loop.py.

leanloop's verbs call the names below. Its docs/forking.md describes all that these files import.
"""

from .data import build_data
from .loop import Trainer, train
from .model import build_model
from .tasks import build_task, label_kind

__all__ = ["Trainer", "build_data", "build_model", "build_task", "label_kind", "train"]
