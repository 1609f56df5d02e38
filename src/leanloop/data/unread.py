"""Saying which settings were changed and then never read, since they have no effect."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from leanloop.config import Config, Section
from leanloop.console import log
from leanloop.overrides import defaults_for
from leanloop.patching import patched

# These are read outside the source, or only together with another setting.
READ_ELSEWHERE = (
    *("data.on_error", "data.max_skipped", "data.options", "data.root", "data.image_size"),
    *("data.cache_dir", "data.datasets", "data.channels", "augment.mixup"),
    *("data.as_is", "data.resize_arrays"),
)


@contextmanager
def watching(cfg: Config, *sections: str) -> Iterator[Callable[[], list[str]]]:
    """Gives a function that lists the changed settings which nothing has read in this block."""
    changed = changed_settings(cfg, *sections)
    read = {*READ_ELSEWHERE, *cfg.origin.from_model}
    if cfg.task.name == "regression":  # which sets these itself
        read |= {"augment.resize", "augment.flip"}

    def reader(section: str) -> Callable[[Section, str], Any]:
        def note(self: Section, name: str) -> Any:
            names = type(self).model_fields if name.startswith("model_dump") else [name]
            read.update(f"{section}.{each}" for each in names)
            return object.__getattribute__(self, name)

        return note

    with ExitStack() as stack:
        for name in sections:  # on the class, so that copies of the settings count too
            stack.enter_context(patched(type(getattr(cfg, name)), "__getattribute__", reader(name)))
        yield lambda: [key for key in changed if key not in read]


def changed_settings(cfg: Config, *sections: str) -> list[str]:
    defaults = defaults_for(cfg)
    return [
        key
        for section in sections
        for name, value in getattr(cfg, section)
        if value not in (None, defaults.get(key := f"{section}.{name}", value))
    ]


def warn_of_no_effect(keys: list[str], reader: str) -> None:
    if keys:
        verb, them = ("has", "it") if len(keys) == 1 else ("have", "them")
        log.warning(f"{', '.join(keys)} {verb} no effect, since {reader} does not read {them}.")
