"""The peak of a training step, predicted. `leanloop plan` and memory.fit use the same figures."""

import copy
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from leanloop.memory import gpu
from leanloop.memory.allocator import release_freed_memory
from leanloop.memory.budget import START, MemoryBudget
from leanloop.memory.sizes import MIB, checked_limit, format_size, parse_size
from leanloop.memory.tree import read_tree
from leanloop.run.tracing import PeakOfTensors, bytes_per_sample, fused_attention
from leanloop.system.errors import UserError

AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_KERNELS = 16 * MIB  # the libraries that a first step loads
REDUCED_CONVOLUTION = MIB // 5  # on a CPU, the kernels that oneDNN builds for one in 16 bits
# The heap has holes between its blocks, which grow over the first batches. They are a share of the
# activations, which is smaller above a certain size, since large blocks bypass the heap.
HOLES, USUAL_HOLES, FURTHER_HOLES = 0.6, 80 * MIB, 0.1
USABLE_ON_DEVICE = 0.9  # the rest goes to workspaces, and to gaps in the allocator's blocks
CAUTION = 1.1  # a batch or a change that is advised should fit even if the figures are this low
LARGEST_BATCH = 2**20


@dataclass(frozen=True)
class PeakPrediction:
    peak_bytes: int
    limit_bytes: int
    parts: dict[str, int]  # they add up to `peak_bytes`
    fits: bool  # with a margin under the limit
    largest_batch: int  # 0 if none fits

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {format_size(size)}" for name, size in self.parts.items())
        return (
            f"A step takes about {format_size(self.peak_bytes)} of {format_size(self.limit_bytes)} "
            f"({parts}). It {'fits' if self.fits else 'does not fit'}. "
            f"The largest batch that fits is {self.largest_batch:,}."
        )


def predict_peak(
    model: nn.Module,
    step: Callable[[Any, Any], Tensor],
    batch: Any,
    *,
    batch_size: int | None = None,
    optimizer: Optimizer | Callable[..., Optimizer] | None = AdamW,
    precision: str = "fp32",
    device_memory: str | int | None = None,
    memory_limit: str | int = "auto",
) -> PeakPrediction:
    """Of training with `step(model, batch)`, which returns the loss, on batches like this one.

    It is for this process on the CPU, or for a GPU that has `device_memory`. `step` gets a copy of
    the model, and tensors that have only shapes. If it reads values, it runs on 2 and 4 samples.
    """
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    lengths = [len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.dim()]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise UserError("batch needs tensors, each with the samples along its first dimension.")
    size = lengths[0] if batch_size is None else batch_size
    if size < 1 or precision not in AUTOCAST:
        raise UserError("Give a batch_size of 1 or more, and a precision of fp32, bf16 or fp16.")
    try:
        card = device_memory is not None and parse_size(checked_limit(device_memory))
        checked_limit(memory_limit)
    except ValueError as error:
        raise UserError(f"device_memory or memory_limit: {error}.") from None

    sample = tree_map_only(Tensor, lambda t: t.detach()[:1] if t.dim() else t, batch)
    with fused_attention() if card else nullcontext():
        activations = _activations(model, step, sample, max(2, size), AUTOCAST[precision])
    state, temporaries = _optimizer_bytes(model, optimizer, bool(card))
    fixed = {
        "weights": _nbytes([*model.parameters(), *model.buffers()]),
        "gradients": _nbytes([each for each in model.parameters() if each.requires_grad]),
        "optimizer": state,
        "autocast": 0 if precision == "fp32" else autocast_bytes(model, on_cpu=not card),
    }
    if card:
        fixed["context"] = gpu.CONTEXT
        limit, usable = card, gpu.CONTEXT + USABLE_ON_DEVICE * (card - gpu.CONTEXT)
    else:
        release_freed_memory()
        room = MemoryBudget.now(memory_limit, read_tree().held)
        fixed["runtime"] = max(0, room.held - _held_already(model, optimizer)) + CPU_KERNELS
        limit, usable = room.ceiling, room.held + room.headroom(START)

    def parts(size: int) -> dict[str, int]:
        live = max(size * activations, temporaries)  # the optimizer runs once those are freed
        holes = 0 if card else heap_holes(live)
        return fixed | {"batch": size * _nbytes(sample), "activations": live + holes}

    def fits(size: int, error: float) -> bool:
        return error * sum(parts(size).values()) <= usable

    found = {name: each for name, each in parts(size).items() if each}
    return PeakPrediction(
        sum(found.values()), limit, found, fits(size, 1), largest_batch(fits, size)
    )


