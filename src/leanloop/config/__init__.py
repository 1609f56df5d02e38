"""The settings: their schema, and all that touches Hydra."""

from leanloop.config.schema import Config

__all__ = ["Config"]
