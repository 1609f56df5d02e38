"""Every verb but `train`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `watch` is in this package, and must start at once
    from leanloop.config.schema import Config
    from leanloop.training.recipe import Recipe


def run_guarded(verb: str, cfg: "Config", recipe: "Recipe") -> None:
    """With one guard around all of the verb, so that no part needs a check of its own."""
    from leanloop.memory.bounds import despite_the_bound
    from leanloop.run.guard import guarded

    main, memory = import_module(f"{__name__}.{verb}").main, cfg.memory
    with guarded(memory.limit, verb, memory.fit != "off", memory.probe) as guard:
        despite_the_bound(lambda: main(cfg, recipe, guard))
