"""A dense block that trains in a fraction of the memory. Depends on torch alone.

Every layer of a dense block normalises the same feature maps with the same batch statistics;
only its scale and shift differ. torchvision concatenates and normalises them again in each
layer and keeps every copy for backward, which grows with the square of the depth. Here:

- One buffer holds the block's maps, each normalised once, as it is written.
- A layer scales, shifts and rectifies a slice of that buffer on its way into the convolutions.
- Only the buffer and each bottleneck's output are saved. Backward recomputes the rest, adds
  every layer's gradient into one buffer, and undoes the normalisation once a map.

It reads torchvision's own modules, so parameters, running statistics and results are theirs.
Forward hooks on those modules do not fire, and a graph can be walked backward only once.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

aten = torch.ops.aten

# On a CPU, temporaries of this size stay in cache and do not grow with the batch.
TILE_BYTES = 2**20


def can_run_lean(block: nn.Module, closing_norm: nn.Module) -> bool:
    """Whether all the norms are plain BatchNorm in training mode, so that they share statistics."""
    norms = [closing_norm]
    for layer in block.children():
        norms += [layer.get_submodule("norm1"), layer.get_submodule("norm2")]
    return all(
        type(norm) is nn.BatchNorm2d
        and norm.training
        and norm.affine
        and norm.track_running_stats
        and norm.eps == closing_norm.eps
        for norm in norms
    )


def lean_block(x: Tensor, block: nn.Module, closing_norm: nn.Module, *, pool: bool) -> Tensor:
    """`closing_norm(block(x))`, followed with `pool` by a transition's ReLU and 2x2 average."""
    if x[:, 0].numel() == 1:
        raise ValueError("BatchNorm needs more than one value a channel. Use a larger batch.")
    layers = list(block.children())
    weights = [weight for layer in layers for weight in _weights(layer)]
    if torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    out: Tensor = _LeanBlock.apply(
        x, layers, closing_norm, pool, closing_norm.weight, closing_norm.bias, *weights
    )
    return out


class _LeanBlock(torch.autograd.Function):
    """The weights are arguments only so that autograd hands them their gradients."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, layers: list[Any], closing: Any, pool: bool, *weights: Tensor
    ) -> Tensor:
        batch, channels, height, width = x.shape
        total = channels + sum(layer.conv2.out_channels for layer in layers)
        maps = x.new_empty(batch, height, width, total).permute(0, 3, 1, 2)  # channels last
        mean, variance, invstd = closing.weight.new_zeros(3, total)

        def append(new: Tensor, start: int) -> int:
            span = slice(start, start + new.shape[1])
            # A momentum of 1 makes the kernel write out the batch's own mean and variance.
            maps[:, span], _, invstd[span] = torch.native_batch_norm(
                new, None, None, mean[span], variance[span], True, 1.0, closing.eps
            )
            return span.stop

        filled = append(x, 0)
        ctx.kept = []
        for layer in layers:
            _track(layer.norm1, mean[:filled], variance[:filled])
            new, kept = _layer_forward(layer, maps[:, :filled])
            ctx.kept.append(kept)
            filled = append(new, filled)
        _track(closing, mean, variance)

        ctx.layers, ctx.closing, ctx.pool = layers, closing, pool
        ctx.maps, ctx.invstd = maps, invstd
        ctx.save_for_backward(*weights)  # autograd then notices a weight changed in between
        if not pool:
            return _affine(maps, *_scale_shift(closing, x.dtype))
        scale, shift = _scale_shift(closing, x.dtype)
        return torch.cat([F.avg_pool2d(_affine(t, scale, shift).relu_(), 2) for t, in _tiles(maps)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.saved_tensors or ctx.maps is None:
            raise RuntimeError("A lean block runs backward once. Use model.activations=standard.")
        # Let go as we go, or a loss that someone keeps would keep these alive.
        maps, ctx.maps = ctx.maps, None
        grad_maps = torch.zeros_like(maps)
        closing_grads = _closing_backward(ctx.closing, ctx.pool, maps, grad_out, grad_maps)

        def unnormalise(span: slice) -> Tensor:
            return _normalise_backward(grad_maps[:, span], maps[:, span], ctx.invstd[span])

        layer_grads: list[Tensor] = []
        for layer in reversed(ctx.layers):
            # All the layers that read this one's map are done, so its gradient is complete.
            start = layer.conv1.in_channels
            grad_new = unnormalise(slice(start, start + layer.conv2.out_channels))
            layer_grads[:0] = _layer_backward(
                layer, maps[:, :start], ctx.kept.pop(), grad_new, grad_maps[:, :start]
            )
        return unnormalise(slice(0, start)), None, None, None, *closing_grads, *layer_grads


def _weights(layer: Any) -> list[Tensor]:
    norm1, norm2 = layer.norm1, layer.norm2
    return [
        *(norm1.weight, norm1.bias, layer.conv1.weight),
        *(norm2.weight, norm2.bias, layer.conv2.weight),
    ]


def _layer_forward(layer: Any, maps: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
    """The layer's new map, and the little that its backward needs."""
    batch, _, height, width = maps.shape
    scale, shift = _scale_shift(layer.norm1, maps.dtype)
    # With channels last, a 1x1 convolution is a matrix product with a row for each pixel.
    kernel = layer.conv1.weight.flatten(1).to(maps.dtype)
    bottleneck = maps.new_empty(batch, height, width, len(kernel)).permute(0, 3, 1, 2)
    for rows, out in _tiles(_rows(maps), _rows(bottleneck)):
        torch.mm(_affine(rows, scale, shift).relu_(), kernel.T, out=out)

    norm = layer.norm2
    hidden, mean, invstd = torch.native_batch_norm(
        bottleneck,
        *(norm.weight, norm.bias, norm.running_mean, norm.running_var),
        *(True, _count_batch(norm), norm.eps),
    )
    new = F.conv2d(hidden.relu_(), layer.conv2.weight.to(maps.dtype), padding=1)
    survivors = None
    if layer.drop_rate > 0:
        noise = F.dropout(torch.ones_like(new), layer.drop_rate)
        new, survivors = new.mul_(noise), noise.bool()
    return new, (bottleneck, mean, invstd, survivors)


