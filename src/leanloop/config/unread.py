"""Refusing a setting that was changed and that nothing reads, as the run would not be as asked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from leanloop.config.composing import as_override_value
from leanloop.config.defaults import DECIDING
from leanloop.config.overrides import default_settings, defaults_for
from leanloop.config.schema import Config, Section
from leanloop.system.console import for_shell, log
from leanloop.system.errors import UserError
from leanloop.system.nested import leaves
from leanloop.system.patching import patched

# These are read outside the source, or only together with another setting.
READ_ELSEWHERE = (
    *("data.on_error", "data.max_skipped", "data.options", "data.root", "data.image_size"),
    *("data.cache_dir", "data.datasets", "data.channels", "augment.mixup"),
    *("data.as_is", "data.resize_arrays"),
)
# Without these the result is the same: they tune speed, or say how to read a table that is absent.
_HARMLESS = ("data.cache", "data.storage", "data.encoding", "data.exact_names")
_INSTEAD = {
    "checkpoint": "use resume= to continue a run, or model.weights= to start from its weights",
    "model.pretrained": "give the model its own argument for that, under model.options",
    "augment.crop_scale": "set augment.resize=crop, which works on image files and PIL images",
    "augment.eval_crop": "set augment.resize=crop, which works on image files and PIL images",
}
_ASKING_FOR_NOTHING = (None, False, "none")  # which is just what an unread setting gives


@contextmanager
def watching(cfg: Config, *sections: str) -> Iterator[Callable[[], list[str]]]:
    """Gives a function that lists the changed settings which nothing has read in this block."""
    keys = [f"{section}.{name}" for section in sections for name, _ in getattr(cfg, section)]
    read = {*READ_ELSEWHERE, *cfg.origin.from_model}
    changed = _changed(cfg, (key for key in keys if key not in read), _ASKING_FOR_NOTHING)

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


def refuse_unread(
    cfg: Config, keys: Iterable[str], reader: str, nothing: Sequence[Any] = _ASKING_FOR_NOTHING
) -> None:
    """`keys` are settings that `reader` does not read. Only those that someone changed count.

    A value in `nothing` asks for what happens anyway.
    """
    changed = [] if "unread_settings" in cfg.data.as_is else _changed(cfg, keys, nothing)
    if cfg.checkpoint and "checkpoint" not in changed:
        return  # the settings are those of a run that has passed this check
    if idle := [key for key in changed if key in _HARMLESS]:
        log.warning(_no_effect(idle, reader))
    changed = [key for key in changed if key not in idle]
    if changed:
        as_is = as_override_value([*cfg.data.as_is, "unread_settings"])
        instead = f", or {_INSTEAD[changed[0]]}" if changed[0] in _INSTEAD else ""
        raise UserError(
            f"{_no_effect(changed, reader)} Leave that out of the command or the config{instead}. "
            f"To go on all the same, add: {for_shell(f'data.as_is={as_is}')}"
        )


def _changed(cfg: Config, keys: Iterable[str], nothing: Sequence[Any]) -> list[str]:
    given = [k for k in keys if cfg.is_set(k) and cfg.value_of(k) not in nothing]
    if not given:
        return []
    # `defaults_for` takes the settings that decide other defaults from `cfg` itself.
    defaults = defaults_for(cfg)
    if deciding := {*given} & {*DECIDING}:
        defaults |= {key: value for key, value in leaves(default_settings()) if key in deciding}
    return [key for key in given if cfg.value_of(key) != defaults.get(key)]


def _no_effect(keys: list[str], reader: str) -> str:
    verb, them = ("has", "it") if len(keys) == 1 else ("have", "them")
    return f"{', '.join(keys)} {verb} no effect, since {reader} does not read {them}."
