"""A GPU for machines without one. It computes on the CPU, but torch takes it for another device.

Like CUDA, it has a capacity, a generator of its own and autocast, it refuses tensors from two
devices, and it knows which calls make the host wait. There may be several cards, of which a process
keeps its tensors on one. Each thread has a current card, which is 0 at first, and backward may run
on autograd's thread for the device. It has none of CUDA's kernels, workspaces, streams or NCCL. A
process cannot unplug it again. It needs torch 2.10.
"""

import threading
import time
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils, backend_registration

from leanloop.memory import gpu

NAME, MIB = "simulated", 2**20
aten = torch.ops.aten
# The host needs these results, or their shapes, before it can go on.
WAITING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount}
WAITING |= {aten._unique2, aten.is_nonzero, aten.repeat_interleave.Tensor}
INDEXING = {aten.index, aten.index_put_, aten.index_put}  # which may take indices from the CPU
UNREPEATABLE = {aten._adaptive_avg_pool2d_backward}
_libraries = []  # a registration lasts as long as its library object


@dataclass
class Card:
    free_mib: float = 4096  # for this process's tensors
    others_mib: int = 0  # held by other processes
    capability: tuple[int, int] = (8, 0)
    # The call that reports a full card: "allocator", "cublas", "cudnn" or "runtime". "context"
    # means that it is too full for CUDA to start.
    fails_in: str = "allocator"
    grabbed_mib: float = 0  # what another process takes,
    grabbed_at: str = "convolution"  # when this operation first runs
    count: int = 1  # of such cards
    is_integrated: bool = False
    # That thread frees tensors in its own time, so leave it off where exact sizes matter.
    autograd_thread: bool = False
    contexts_file: str | None = None  # gets a line for each card on which a context opens


class Event:
    """The card reaches it once it has done the work that `Cuda.busy_until` stands for."""

    def __init__(self, cuda, enable_timing):
        self.cuda = cuda

    def record(self, stream):
        self.cuda.touch(stream.device_index)
        self.seconds = max(self.cuda.clock(), self.cuda.busy_until)

    def query(self):
        return self.seconds <= self.cuda.clock()

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end.seconds - self.seconds)


