"""leanloop export: weights that load without leanloop, and how to prepare their input."""

import contextlib
import io
import os
import re
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from leanloop.cli.verbs.trained import Trained, load_trained
from leanloop.config.references import concealed
from leanloop.config.schema import Config
from leanloop.parts.model import BUILT_IN, normalizer
from leanloop.run.guard import Guard
from leanloop.run.run_dir import choose_run_dir
from leanloop.store.files import write_copy, write_json
from leanloop.store.outputs import digest_of, is_foreign, refuse_foreign, remove_own
from leanloop.system.console import log
from leanloop.system.errors import UserError, first_line, raise_if_out_of_memory
from leanloop.system.masking import masked
from leanloop.training.recipe import Recipe
from leanloop.vision.images.colour import PixelRules
from leanloop.vision.images.framing import Framing
from leanloop.vision.images.normalize import is_images
from leanloop.vision.models.zoo import constructor_arguments

ONNX, ONNX_DATA = "model.onnx", "model.onnx.data"
# An ONNX file is one message, which cannot pass 2 GB and is built in memory, copies and all.
MOST_INLINE_BYTES = 2**30
_SCALE = "Scale uint8 to 0..1 and normalise by `mean` and `std`; float32 NCHW."
_OUTPUTS = {
    "classification": "A logit for each of `classes`. Softmax gives the probabilities.",
    "multilabel": "A logit for each of `classes`. Sigmoid gives each one's probability.",
    "regression": "A value for each target in `classes`. model.onnx gives them in their own units. "
    "With model.safetensors, multiply the outputs by `target_std` and add `target_mean`.",
}


def main(cfg: Config, recipe: Recipe, guard: Guard) -> None:
    trained = load_trained(cfg, recipe, any_task=True)
    wanted, can = trained.cfg.export.onnx, all(map(find_spec, ("onnx", "onnxscript")))
    if wanted is True and not can:
        raise UserError("ONNX needs the onnx extra: pip install onnx onnxscript")
    out = choose_run_dir(trained.cfg.run_dir, "export")
    onnx_file = out / ONNX
    is_large = sum(each.nbytes for each in trained.model.state_dict().values()) > MOST_INLINE_BYTES
    refuse_foreign(out, "model.json", "model.safetensors")
    if wanted and can:
        refuse_foreign(out, ONNX, *[ONNX_DATA] * is_large)
    description = _description(trained) | {"onnx_sha256": None, "onnx_data_sha256": None}
    is_kept = is_foreign(onnx_file)

    trained.model.to(memory_format=torch.contiguous_format)  # in place, a weight at a time
    _write_weights(trained.model, out / "model.safetensors")
    if not is_kept:  # an earlier export's files would not match
        onnx_file.unlink(missing_ok=True)
        remove_own(out, ONNX_DATA)
    write_json(out / "model.json", description)
    log.info(f"Wrote model.safetensors and model.json in {out}")
    if wanted and can and (program := _onnx_or_warning(trained)):
        write_json(out / "model.json", description | _write_onnx(program, out, is_large))
        return
    if wanted and not can:
        log.info("ONNX is left out. It needs the onnx extra: pip install onnx onnxscript")
    if is_kept:
        log.warning(f"{onnx_file} is not part of this export, and is left as it was.")


def _write_weights(model: nn.Module, path: Path) -> None:
    weights, storages = {}, set()
    for name, tensor in model.state_dict().items():
        # safetensors refuses weights that share their memory, so only those are copied.
        storage = tensor.untyped_storage().data_ptr()
        weights[name] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    with TemporaryDirectory(prefix=".draft-", dir=path.parent) as drafts:
        try:
            save_file(weights, Path(drafts, path.name), metadata={"format": "pt"})
        except SafetensorError as error:  # which is how it reports a full disk
            if number := re.search(r"(?:os error|code:) (\d+)", str(error)):
                raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
            raise
        write_copy(path, Path(drafts, path.name))


def _write_onnx(program: Any, out: Path, is_large: bool) -> dict[str, str]:
    """Returns the digests. The weights come first, so that model.onnx never lacks them."""
    digests = {}
    with TemporaryDirectory(prefix=".draft-", dir=out) as drafts:
        program.save(Path(drafts, ONNX), external_data=is_large)
        for name, key in ((ONNX_DATA, "onnx_data_sha256"), (ONNX, "onnx_sha256")):
            if (draft := Path(drafts, name)).exists():
                write_copy(out / name, draft)
                digests[key] = digest_of(draft)
                log.info(f"Wrote {name}")
    return digests


def _description(trained: Trained) -> dict[str, Any]:
    architecture = masked(trained.saved["architecture"])
    if architecture["builder"] in BUILT_IN:
        arguments = constructor_arguments(trained.cfg.model, trained.cfg.data)
        architecture["arguments"] = concealed(trained.cfg, "model.options", arguments)
    else:
        del architecture["name"]  # a fork's builder need not have read it
    describe = _known_input if trained.saved["input"]["center_crop"] else _unknown_input
    about = {"architecture": architecture, "classes": trained.classes}
    return about | describe(trained) | _output(trained)