def _layer_backward(
    layer: Any, maps: Tensor, kept: tuple[Any, ...], grad_new: Tensor, grad_maps: Tensor
) -> list[Tensor]:
    """Add to `grad_maps`, and return the gradients of `_weights(layer)`."""
    bottleneck, mean, invstd, survivors = kept
    if survivors is not None:
        grad_new = grad_new * survivors / (1 - layer.drop_rate)

    norm = layer.norm2
    hidden = torch.native_batch_norm(
        bottleneck, norm.weight, norm.bias, mean, invstd**-2, False, 0.0, 0.0
    )[0].relu_()
    grad, grad_conv2, _ = aten.convolution_backward(
        *(grad_new, hidden, layer.conv2.weight.to(maps.dtype), None),
        *([1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False]),
    )
    _relu_backward_(grad, hidden)
    del hidden
    grad, *norm2_grads = aten.native_batch_norm_backward(
        grad, bottleneck, norm.weight, None, None, mean, invstd, True, norm.eps, [True] * 3
    )

    scale, shift = _scale_shift(layer.norm1, maps.dtype)
    kernel = layer.conv1.weight.flatten(1).to(maps.dtype)
    grad_conv1 = torch.zeros_like(layer.conv1.weight)
    norm1_grads = layer.norm1.weight.new_zeros(2, len(scale))
    for rows, grad_out, grad_rows in _tiles(_rows(maps), _rows(grad), _rows(grad_maps)):
        active = _affine(rows, scale, shift).relu_()
        grad_conv1[:, :, 0, 0] += grad_out.T @ active
        grad_active = _relu_backward_(grad_out @ kernel, active)
        _affine_backward_(grad_active, rows, scale, grad_rows, norm1_grads)
    return [*norm1_grads, grad_conv1, *norm2_grads, grad_conv2]


def _closing_backward(
    norm: Any, pool: bool, maps: Tensor, grad_out: Tensor, grad_maps: Tensor
) -> Tensor:
    scale, shift = _scale_shift(norm, maps.dtype)
    norm_grads: Tensor = norm.weight.new_zeros(2, len(scale))
    for tile, grad, grad_tile in _tiles(maps, grad_out, grad_maps):
        if pool:
            active = _affine(tile, scale, shift).relu_()
            grad = aten.avg_pool2d_backward(grad, active, [2, 2], [2, 2], [0, 0], False, True, None)
            _relu_backward_(grad, active)
        else:
            grad = grad.clone()  # autograd's own tensor must not be overwritten
        _affine_backward_(_rows(grad), _rows(tile), scale, _rows(grad_tile), norm_grads)
    return norm_grads


def _scale_shift(norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return norm.weight.to(dtype), norm.bias.to(dtype)


def _affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    if x.dim() == 4:
        scale, shift = scale[:, None, None], shift[:, None, None]
    return torch.addcmul(shift, x, scale)


def _affine_backward_(
    grad: Tensor, rows: Tensor, scale: Tensor, grad_rows: Tensor, norm_grads: Tensor
) -> None:
    """Add to `grad_rows` and to the scale's and shift's gradients, using up `grad`."""
    grad_rows.addcmul_(grad, scale)
    norm_grads[1] += grad.sum(0)
    norm_grads[0] += grad.mul_(rows).sum(0)


def _relu_backward_(grad: Tensor, active: Tensor) -> Tensor:
    aten.threshold_backward.grad_input(grad, active, 0, grad_input=grad)
    return grad


def _normalise_backward(grad: Tensor, normalised: Tensor, invstd: Tensor) -> Tensor:
    """BatchNorm's backward from its output, which has mean 0 and deviation 1 already."""
    grad, normalised = (t.contiguous(memory_format=torch.channels_last) for t in (grad, normalised))
    zero, one = torch.zeros_like(invstd), torch.ones_like(invstd)
    result: Tensor = aten.native_batch_norm_backward(
        grad, normalised, invstd, None, None, zero, one, True, 0.0, [True, False, False]
    )[0]
    return result


def _count_batch(norm: Any) -> float:
    """Count a batch as BatchNorm does, and return its weight in the running statistics."""
    norm.num_batches_tracked += 1
    return float(1 / norm.num_batches_tracked.item() if norm.momentum is None else norm.momentum)


def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    momentum = _count_batch(norm)
    norm.running_mean.lerp_(mean, momentum)
    norm.running_var.lerp_(variance, momentum)


def _rows(maps: Tensor) -> Tensor:
    """Pixels by channels; a view of anything channels-last, also of a slice of the buffer."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


def _tiles(first: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching pieces along the first dimension. Accelerators do best with a single piece."""
    size = len(first)
    if first.device.type == "cpu":
        size = max(1, TILE_BYTES * torch.get_num_threads() // first[0].nbytes)
    return zip(*(tensor.split(size) for tensor in (first, *others)), strict=True)