class Cuda:
    """The part of `torch.cuda` that leanloop and torch's own helpers call."""

    def __init__(self, card):
        self.card, self.started = card, False
        self.free = int(card.free_mib * MIB)
        self.total = self.free + card.others_mib * MIB + gpu.CONTEXT
        self.allocated = self.peak = self.reserved = self.pinned = self.sync_mode = 0
        self.fraction, self.generator, self.postponed = 1.0, torch.Generator(), []
        self.storages, self.lock = weakref.WeakSet(), threading.RLock()
        self.thread, self.contexts, self.home = threading.local(), set(), 0  # where the tensors are
        self.clock, self.busy_until, self.Event = time.monotonic, 0, partial(Event, self)

    def index(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.current_device() if index is None else index

    def touch(self, device=None):
        """As a call that needs a context does. Returns the card's index."""
        self.started, index = True, self.index(device)
        with self.lock:
            if self.card.contexts_file and index not in self.contexts:
                with open(self.card.contexts_file, "a") as file:
                    print(f"{index} {threading.current_thread().name}", file=file)
            self.contexts.add(index)
        return index

    def claim(self, storage, operation=None):
        if self.card.fails_in == "context":
            raise torch.AcceleratorError("CUDA error: out of memory")
        with self.lock:
            if operation is getattr(aten, self.card.grabbed_at):
                self.free, self.card.grabbed_mib = self.free - int(self.card.grabbed_mib * MIB), 0
            if storage in self.storages:
                return
            size = -(-storage.nbytes() // 512) * 512
            if self.allocated + size > min(self.free, self.fraction * self.total):
                self.fail(self._shortage(size))
            self.storages.add(storage)
            self.touch(self.home)
            self.allocated += size
            self.peak, self.reserved = (max(n, self.allocated) for n in (self.peak, self.reserved))
            weakref.finalize(storage, self._release, size)

    def _release(self, size):
        with self.lock:
            self.allocated -= size

    def _shortage(self, size):
        return {
            "allocator": torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size}"),
            "runtime": torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors..."),
            "cudnn": RuntimeError("FIND was unable to find an engine to execute this computation"),
            "cublas": RuntimeError(
                "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
            ),
        }[self.card.fails_in]

    def host_waits(self, what):
        if self.sync_mode:
            self.fail(RuntimeError(f"called a synchronizing operation: {what}"))

    def fail(self, error):
        """An exception inside autograd's engine would abort a process with a device like this."""
        if torch._C._current_graph_task_id() == -1:
            raise error
        self.postponed.append(error)

    def run_backward(self, engine, *args, **kwargs):
        # torch gives a device that is written in Python a thread for its first card only.
        with torch.autograd.set_multithreading_enabled(self.card.autograd_thread and not self.home):
            gradients = engine(*args, **kwargs)
        del self.postponed[1:]
        if self.postponed:
            raise self.postponed.pop()
        return gradients

    def pin(self, tensor):
        self.touch()
        pinned = tensor.clone()
        size = 2 ** (tensor.nbytes - 1).bit_length()
        self.pinned = max(self.pinned, size)
        return pinned

    @contextmanager
    def own_generator(self):
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.generator.get_state())
            yield
            self.generator.set_state(torch.get_rng_state())

    def is_available(self):
        return True

    def is_initialized(self):
        return self.started

    _initialized = property(is_initialized)  # as torch.utils.checkpoint asks

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return self.card.count

    def current_device(self):
        return getattr(self.thread, "card", 0)

    def set_device(self, device):
        self.thread.card = self.touch(device)

    @contextmanager
    def device(self, device):
        before, self.thread.card = self.current_device(), self.index(device)
        try:
            yield
        finally:
            self.thread.card = before

    def current_stream(self, device=None):
        return SimpleNamespace(device_index=self.index(device))

    def synchronize(self, device=None):
        self.touch(device)
        self.host_waits("synchronize")

    def set_sync_debug_mode(self, mode):
        self.sync_mode = mode

    def get_device_name(self, device=None):
        return "simulated GPU"

    def get_device_capability(self, device=None):
        return tuple(self.card.capability)

    def get_device_properties(self, device=None):
        uuid, is_integrated = str(self.index(device)), self.card.is_integrated
        return SimpleNamespace(total_memory=self.total, uuid=uuid, is_integrated=is_integrated)

    def get_arch_list(self):
        return ["sm_60", "sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"]

    def is_bf16_supported(self, including_emulation=True):
        return including_emulation or self.card.capability[0] >= 8

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    @property
    def memory(self):
        segments = [{"device": self.home, "total_size": each.nbytes()} for each in self.storages]
        return SimpleNamespace(_snapshot=lambda: {"segments": segments, "device_traces": [[]]})

    def memory_allocated(self, device=None):
        return self.allocated * (self.index(device) == self.home)

    def memory_reserved(self, device=None):
        return self.reserved * (self.index(device) == self.home)

    def max_memory_allocated(self, device=None):
        return self.peak * (self.index(device) == self.home)

    def reset_peak_memory_stats(self, device=None):
        self.peak = self.allocated

    def empty_cache(self):
        self.reserved = self.allocated

    def mem_get_info(self, device=None):
        if self.card.fails_in == "context":
            raise torch.AcceleratorError("CUDA error: out of memory")
        return max(0, self.free - self.memory_reserved(self.touch(device))), self.total

    def host_memory_stats(self):
        return {"allocated_bytes.current": self.pinned, "allocated_bytes.peak": self.pinned}

    def get_per_process_memory_fraction(self, device=None):
        self.touch()  # to be safe, this is taken to ask the thread's card
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, device=None):
        self.fraction = fraction