def heap_holes(activations: int) -> int:
    return int(min(HOLES * activations, USUAL_HOLES + FURTHER_HOLES * activations))


def autocast_bytes(model: nn.Module, on_cpu: bool) -> int:
    """What training in 16 bits adds: a copy of the weights, and on a CPU further kernels."""
    copies = sum(each.nbytes // 2 for each in model.parameters() if each.dtype == torch.float32)
    convolutions = sum(isinstance(each, nn.modules.conv._ConvNd) for each in model.modules())
    return copies + on_cpu * convolutions * REDUCED_CONVOLUTION


def largest_batch(fits: Callable[[int, float], bool], asked: int) -> int:
    """`fits` takes a size, and how much too low the figures may be."""
    largest = bisect_left(range(1, LARGEST_BATCH), True, key=lambda size: not fits(size, CAUTION))
    return max(largest, asked) if fits(asked, 1) else largest


def _activations(
    model: nn.Module, step: Callable[..., Any], sample: Any, size: int, dtype: torch.dtype | None
) -> int:
    def run(stand_in: nn.Module, batch: Any, device: torch.device) -> None:
        with torch.enable_grad(), torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = step(stand_in, batch)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise UserError("step(model, batch) must return the loss, as a tensor with a gradient.")
        loss.backward(inputs=[each for each in stand_in.parameters() if each.requires_grad])

    def refuse_original(module: nn.Module, inputs: Any) -> None:
        if module is model:  # its statistics would change
            raise UserError("step(model, batch) must call the model that it is given.")

    with model.register_forward_pre_hook(refuse_original):
        return bytes_per_sample(run, model, sample, size)


def _optimizer_bytes(model: nn.Module, optimizer: Any, on_gpu: bool) -> tuple[int, int]:
    """Its state, and what a step takes beyond that, from a step on tensors without values."""
    if optimizer is None:
        return 0, 0

    def blank(weight: Tensor) -> nn.Parameter:
        copied = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        copied.grad = torch.empty_like(copied) if weight.requires_grad else None
        return copied

    if isinstance(optimizer, Optimizer):
        blanks = {id(p): blank(p) for group in optimizer.param_groups for p in group["params"]}
        stand_in = copy.deepcopy(optimizer, blanks | {id(optimizer.state): defaultdict(dict)})
    else:
        stand_in = optimizer([blank(weight) for weight in model.parameters()])
    for group in stand_in.param_groups:
        # On a GPU, torch's default updates all the weights at once, with a temporary for each.
        is_default = on_gpu and group.get("foreach") is None and not group.get("fused")
        group.update(foreach=is_default or group.get("foreach"), fused=False, capturable=False)
    with _ReadingOnes() as tensors:
        stand_in.step(lambda: 0.0)
    return tensors.alive, tensors.peak - tensors.alive


class _ReadingOnes(PeakOfTensors):
    """Some optimizers read a norm, which a meta tensor does not have."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0
        return super().__torch_dispatch__(func, types, args, kwargs)


def _held_already(model: nn.Module, optimizer: Any) -> int:
    """Of what has a part of its own in the prediction."""
    tensors = [*model.parameters(), *model.buffers(), *(each.grad for each in model.parameters())]
    tensors += tree_leaves(list(getattr(optimizer, "state", {}).values()))
    return _nbytes([each for each in tensors if isinstance(each, Tensor) and each.is_cpu])


def _nbytes(values: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
