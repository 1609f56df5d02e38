"""From settings to objects. These are the calls that a recipe builds its parts with."""

from leanloop.config.unread import refuse_unread
from leanloop.parts.auto_rate import with_auto_rate
from leanloop.parts.data import open_data
from leanloop.parts.labels import class_weights, mean_and_std
from leanloop.parts.model import create_model, create_normalize, evaluating
from leanloop.parts.optimizer import create_optimizer
from leanloop.parts.scheduler import TorchScheduler
from leanloop.parts.task import create_task, split_loss, task_class
from leanloop.vision.models.batchnorm import BatchNormGuard
from leanloop.vision.models.heads import head_names

__all__ = [
    "BatchNormGuard",
    "TorchScheduler",
    "class_weights",
    "create_model",
    "create_normalize",
    "create_optimizer",
    "create_task",
    "evaluating",
    "head_names",
    "mean_and_std",
    "open_data",
    "refuse_unread",
    "split_loss",
    "task_class",
    "with_auto_rate",
]
