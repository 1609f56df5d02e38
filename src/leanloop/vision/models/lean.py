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
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

aten = torch.ops.aten

# On a CPU, work is done in tiles of this size for each thread. They stay in cache, and they spare
# the heap a stream of batch-sized temporaries, whose holes would double the memory.
TILE_BYTES = 2**21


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
        raise ValueError("Expected more than 1 value per channel when training")  # as BatchNorm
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
        # Two allocations hold all that is saved. Both have their channels last.
        maps = x.new_empty(batch, height, width, total).movedim(-1, 1)
        inner = layers[0].conv1.out_channels
        bottlenecks = x.new_empty(len(layers), batch, height, width, inner).movedim(-1, 2)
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
        for layer, bottleneck in zip(layers, bottlenecks, strict=True):
            _track(layer.norm1, mean[:filled], variance[:filled])
            new, kept = _layer_forward(layer, maps[:, :filled], bottleneck)
            ctx.kept.append(kept)
            filled = append(new, filled)
        _track(closing, mean, variance)

        ctx.layers, ctx.closing, ctx.pool = layers, closing, pool
        ctx.maps, ctx.invstd = maps, invstd
        ctx.save_for_backward(*weights)  # autograd then notices a weight changed in between
        scale, shift = _scale_shift(closing, x.dtype)
        if not pool:
            return _affine(maps, scale, shift)
        out = x.new_empty(batch, height // 2, width // 2, total).movedim(-1, 1)
        for tile, pooled in _tiles(maps, out):
            pooled.copy_(F.avg_pool2d(_affine(tile, scale, shift).relu_(), 2))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.saved_tensors or ctx.maps is None:
            raise RuntimeError("A lean block runs backward once. Use model.activations=standard.")
        # Let go as we go, or a loss that someone keeps would keep these alive.
        maps, ctx.maps = ctx.maps, None
        grad_maps = torch.zeros_like(maps)
        scratch = torch.empty_like(ctx.kept[0].bottleneck)
        closing_grads = _closing_backward(ctx.closing, ctx.pool, maps, grad_out, grad_maps)

        def unnormalise(span: slice) -> Tensor:
            return _normalise_backward(grad_maps[:, span], maps[:, span], ctx.invstd[span])

        layer_grads: list[Tensor] = []
        for layer in reversed(ctx.layers):
            # All the layers that read this one's map are done, so its gradient is complete.
            start, kept = layer.conv1.in_channels, ctx.kept.pop()
            grad_new = unnormalise(slice(start, start + layer.conv2.out_channels))
            second = _second_half_backward(layer, kept, grad_new, scratch)
            first = _first_half_backward(
                layer, kept, second, scratch, maps[:, :start], grad_maps[:, :start]
            )
            layer_grads[:0] = first + second
        del kept, scratch
        return unnormalise(slice(0, start)), None, None, None, *closing_grads, *layer_grads


@dataclass
class _Kept:
    """The little that a layer's backward needs."""

    bottleneck: Tensor  # conv1's output
    mean: Tensor
    variance: Tensor  # with eps added
    survivors: Tensor | None = None  # of dropout

    def normalised(self, tile: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return torch.native_batch_norm(tile, scale, shift, self.mean, self.variance, False, 0, 0)[0]


def _weights(layer: Any) -> list[Tensor]:
    first = [layer.norm1.weight, layer.norm1.bias, layer.conv1.weight]
    return [*first, layer.norm2.weight, layer.norm2.bias, layer.conv2.weight]


def _layer_forward(layer: Any, maps: Tensor, bottleneck: Tensor) -> tuple[Tensor, _Kept]:
    """norm1, ReLU and conv1 into `bottleneck`; then norm2, ReLU and conv2 into a new map."""
    scale, shift = _scale_shift(layer.norm1, maps.dtype)
    kernel, norm = layer.conv1.weight.to(maps.dtype), layer.norm2
    pixels, parts = bottleneck[:, 0].numel(), []
    for tile, out in _tiles(maps, bottleneck):
        active, rows = _affine(tile, scale, shift).relu_(), _rows(out)
        if _is_product(kernel):
            torch.mm(_rows(active), kernel.flatten(1).T, out=rows)
        else:
            out.copy_(F.conv2d(active, kernel))
        _, m, s = torch.native_batch_norm(rows, norm.weight, None, None, None, True, 0, norm.eps)
        parts.append((len(rows) / pixels, m, s))  # its share, mean and inverse deviation
    # The batch's statistics follow from the tiles', which were taken while each was in cache.
    mean = torch.stack([share * m for share, m, _ in parts]).sum(0)
    variance = torch.stack([share * (s**-2 + (m - mean) ** 2) for share, m, s in parts]).sum(0)
    _track(norm, mean, (variance - norm.eps).clamp_(min=0) * (pixels / (pixels - 1)))

    kept = _Kept(bottleneck, mean, variance)
    kernel = layer.conv2.weight.to(maps.dtype)
    new = torch.empty_like(bottleneck[:, : len(kernel)], memory_format=torch.channels_last)
    for tile, out in _tiles(bottleneck, new):
        hidden = kept.normalised(tile, norm.weight, norm.bias).relu_()
        out.copy_(F.conv2d(hidden, kernel, padding=1))
    if layer.drop_rate > 0:
        noise = F.dropout(torch.ones_like(new), layer.drop_rate)
        new, kept.survivors = new.mul_(noise), noise.bool()
    return new, kept


def _second_half_backward(layer: Any, kept: _Kept, grad_new: Tensor, out: Tensor) -> list[Tensor]:
    """Write the gradient of norm2's output to `out`. Returns norm2's and conv2's gradients."""
    if kept.survivors is not None:
        grad_new = grad_new * kept.survivors / (1 - layer.drop_rate)
    norm, kernel = layer.norm2, layer.conv2.weight.to(out.dtype)
    totals = [torch.zeros_like(weight) for weight in _weights(layer)[3:]]
    for tile, grad, grad_hidden in _tiles(kept.bottleneck, grad_new, out):
        hidden = kept.normalised(tile, norm.weight, norm.bias).relu_()
        grad, grad_kernel = _conv_backward(grad, hidden, kernel)
        aten.threshold_backward.grad_input(grad, hidden, 0, grad_input=grad_hidden)
        _, *norm_grads = aten.native_batch_norm_backward(
            *(grad_hidden, tile, norm.weight, None, None, kept.mean, kept.variance.rsqrt()),
            *(True, 0.0, [False, True, True]),
        )
        for total, part in zip(totals, (*norm_grads, grad_kernel), strict=True):
            total += part
    return totals


def _first_half_backward(
    layer: Any, kept: _Kept, second: list[Tensor], grad: Tensor, maps: Tensor, grad_maps: Tensor
) -> list[Tensor]:
    """Carry `grad` from norm2's output into `grad_maps`. Returns norm1's and conv1's gradients."""
    # BatchNorm's backward is gain * (grad - mean(grad) - normalised * mean(grad * normalised)),
    # and those two means are its shift's and its scale's gradients over the number of pixels.
    gain = layer.norm2.weight * kept.variance.rsqrt()
    slope, offset = (-gain * total / grad[:, 0].numel() for total in second[:2])
    gain = gain.to(grad.dtype)[:, None, None]

    scale, shift = _scale_shift(layer.norm1, maps.dtype)
    kernel = layer.conv1.weight.to(maps.dtype)
    grad_kernel = torch.zeros_like(layer.conv1.weight)
    norm_grads = layer.norm1.weight.new_zeros(2, len(scale))
    for tile, grad_tile, bottleneck, grad_hidden in _tiles(maps, grad_maps, kept.bottleneck, grad):
        grad_out = kept.normalised(bottleneck, slope, offset).addcmul_(grad_hidden, gain)
        active = _affine(tile, scale, shift).relu_()
        grad_active, part = _conv_backward(grad_out, active, kernel)
        grad_kernel += part
        _relu_backward_(grad_active, active)
        _affine_backward_(grad_active, tile, scale, grad_tile, norm_grads)
    return [*norm_grads, grad_kernel]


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
        _affine_backward_(grad, tile, scale, grad_tile, norm_grads)
    return norm_grads


def _scale_shift(norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return norm.weight.to(dtype), norm.bias.to(dtype)


def _affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift[:, None, None], x, scale[:, None, None])


def _affine_backward_(
    grad: Tensor, x: Tensor, scale: Tensor, grad_x: Tensor, norm_grads: Tensor
) -> None:
    """Add to `grad_x`, and to the scale's and the shift's gradients."""
    _rows(grad_x).addcmul_(_rows(grad), scale)
    # BatchNorm's kernel takes both sums in one pass, but is slow on a slice.
    zero, one = torch.zeros_like(norm_grads[0]), torch.ones_like(norm_grads[0])
    _, *sums = aten.native_batch_norm_backward(
        *(_rows(grad).contiguous(), _rows(x).contiguous(), one, None, None, zero, one),
        *(True, 0.0, [False, True, True]),
    )
    norm_grads += torch.stack(sums)


def _is_product(kernel: Tensor) -> bool:
    """Whether to run a convolution as the matrix product that it is, with a row for each pixel.

    On a CPU that is as fast or faster for a 1x1 kernel, most of all on small maps.
    """
    return kernel.is_cpu and kernel.shape[2:] == (1, 1)


def _conv_backward(grad: Tensor, x: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
    if _is_product(kernel):
        grad_x = grad.movedim(1, -1) @ kernel.flatten(1)
        return grad_x.movedim(-1, 1), (_rows(grad).T @ _rows(x)).view_as(kernel)
    stride, dilation, padding = [1, 1], [1, 1], [side // 2 for side in kernel.shape[2:]]
    grad_x, grad_kernel, _ = aten.convolution_backward(
        grad, x, kernel, None, stride, padding, dilation, False, [0, 0], 1, [True, True, False]
    )
    return grad_x, grad_kernel


def _relu_backward_(grad: Tensor, active: Tensor) -> None:
    aten.threshold_backward.grad_input(grad, active, 0, grad_input=grad)


def _normalise_backward(grad: Tensor, normalised: Tensor, invstd: Tensor) -> Tensor:
    """BatchNorm's backward from its output, which has mean 0 and deviation 1 already."""
    grad, normalised = (t.contiguous(memory_format=torch.channels_last) for t in (grad, normalised))
    zero, one = torch.zeros_like(invstd), torch.ones_like(invstd)
    result: Tensor = aten.native_batch_norm_backward(
        grad, normalised, invstd, None, None, zero, one, True, 0.0, [True, False, False]
    )[0]
    return result


def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    """Update the running statistics as BatchNorm would."""
    norm.num_batches_tracked += 1
    momentum = 1 / norm.num_batches_tracked.item() if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean, momentum)
    norm.running_var.lerp_(variance, momentum)


def _rows(maps: Tensor) -> Tensor:
    """Pixels by channels; a view of anything channels-last, also of a slice of the buffer."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


def _tiles(first: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching pieces along the first dimension. Accelerators do best with a single piece."""
    pieces = 1
    if first.device.type == "cpu":
        pieces = min(len(first), -(-first.nbytes // (TILE_BYTES * torch.get_num_threads())))
    return zip(*(tensor.chunk(pieces) for tensor in (first, *others)), strict=True)
