"""A DenseNet's features without gradients, for evaluation, prediction and a frozen body.

- One buffer holds a block's maps, so nothing is concatenated.
- A norm that follows a convolution is folded into that convolution's weights.
- The images do not depend on each other, so a CPU takes a few at a time through a whole block.

It reads torchvision's own modules, and the result is theirs up to rounding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.densenet import _DenseBlock, _DenseLayer, _Transition

# On a CPU, the buffer takes about this much for each thread, and so stays in the cache.
BUFFER_BYTES = 2**23
_STEM = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d)
_PLAIN = (*_STEM, nn.AvgPool2d, _DenseBlock, _DenseLayer, _Transition)


def can_fold(features: nn.Sequential, x: Tensor) -> bool:
    """Whether the modules are torchvision's, in eval mode, and nothing needs to see them run."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if is_traced or not isinstance(x, Tensor) or torch._C._are_functorch_transforms_active():
        return False
    if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *features.parameters())):
        return False
    middle = (_DenseBlock, _Transition) * (len(features) // 2 - 3)
    is_whole = tuple(map(type, features)) == (*_STEM, *middle, _DenseBlock, nn.BatchNorm2d)
    return is_whole and all(
        type(module) in _PLAIN
        and not (module.training or module._forward_hooks or module._forward_pre_hooks)
        and getattr(module, "affine", True)
        and getattr(module, "track_running_stats", True)
        for module in features.modules()
        if module is not features
    )


def folded_features(features: nn.Sequential, x: Tensor) -> Tensor:
    modules: list[Any] = list(features)
    conv, norm, _, pool = modules[:4]
    if torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    kernel, bias = _fold(conv, norm, x.dtype)
    tiles = x.split(_images_at_once(x, len(kernel) // 4))  # the stride leaves a quarter
    # A maximum commutes with the ReLU.
    x = torch.cat([pool(conv._conv_forward(tile, kernel, bias)).relu_() for tile in tiles])
    for block, closing in zip(modules[4::2], modules[5::2], strict=True):
        x = _block(x, list(block.values()), closing)
    return x


def _block(x: Tensor, layers: list[Any], closing: Any) -> Tensor:
    """A dense block and what closes it: a transition, or the final norm."""
    is_transition = isinstance(closing, _Transition)
    last = closing.norm if is_transition else closing
    norms = [_on_a_slice(layer.norm1, x.dtype) for layer in layers]
    folded = [_fold(layer.conv1, layer.norm2, x.dtype) for layer in layers]
    results = []
    for tile in x.split(_images_at_once(x, last.num_features)):
        maps = x.new_empty(len(tile), *x.shape[2:], last.num_features).movedim(-1, 1)
        maps[:, : (filled := x.shape[1])] = tile
        for layer, norm, (kernel, bias) in zip(layers, norms, folded, strict=True):
            new = layer.conv2(F.conv2d(norm(maps[:, :filled]).relu_(), kernel, bias).relu_())
            maps[:, filled : filled + new.shape[1]] = new
            filled += new.shape[1]
        out = last(maps)
        # Averaging and a 1x1 convolution commute, and averaging first leaves a quarter of the work.
        results.append(closing.conv(closing.pool(out.relu_())) if is_transition else out)
    return torch.cat(results)


def _on_a_slice(norm: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """BatchNorm's own kernel is ten times slower on a slice than on a whole tensor."""
    if dtype.itemsize < 4:  # rounding the scale and the shift would double the logits' error
        return lambda x: norm(x.contiguous(memory_format=torch.channels_last))
    scale, shift = (each[:, None, None] for each in _scale_shift(norm))
    return partial(torch.addcmul, shift, scale)


def _scale_shift(norm: Any) -> tuple[Tensor, Tensor]:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def _fold(conv: Any, norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The kernel and the bias of one convolution that does what both do."""
    scale, shift = _scale_shift(norm)
    bias = shift if conv.bias is None else shift + conv.bias * scale
    return (conv.weight * scale[:, None, None, None]).to(dtype), bias.to(dtype)


def _images_at_once(x: Tensor, channels: int) -> int:
    """For a buffer of x's height and width. Accelerators do best with the whole batch."""
    each = channels * x.shape[2] * x.shape[3] * x.element_size()
    fitting = max(1, BUFFER_BYTES * torch.get_num_threads() // each)
    # A power of two divides a usual batch evenly, so each image meets the same kernels.
    return 1 << (fitting.bit_length() - 1) if x.is_cpu else max(1, len(x))
