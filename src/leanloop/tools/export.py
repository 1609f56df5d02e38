"""leanloop export: weights that load without leanloop, and how to prepare their input."""

import contextlib
import io
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import save_file

from leanloop.console import log
from leanloop.errors import UserError
from leanloop.files import write_json
from leanloop.overrides import load_config
from leanloop.tools.trained import Trained, load_trained
from leanloop.training.run_dir import choose_run_dir


def main(overrides: list[str]) -> None:
    trained = load_trained(load_config(*overrides))
    wanted, can = trained.cfg.export.onnx, all(map(find_spec, ("onnx", "onnxscript")))
    if wanted is True and not can:
        raise UserError("ONNX needs the onnx extra: pip install onnx onnxscript")
    out = choose_run_dir(trained.cfg.run_dir, "export")

    weights = {name: tensor.contiguous() for name, tensor in trained.model.state_dict().items()}
    save_file(weights, out / "model.safetensors", metadata={"format": "pt"})
    preprocessing = trained.saved["preprocessing"]
    resize = round(preprocessing["image_size"] / preprocessing["eval_crop"])
    description = {
        "architecture": trained.saved["architecture"],
        "classes": trained.classes,
        "preprocessing": preprocessing | {"resize": resize},
        "input": "Upright RGB. Resize the shorter side to `resize` (bilinear, antialiased), crop "
        "the centre to `image_size`, scale to 0..1, normalise by `mean` and `std`; float32 NCHW.",
    }
    write_json(out / "model.json", description)
    log.info(f"Wrote model.safetensors and model.json in {out}")
    if wanted and can:
        _write_onnx(trained, out / "model.onnx")
        log.info("Wrote model.onnx")
    elif wanted:
        log.info("ONNX is left out. It needs the onnx extra: pip install onnx onnxscript")


def _write_onnx(trained: Trained, path: Path) -> None:
    side = trained.cfg.data.image_size
    with contextlib.redirect_stdout(io.StringIO()):  # the exporter narrates its every step
        torch.onnx.export(
            trained.model.to(memory_format=torch.contiguous_format),
            (torch.zeros(2, 3, side, side),),  # a batch of 1 would be taken for a constant
            path,
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            external_data=False,
        )
