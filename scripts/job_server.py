"""What the server that forks the jobs does once, so that each job does not."""

import gc

import matplotlib.figure  # noqa: F401
from PIL import Image

import leanloop.cli
import leanloop.job
import leanloop.overrides

Image.init()
leanloop.overrides.default_settings()
gc.freeze()  # or a job's first full collection would copy the server's objects
