"""The resolvers with which config.yaml makes one default depend on other settings."""

from contextlib import suppress
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

_OPTIMIZER_PRESETS = ("adamw", "adam", "sgd")
# The settings that the resolvers below look at.
DECIDING = (
    *("data.root", "data.datasets", "data.source", "data.function", "data.image_size"),
    *("model._target_", "model.builder", "model.name", "model.options"),
    *("task._target_", "task.name", "optimizer._target_", "optimizer.name", "augment.crop_scale"),
)


def if_set(*arguments: Any) -> Any:
    *values, yes, no = arguments
    return yes if any(values) else no


def if_own(*arguments: Any, _root_: DictConfig) -> Any:
    *parts, yes, no = arguments
    return yes if any(_is_own(part, _root_.get(part) or {}) for part in parts) else no


def if_task(*arguments: Any, _root_: DictConfig) -> Any:
    *names, yes, no = arguments
    return yes if _root_.task.name in names else no


def differs(value: Any, other: Any) -> bool:
    return bool(value != other)


def is_given(key: str, *, _root_: DictConfig) -> bool:
    section, name = key.split(".")
    raw: Any = OmegaConf.to_container(_root_[section])
    return "${model_input:" not in str(raw[name])


def model_input(name: str, default: Any, *, _root_: DictConfig) -> Any:
    """How the chosen timm model's images were prepared. `default` for any other model."""
    model = _root_.get("model") or {}
    if model.get("builder") == "timm" and not model.get("_target_"):
        with suppress(ImportError, RuntimeError):
            import timm

            if own := timm.get_pretrained_cfg(str(model.get("name"))):
                side = OmegaConf.select(_root_, "model.options.img_size")
                return {
                    "image_size": side if isinstance(side, int) else own.input_size[-1],
                    "resize": "squash" if own.crop_mode == "squash" else "crop",
                    "eval_crop": min(1.0, float(own.crop_pct)),
                    "interpolation": "bilinear" if own.interpolation == "bilinear" else "bicubic",
                }[name]
    return default


def register_resolvers() -> None:
    for resolver in (if_set, if_own, if_task, differs, is_given, model_input):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)


def _is_own(part: str, section: Any) -> bool:
    if part == "data":
        is_built_in = section.get("source") in ("folder", "stream")
        return bool(section.get("datasets")) or not is_built_in or section["function"] != "demo"
    if part == "optimizer" and not section.get("_target_"):
        # One that is only named is not the one that the chosen preset's numbers are for.
        choices = HydraConfig.get().runtime.choices if HydraConfig.initialized() else {}
        preset = choices.get("optimizer") or "adamw"
        return preset not in _OPTIMIZER_PRESETS or str(section.get("name")).lower() != preset
    return bool(section.get("_target_"))
