"""Activation checkpointing for any model: keep each block's input, and run it again in backward."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from leanloop.memory import gpu

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LONG_SEQUENCE = 6  # layers, above which a flat `Sequential` is cut into segments


def recompute_blocks(model: nn.Module) -> bool:
    """Returns whether the model has any blocks. Its modules and its state dict stay the same."""
    found = _find_blocks(model, Counter(map(type, model.modules())))
    blocks = [block for block in found if "forward" not in vars(block)]  # not patched already
    for block in blocks:
        block.forward = _InSegments(block) if _is_long(block) else _Recomputed([block])
    return bool(blocks)


def saves_activations(module: nn.Module) -> bool:
    # A compiler or an exporter makes its own plan, from the standard operations.
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return module.training and torch.is_grad_enabled() and not traced


def recomputed(function: Callable[..., Any], modules: Sequence[nn.Module], *inputs: Any) -> Any:
    """`function(*inputs)`, which uses `modules`, without keeping what it computes on the way."""
    contexts = nullcontext(), _OnBufferCopies(modules)
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=lambda: contexts)


class _OnBufferCopies:
    """Runs a block on copies of the buffers as they are now, or BatchNorm would count it twice."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._copies = [
            (owner, name, buffer.clone())
            for module in modules
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        ]

    def __enter__(self) -> None:
        self._originals = [(owner, name, getattr(owner, name)) for owner, name, _ in self._copies]
        for owner, name, buffer in self._copies:
            setattr(owner, name, buffer.clone())  # again, since backward may run more than once

    def __exit__(self, *exception: object) -> None:
        for owner, name, buffer in self._originals:
            setattr(owner, name, buffer)


def _find_blocks(module: nn.Module, counts: Counter[type]) -> Iterator[nn.Module]:
    """The largest parts that repeat or belong to a sequence, except whole stages of such parts."""
    if _is_long(module):
        yield module
        return
    for child in filter(_is_compound, module.children()):
        is_block = isinstance(module, _CONTAINERS) or counts[type(child)] > 1
        if is_block and not _is_stage(child):
            yield child
        else:
            yield from _find_blocks(child, counts)


def _is_compound(module: nn.Module) -> bool:
    return any(any(True for _ in child.parameters()) for child in module.children())


def _is_long(module: nn.Module) -> bool:
    is_flat = type(module) is nn.Sequential and not any(map(_is_compound, module.children()))
    return is_flat and len(list(module.children())) > _LONG_SEQUENCE


def _is_stage(module: nn.Module) -> bool:
    if isinstance(module, _CONTAINERS) and any(map(_is_compound, module.children())):
        return True
    for container in (inner for inner in module.modules() if isinstance(inner, _CONTAINERS)):
        # Conv-norm-activation triples are sequences too, but too small to be worth recomputing.
        kinds = [type(m) for m in container.children() if _is_compound(m)]
        kinds = [kind for kind in kinds if not issubclass(kind, nn.Sequential)]
        if len(set(kinds)) < len(kinds):
            return True
    return False


class _Recomputed:
    """A block's forward, or a segment's. Unlike a closure, it follows its model's deepcopy."""

    def __init__(self, modules: list[nn.Module], is_segment: bool = False) -> None:
        self._modules, self._is_segment = modules, is_segment
        self._changes_input: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not saves_activations(self._modules[0]):
            return self._forward(*args, **kwargs)
        # Flattened now, since the caller may go on to append to a list that it passed.
        leaves, structure = tree_flatten((args, kwargs))
        if self._changes_input is None:
            self._changes_input = self._try_on_copies(structure, leaves)
        if self._changes_input:  # as an in-place ReLU does, so a second run would differ
            return self._forward(*args, **kwargs)
        return recomputed(partial(self._run, structure), self._modules, *leaves)

    def _run(self, structure: Any, *leaves: Any) -> Any:
        args, kwargs = tree_unflatten(leaves, structure)
        return self._forward(*args, **kwargs)

    def _try_on_copies(self, structure: Any, leaves: list[Any]) -> bool:
        """Whether a call changes its arguments. The trial leaves no trace."""
        copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        tensors = [leaf for leaf in copies if isinstance(leaf, Tensor)]
        args, kwargs = tree_unflatten(copies, structure)
        gpus = {tensor.device for tensor in tensors if gpu.is_gpu(tensor.device)}
        with torch.random.fork_rng(gpus, device_type=gpu.KIND), _OnBufferCopies(self._modules):
            self._forward(*args, **kwargs)
        return any(t._version for t in tensors) or tree_flatten((args, kwargs))[1] != structure

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_segment:
            return nn.Sequential(*self._modules)(*args)
        return type(self._modules[0]).forward(self._modules[0], *args, **kwargs)


class _InSegments:
    def __init__(self, sequence: Any) -> None:
        segments: list[list[nn.Module]] = [[]]
        for layer in sequence:
            if len(segments[-1]) >= math.sqrt(len(sequence)) and not vars(layer).get("inplace"):
                segments.append([])
            segments[-1].append(layer)
        self._segments = [_Recomputed(layers, is_segment=True) for layers in segments]

    def __call__(self, x: Any) -> Any:
        for segment in self._segments:
            x = segment(x)
        return x
