"""The ranks of a torchrun job. With one rank, everything here is a plain local call."""

import inspect
import os
import pickle
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from leanloop import signals
from leanloop.data.source import Machine
from leanloop.errors import Failure
from leanloop.memory import gpu
from leanloop.run.devices import on_gpu

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    # For each rank, the first rank on its machine.
    leaders: tuple[int, ...] = (0,)

    @property
    def size(self) -> int:
        return len(self.leaders)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def machine(self) -> Machine:
        ranks = self.leaders.count(self.leaders[self.rank])
        return Machine() if self.size == 1 else _SharedMachine(ranks, self)

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """Cheap enough for every step, and on the CPU, so that the host never waits for a GPU."""
        if self.size == 1:
            return [list(numbers)]
        rows = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        rows[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        distributed.all_reduce(rows)
        return rows.tolist()

    def from_main(self, build: Callable[[], T]) -> T:
        """Run `build` on rank 0. Every rank gets its result, or its failure."""
        if self.size == 1:
            return build()
        outcome = [_attempt(build) if self.is_main else None]
        distributed.broadcast_object_list(outcome)
        result: T = _unwrap(outcome[0])
        return result

    def sum_totals(self, totals: dict[str, Any]) -> dict[str, Any]:
        """Over all ranks, on the CPU. A rank that had no samples may lack some of the names."""
        return reduce(add_totals, self.gather(tree_map_only(Tensor, Tensor.cpu, totals)))

    def distribute(self, module: nn.Module) -> nn.Module:
        if self.size == 1:
            return module
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        own_buffers: Any = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        return DistributedDataParallel(module, gradient_as_bucket_view=True, **own_buffers)

    def share_buffers(self, *parts: object) -> None:
        """Each rank has its own BatchNorm statistics. Rank 0's are the ones that are saved."""
        if self.size > 1:
            for buffer in nn.ModuleList(p for p in parts if isinstance(p, nn.Module)).buffers():
                distributed.broadcast(buffer, 0)


@dataclass(frozen=True)
class _SharedMachine(Machine):
    world: World = World()

    def once(self, build: Callable[[], T]) -> T:
        leader = self.world.leaders[self.world.rank]
        leads = leader == self.world.rank
        outcome = _attempt(build) if leads else None
        sent = self.world.gather(bytes(ForkingPickler.dumps(outcome)))  # mapped files go as paths
        if not leads:
            outcome = pickle.loads(sent[leader])
        for failure in self.world.gather(outcome if _is_failure(outcome) else None):
            _unwrap(failure)
        result: T = _unwrap(outcome)
        return result


def add_totals(totals: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """With `+`, which adds tensors and joins lists."""
    first = {
        name: 0 + value if isinstance(value, Tensor) else value for name, value in more.items()
    }
    return totals | first | {name: totals[name] + more[name] for name in more if name in totals}


def no_sync(module: nn.Module, unless: bool) -> AbstractContextManager[None]:
    """DDP's `no_sync()`, which does nothing on a single rank."""
    is_distributed = isinstance(module, DistributedDataParallel)
    return module.no_sync() if is_distributed and not unless else nullcontext()  # type: ignore[operator]


@contextmanager
def joined(device: str) -> Iterator[World]:
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or "RANK" not in os.environ:
        yield World()
        return
    # Windows has no NCCL. gloo can also exchange a GPU's tensors, more slowly.
    uses_nccl = on_gpu(device) and gpu.api().is_available() and distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if uses_nccl else "gloo"
    patience = timedelta(hours=2)  # the others wait while one rank indexes
    store, rank, _ = next(distributed.rendezvous("env://", timeout=patience))
    # torchrun's store outlives a restart, and still holds the dead ranks' addresses.
    attempt = distributed.PrefixStore(f"try{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    distributed.init_process_group(
        backend, store=attempt, rank=rank, world_size=size, timeout=patience
    )
    try:
        machines = World(rank, (0,) * size).gather(_machine_name())
        yield World(rank, tuple(machines.index(name) for name in machines))
    except BaseException:
        # Under NCCL, leaving the group waits for the other ranks, which are waiting for this one.
        # A command never needs to leave it: see `exit_without_other_ranks`.
        if not (uses_nccl or signals.owns_process):
            distributed.destroy_process_group()
        raise
    distributed.destroy_process_group()


def _machine_name() -> str:
    with suppress(OSError):  # containers may share a host name, yet not see each other's processes
        return socket.gethostname() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


def _attempt(build: Callable[[], Any]) -> Any:
    try:
        return build()
    except (Failure, MemoryError) as error:
        return error


def _is_failure(outcome: Any) -> bool:
    return isinstance(outcome, Failure | MemoryError)


def _unwrap(outcome: Any) -> Any:
    if _is_failure(outcome):
        raise outcome
    return outcome
