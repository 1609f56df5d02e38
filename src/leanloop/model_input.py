"""`${model_input:...}` in config.yaml: how the chosen timm model's images were prepared."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig

from leanloop.config import leaves


def model_input(name: str, default: Any, *, _root_: DictConfig) -> Any:
    """`default` for any other model, and for one that cannot be built."""
    if _is_timm(_root_.get("model", {})):
        with suppress(ImportError, RuntimeError):
            import timm

            if own := timm.get_pretrained_cfg(str(_root_.model.name)):
                return {
                    "image_size": own.input_size[-1],
                    "eval_crop": min(1.0, float(own.crop_pct)),
                    "interpolation": "bilinear" if own.interpolation == "bilinear" else "bicubic",
                }[name]
    return default


def left_to_model(raw: dict[str, Any], values: dict[str, Any]) -> tuple[str, ...]:
    """The keys that nobody has set, and that a timm model therefore decides."""
    keys = tuple(key for key, text in leaves(raw) if "${model_input:" in str(text))
    return keys if _is_timm(values.get("model", {})) else ()


def keep_runs_own(values: dict[str, Any], keys: tuple[str, ...], run_dir: str | None) -> None:
    """A run goes on with the input that it began with, whatever timm's defaults are now."""
    run = Path(run_dir or "").expanduser()
    if not (keys and run_dir and any(run.glob("checkpoints/*.pt"))):
        return
    saved: dict[str, Any] = {"augment.interpolation": "bilinear"}  # before it was a setting
    with suppress(OSError, AttributeError, ValueError, yaml.YAMLError):
        saved |= leaves(yaml.safe_load((run / "config.yaml").read_text("utf-8")))
    for key in saved.keys() & keys:
        section, _, name = key.partition(".")
        values[section][name] = saved[key]


def _is_timm(model: Any) -> bool:
    is_section = isinstance(model, dict | DictConfig)
    return is_section and model.get("builder") == "timm" and not model.get("_target_")
