"""What the server that forks the jobs does once, so that each job does not."""

import gc

gc.disable()  # or it would go through torch's objects again and again while they are imported

import matplotlib.figure  # noqa: F401
from PIL import Image

import leanloop.cli.commands
import leanloop.config.overrides
import leanloop.recipe
import leanloop.training.job

Image.init()
leanloop.config.overrides.default_settings()
gc.freeze()  # or a job's first full collection would copy the server's objects
gc.enable()
