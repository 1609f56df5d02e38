"""`${model_input:...}` in config.yaml: how the chosen timm model's images were prepared."""

from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf

from leanloop.config import leaves


def model_input(name: str, default: Any, *, _root_: DictConfig) -> Any:
    """`default` for any other model, and for one that cannot be built."""
    if _is_timm(_root_.get("model", {})):
        with suppress(ImportError, RuntimeError):
            import timm

            if own := timm.get_pretrained_cfg(str(_root_.model.name)):
                side = OmegaConf.select(_root_, "model.options.img_size")
                return {
                    "image_size": side if isinstance(side, int) else own.input_size[-1],
                    "eval_crop": min(1.0, float(own.crop_pct)),
                    "interpolation": "bilinear" if own.interpolation == "bilinear" else "bicubic",
                }[name]
    return default


def left_to_model(raw: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The settings that nobody has given, and that a timm model therefore decides."""
    keys = [key for key, text in leaves(raw) if "${model_input:" in str(text)]
    is_timm = _is_timm(values.get("model"))
    return {key: value for key, value in leaves(values) if is_timm and key in keys}


def _is_timm(model: Any) -> bool:
    is_section = isinstance(model, dict | DictConfig)
    return is_section and model.get("builder") == "timm" and not model.get("_target_")