def _known_input(trained: Trained) -> dict[str, Any]:
    cfg, steps = trained.cfg, dict(trained.saved["preprocessing"])
    reading = _reading_steps(PixelRules.of(cfg.data))
    text = f"{reading} {_framing_steps(Framing.of(cfg.data, cfg.augment), steps)}"
    if trained.settings["data.datasets"]:
        text = f"Start from an image like those that the run's Dataset returned. {text}"
    return {"preprocessing": steps, "input": text}


def _unknown_input(trained: Trained) -> dict[str, Any]:
    settings, sample = trained.settings, _sample(trained)
    source = "Dataset" if settings["data.datasets"] else f"data.source={settings['data.source']}"
    text = f"As the run's {source} makes it, by steps that leanloop does not know."
    scaling = {key: trained.saved["preprocessing"][key] for key in ("mean", "std")}
    if sample is None:  # the checkpoint does not tell
        return {"preprocessing": scaling, "input": f"{text} If that is uint8 RGB: {_SCALE}"}
    like = {key: trained.saved["input"][key] for key in ("shape", "dtype")}
    if is_images(sample, trained.cfg.data.channels):
        return {"preprocessing": scaling | like, "input": f"{text} {_SCALE}"}
    return {"preprocessing": like, "input": f"{text} The model takes a batch of those as they are."}


def _reading_steps(rules: PixelRules) -> str:
    if rules.value_range:
        deep = "Map 16-bit and float values from `value_range` to 0..255, clipped and rounded."
    else:
        deep = "Map 16-bit values from 0..65535, and floats from 0..1, to 0..255, rounded."
        deep += " Widen that range for a file that exceeds it." * rules.stretches
    if rules.as_displayed:
        shown = "Convert any ICC profile other than sRGB to sRGB, and apply an AVIF's crop box."
    else:
        shown = "Ignore ICC profiles and crop boxes."
    return f"Decode the whole image. {deep} {shown} Make it upright RGB on a white background."


def _framing_steps(framing: Framing, steps: dict[str, Any]) -> str:
    """Adds the values that the sentences name to `steps`."""
    steps["eval_crop"] = framing.eval_crop
    is_side = isinstance(steps["image_size"], int)
    if framing.crops:
        steps["resize"] = framing.before_crop[0] if is_side else framing.before_crop
    centre = "and crop the centre to `image_size`, as torchvision's CenterCrop does."
    if framing.mode == "stretch":
        resize = "Resize to `image_size`, whatever its proportions."
    elif framing.mode == "pad":
        resize = "Resize to fit inside `image_size`, and centre it on black, as ImageOps.pad does."
    elif framing.mode == "squash":
        resize = f"Resize both sides to `resize`, whatever its proportions, {centre}"
    elif framing.shape[0] == framing.shape[1]:
        resize = f"Resize the shorter side to `resize`, rounding the longer down, {centre}"
    else:
        resize = f"Scale it to just cover `resize`, rounding to whole pixels, {centre}"
    how = f" Resize with Pillow's {framing.interpolation} filter."
    order = "" if is_side else " Sizes are [height, width]."
    grey = " Convert to one grey channel, as Pillow's mode L does." * (framing.channels == 1)
    draft = " Under augment.eval_draft, which this run has, leanloop's own pixels differ a little."
    return f"{resize}{how}{order}{grey} {_SCALE}{draft * framing.is_draft}"


def _output(trained: Trained) -> dict[str, Any]:
    about = trained.saved["task"]
    if about["logits"] != "plain":
        return {}
    scaling = {f"target_{key}": about[key] for key in ("mean", "std") if key in about}
    spare = " Drop any further outputs first." * bool(trained.settings["model._target_"])
    return {"task": trained.kind, "output": _OUTPUTS[trained.kind] + spare, **scaling}


def _sample(trained: Trained) -> Tensor | None:
    """Zeros like a batch of two training samples. A batch of 1 would be taken for a constant."""
    like = trained.saved["input"]
    dtype = like["dtype"] and getattr(torch, like["dtype"])
    return torch.zeros(2, *like["shape"], dtype=dtype) if dtype else None


def _onnx_or_warning(trained: Trained) -> Any:
    try:
        return _to_onnx(trained)
    except torch.onnx.OnnxExporterError as error:
        raise_if_out_of_memory(error.__cause__ or error)
        reason = f"ONNX cannot hold this model ({first_line(error.__cause__ or error)})."
        if trained.cfg.export.onnx is True:
            raise UserError(f"{reason} Use export.onnx=false.") from None
        log.warning(f"{reason} It is left out.")
        return None


def _to_onnx(trained: Trained) -> Any:
    shape, sample = trained.cfg.data.shape, _sample(trained)
    normalize = normalizer(trained.cfg, trained.model)
    example = torch.zeros(2, 3, *shape) if sample is None else normalize(sample).contiguous()
    trained.model.register_forward_hook(lambda _, __, output: getattr(output, "logits", output))
    if about := _output(trained):  # a borrowed model may have more outputs than there are classes
        trained.model.register_forward_hook(lambda _, __, out: out[:, : len(trained.classes)])
    if is_scaled := about.get("task") == "regression":
        trained.model.register_forward_hook(lambda _, __, out: trained.answers(out))
    with contextlib.redirect_stdout(io.StringIO()):  # the exporter prints every step
        return torch.onnx.export(
            trained.model,
            (example,),
            input_names=["images"],
            output_names=["values" if is_scaled else "logits"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
        )
