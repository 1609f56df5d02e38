"""How much a model's activations take for each sample, found from shapes alone."""

import copy
import multiprocessing
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing import connection
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from leanloop.data.batch import Batch
from leanloop.data.seeding import like_a_worker
from leanloop.memory.bounds import Bound
from leanloop.system.console import log
from leanloop.system.patching import patched

TRACE_SECONDS = 60
_attention = F.scaled_dot_product_attention
Work = Callable[[nn.Module, Any, torch.device, torch.dtype], None]


@torch.no_grad()
def inference(model: nn.Module, batch: Any, device: torch.device, dtype: torch.dtype) -> None:
    model(batch[0].to(dtype))


def activation_bytes(measure: Callable[[], int], room: int | None = None) -> int:
    """Given `room`, the trace runs in a forked process that may take that much.

    That is for a fork's own code, which might keep a meta tensor or change a weight.
    """
    if room is None or sys.platform != "linux":
        result = _attempt(measure)
    else:
        context = multiprocessing.get_context("fork")
        answers, answer = context.Pipe(duplex=False)

        def in_child() -> None:
            with suppress(BaseException), _backward_if_possible():
                Bound(os.getpid(), threads=1).allow(room)
                answer.send(_attempt(measure))

        child = context.Process(target=in_child)
        child.start()
        try:
            connection.wait([answers, child.sentinel], TRACE_SECONDS)
            result = answers.recv() if answers.poll() else "the trace did not finish"
        finally:
            child.kill()
            child.join()
    if isinstance(result, str):  # if the real step fails too, it will say why
        log.warning(f"The activations cannot be predicted, and are left out ({result}).")
        return 0
    return result


def trace(
    work: Work,
    model: nn.Module,
    example: Batch,
    size: int,
    dtype: torch.dtype,
    normalize: Callable[[Tensor], Tensor],
) -> int:
    """For a recipe's work. Casting the model comes close to autocast, which meta tensors lack."""

    def run(stand_in: nn.Module, batch: Any, device: torch.device) -> None:
        work(stand_in, batch, device, dtype)

    def prepare(tensor: Tensor) -> Tensor:
        return copy.deepcopy(normalize)(tensor)

    with fused_attention():
        return bytes_per_sample(run, model, example.data, size, dtype, prepare)


def bytes_per_sample(
    run: Callable[[nn.Module, Any, torch.device], None],
    model: nn.Module,
    sample: Any,
    size: int,
    cast: torch.dtype | None = None,
    prepare: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> int:
    """The peak of `run` on a batch that repeats `sample`, divided by the batch's `size`.

    Without `cast`, the tensors are fake ones. They are slower than meta tensors, but autocast acts
    on them, and they mix with any real ones that `run` has.
    """

    def history(device: str, size: int, mode: AbstractContextManager[Any]) -> list[int]:
        def repeated(tensor: Tensor) -> Tensor:
            return prepare(tensor.to(device).repeat(size, *[1] * (tensor.dim() - 1)))

        def moved(tensor: Tensor) -> Tensor:
            with mode:
                return tensor.data.to(
                    device, cast if tensor.is_floating_point() else None, copy=True
                )

        with like_a_worker():
            stand_in = _stand_in(model, moved)
            with mode:
                batch = tree_map_only(Tensor, lambda t: repeated(t) if t.dim() else t, sample)
                with PeakOfTensors() as tensors:
                    run(stand_in, batch, torch.device(device))
        return list(tensors.history)

    try:
        if cast:
            return max(history("meta", size, nullcontext())) // size
        return max(history("cpu", size, FakeTensorMode(allow_non_fake_inputs=True))) // size
    except (RuntimeError, TypeError, ValueError):  # the code reads values, so it needs real ones
        two, four = (history("cpu", count, nullcontext()) for count in (2, 4))
    # Moment by moment if possible: in so small a batch, one large gradient may be the peak.
    pairs = zip(two, four, strict=True) if len(two) == len(four) else [(max(two), max(four))]
    return max(0, *(more - less for less, more in pairs)) // 2


def fused_attention() -> AbstractContextManager[None]:
    """A trace would keep the whole attention matrix, which a GPU's kernels do not."""

    def fused(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if query.dim() == 4 and query.shape[-1] == value.shape[-1]:
            query, key = query.to(value.dtype), key.to(value.dtype)  # as autocast would
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]
        return _attention(query, key, value, *args, **kwargs)

    return patched(F, "scaled_dot_product_attention", fused)


def _backward_if_possible() -> AbstractContextManager[None]:
    """Once autograd has started its threads for a device, torch refuses backward in a forked child.

    The peak is then that of the forward pass, whose end holds all that backward would need.
    """
    backward = torch.autograd.backward

    def attempt(*args: Any, **kwargs: Any) -> None:
        try:
            backward(*args, **kwargs)
        except RuntimeError as error:
            if "autograd's threading" not in str(error):
                raise

    return patched(torch.autograd, "backward", attempt)


def _attempt(measure: Callable[[], int]) -> int | str:
    try:
        return measure()
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]


def _stand_in(model: nn.Module, moved: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy with tensors of its own, which drops each gradient as it comes."""
    weights = {id(p): nn.Parameter(moved(p), p.requires_grad) for p in model.parameters()}
    for weight in weights.values():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    # Left to deepcopy, they would be copied on a GPU that may be full.
    return copy.deepcopy(model, weights | {id(b): moved(b) for b in model.buffers()})


class PeakOfTensors(TorchDispatchMode):
    """The most bytes alive at once in the tensors that operations create."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.alive = 0
        self.history = [0]  # of `alive`, after each operation
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def peak(self) -> int:
        return max(self.history)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._known.update(_storages((args, kwargs)))
        result = _norm_shapes(func, args) or func(*args, **kwargs or {})
        for storage in _storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.history.append(self.alive)
        return result

    def _freed(self, size: int) -> None:
        self.alive -= size


def _norm_shapes(func: Any, args: Any) -> tuple[Tensor, ...] | None:
    """BatchNorm's own meta kernels are written in Python, and would double the time of a trace."""
    norms = torch.ops.aten.native_batch_norm, torch.ops.aten.native_batch_norm_backward
    if func.overloadpacket not in norms or not args[0].is_meta:
        return None
    channels = args[0].shape[1]
    return torch.empty_like(args[0]), args[0].new_empty(channels), args[0].new_empty(channels)


def _storages(values: Any) -> list[Any]:
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