class OnDevice(torch.Tensor):
    """Shows torch the simulated device, and keeps its numbers in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, operation=None):
        if not host.is_sparse:
            gpu.api().claim(host.untyped_storage(), operation)
        layout = host.shape, host.stride(), host.storage_offset()
        device = torch.device(NAME, gpu.api().home)
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=device)
        self.host = host
        return self

    def __init__(self, host, operation=None):
        pass

    def __repr__(self):
        return f"OnDevice({self.host})"

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *layout):
        return OnDevice(parts["host"])

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, *args, **kwargs or {})


def _compute(operation, *args, **kwargs):
    cuda, kind = gpu.api(), operation.overloadpacket
    tensors = []
    _each_tensor(tensors.append, (args, kwargs))
    destination = kwargs.get("device") or torch.device(NAME)
    _check(operation, args, kwargs, tensors, destination)
    if destination.type == NAME and "device" in kwargs:
        if not cuda.allocated:
            cuda.home = cuda.index(destination)
        elif destination.index not in (None, cuda.home):
            cuda.fail(RuntimeError(f"The tensors are on card {cuda.home}, not on {destination}."))
        kwargs["device"] = torch.device("cpu")
    on_host = _each_tensor(lambda tensor: getattr(tensor, "host", tensor), (args, kwargs))
    is_random = torch.Tag.nondeterministic_seeded in operation.tags
    with torch._C._DisableAutocast(), cuda.own_generator() if is_random else nullcontext():
        result = operation(*on_host[0], **on_host[1])
    if destination.type != NAME:
        return result
    # An operation in place returns the very tensor that it was given.
    given = {id(getattr(t, "host", t)): t for t in tensors if operation._schema.is_mutable}

    def wrap(host):
        if (tensor := given.get(id(host))) is None:
            return OnDevice(host, kind)
        if isinstance(tensor, OnDevice) and _layout(tensor) != _layout(host):
            with torch.no_grad():  # as after resize_()
                tensor.data = OnDevice(host)
        return tensor

    return _each_tensor(wrap, result)


def _each_tensor(change, value):
    """Like torch's `tree_map_only`, which would take most of the simulation's time."""
    if type(value) in (list, tuple):
        return type(value)(_each_tensor(change, item) for item in value)
    if type(value) is dict:
        return {key: _each_tensor(change, item) for key, item in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value


def _layout(tensor):
    return tensor.shape, tensor.stride()


def _check(operation, args, kwargs, tensors, destination):
    cuda, kind = gpu.api(), operation.overloadpacket
    on_cpu = [t for t in tensors if not isinstance(t, OnDevice)]
    if kind is aten.copy_:
        waits = on_cpu and not (args[2:] and args[2])
    elif kind in INDEXING:
        waits = on_cpu or any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        waits = {kind, operation} & WAITING or destination.type == "cpu"
        is_written = operation._schema.is_mutable and any(args[0] is each for each in on_cpu)
        if is_written or any(tensor.dim() for tensor in on_cpu):
            cuda.fail(RuntimeError(f"Expected all tensors to be on the same device: {operation}"))
    if waits and not kwargs.get("non_blocking"):
        cuda.host_waits(operation)
    if kind in UNREPEATABLE and torch.are_deterministic_algorithms_enabled():
        cuda.fail(RuntimeError(f"{kind} does not have a deterministic implementation, but..."))


def _autocast(operation, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype(NAME)

    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    with torch._C._DisableAutocast():
        return operation(*_each_tensor(cast, args), **kwargs)


def _copy_from(source, target, non_blocking=False):
    return _compute(aten.copy_.default, target, source, non_blocking)


def plug_in(card):
    cuda = Cuda(card)
    backend_registration._setup_privateuseone_for_python_backend(NAME, cuda)
    gpu.KIND = NAME
    engine = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = partial(cuda.run_backward, engine)
    torch.Tensor.pin_memory = lambda tensor: cuda.pin(tensor)
    for module in (optimizer, _foreach_utils):
        module._foreach_supported_types.append(OnDevice)

    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallback])
    for factory in (aten.empty.memory_format, aten.empty_strided.default):
        kernels.impl(factory, partial(_compute, factory), "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    casts = dict.fromkeys(("conv2d", "linear", "matmul", "mm", "addmm", "bmm"))
    for name, dtype in (casts | {"cross_entropy_loss": torch.float32}).items():
        operation = getattr(aten, name).default
        kernels.impl(operation, partial(_autocast, operation, dtype), "AutocastPrivateUse1")
