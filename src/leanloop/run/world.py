"""The ranks of a torchrun job. With one rank, everything here is a plain local call."""

import inspect
import os
import pickle
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import reduce
from itertools import count
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from leanloop.data.source import Machine
from leanloop.memory import gpu
from leanloop.system import signals
from leanloop.system.errors import Failure
from leanloop.system.ranks import PATIENCE, Meeting, keep_gloo_off_loopback

T = TypeVar("T")
_GROUP_NUMBERS = count()


@dataclass(frozen=True)
class World:
    rank: int = 0
    # For each rank, the first rank on its machine.
    leaders: tuple[int, ...] = (0,)
    # A gloo group beside the caller's, so that the host never waits for a GPU to agree on a stop.
    group: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return World, (self.rank, self.leaders)  # a spawned worker takes no part in the group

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
        content = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        longest = int(max(self.gather_numbers([len(content)]))[0])
        padded = nn.functional.pad(content, (0, longest - len(content)))
        received = [torch.empty_like(padded) for _ in range(self.size)]
        self.group.allgather([received], [padded]).wait()
        return [pickle.loads(each.numpy().data) for each in received]

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """Cheap enough for every step."""
        if self.size == 1:
            return [list(numbers)]
        rows = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        rows[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        self.group.allreduce([rows]).wait()
        return rows.tolist()

    def from_main(self, build: Callable[[], T]) -> T:
        """Run `build` on rank 0. Every rank gets its result, or its failure."""
        if self.size == 1:
            return build()
        content = bytearray(pickle.dumps(_attempt(build)) if self.is_main else b"")
        length = int(self.gather_numbers([len(content)])[0][0])
        content = content or bytearray(length)
        self.group.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0).wait()
        result: T = _unwrap(pickle.loads(content))
        return result

    def sum_totals(self, totals: dict[str, Any]) -> dict[str, Any]:
        """Over all ranks, on the CPU. A rank that had no samples may lack some of the names."""
        return reduce(add_totals, self.gather(tree_map_only(Tensor, Tensor.cpu, totals)))

    def distribute(self, module: nn.Module, **options: Any) -> nn.Module:
        """`DistributedDataParallel(module, **options)`, in which each rank keeps its own buffers."""
        if self.size == 1:
            return module
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        defaults: Any = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        return DistributedDataParallel(module, **defaults | options)

    def no_sync(self, module: Any, unless: bool) -> AbstractContextManager[None]:
        """DDP's `no_sync()`, for what `distribute` returned."""
        return nullcontext() if unless or self.size == 1 else module.no_sync()

    def share_buffers(self, *parts: object) -> None:
        """Each rank has its own BatchNorm statistics. Rank 0's are the ones that are saved."""
        if self.size > 1:
            for buffer in nn.ModuleList(p for p in parts if isinstance(p, nn.Module)).buffers():
                distributed.broadcast(buffer, 0)


@dataclass(frozen=True)
class _SharedMachine(Machine):
    world: World = World()

    @property
    def rank(self) -> int:
        return self.world.rank

    def gather(self, value: T) -> list[T]:
        return self.world.gather(value)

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


def find_world() -> World:
    """The ranks of the caller's process group, or else of torchrun. Every rank must call this."""
    meeting = Meeting.of_default_group() or (_rendezvous() if _is_launched() else None)
    if not meeting:
        return World()
    group = meeting.named(f"leanloop{next(_GROUP_NUMBERS)}").gloo_group()
    machines = World(meeting.rank, (0,) * meeting.size, group).gather(_machine_name())
    return World(meeting.rank, tuple(machines.index(name) for name in machines), group)


@contextmanager
def process_group(on_gpu: bool) -> Iterator[None]:
    """Under torchrun, torch's default group, which DDP uses."""
    if not _is_launched():
        yield
        return
    # Windows has no NCCL. gloo can also exchange a GPU's tensors, more slowly.
    uses_nccl = on_gpu and gpu.api().is_available() and distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if uses_nccl else "gloo"
    meeting = _rendezvous()
    keep_gloo_off_loopback(meeting.named(f"leanloop{next(_GROUP_NUMBERS)}"))
    distributed.init_process_group(
        backend, store=meeting.store, rank=meeting.rank, world_size=meeting.size, timeout=PATIENCE
    )
    try:
        yield
    except BaseException:
        # Under NCCL, leaving the group waits for the other ranks, which are waiting for this one.
        # A command never needs to leave it: see `exit_without_other_ranks`.
        if not (uses_nccl or signals.owns_process):
            distributed.destroy_process_group()
        raise
    distributed.destroy_process_group()


def _is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def _rendezvous() -> Meeting:
    meeting = Meeting(*next(distributed.rendezvous("env://", timeout=PATIENCE)))
    # torchrun's store outlives a restart, and still holds the dead ranks' addresses.
    return meeting.named(f"try{os.environ.get('TORCHELASTIC_RESTART_COUNT')}")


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
