"""What a snapshot does: it walks its objects, and answers in plain data."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from . import copies, garbage, objects, registries, roots
from .census import Census, Node
from .largest import DEVICE, HOST, entry, largest
from .naming import name_of
from .snapshot import Allowance
from .system import host_levels, libc
from .trends import NOTICEABLE, Trends, Variable

MOST_VARIABLES = 64  # in each measure
LEAST_GARBAGE = 2**22


class Request(NamedTuple):
    trends: Trends | None = None  # with which to compare the variables, if at all
    lengths: registries.Lengths = {}  # noqa: RUF012
    growing_modules: frozenset[str] = frozenset()
    in_libraries: bool = False
    in_garbage: bool = False
    in_loops: bool = False
    for_workers: bool = False
    favoured: tuple[int, ...] = ()
    error: BaseException | None = None


def look(request: Request, most_bytes: int, is_collector_on: bool = True) -> dict[str, Any]:
    allowance = Allowance(most_bytes)
    found: dict[str, Any] = {"level": host_levels(libc.getppid())["bytes"]}
    # Garbage is sought first, since the references that a census holds would make it look alive.
    cycles = None
    if request.in_garbage and garbage.can_afford(allowance.bytes_left()):
        cycles = garbage.find(allowance.is_spent, is_collector_on)
    new, growing = (
        registries.search(request.lengths, allowance.is_spent)
        if request.in_libraries
        else ({}, set())
    )
    found["registries"] = new, growing
    census = Census(_starts(request, growing | request.growing_modules), request.favoured)
    census.take(allowance.is_spent)
    on_host, on_device = largest(census, HOST), largest(census, DEVICE)
    found |= {"largest": [*on_host.values()], "largest_on_device": [*on_device.values()]}
    found |= {"is_late": census.is_late, "keys": tuple(on_host)}
    if request.for_workers:
        found["survey"] = copies.survey(census)
    variables = list(variables_in(census, request.trends)) if request.trends else []
    if cycles and sum(cycles[0].values()) >= LEAST_GARBAGE:
        sizes, name = cycles
        variables += [Variable(key, 0, size, name._asdict()) for key, size in sizes.items()]
        found["largest"].append(entry(name, sum(sizes.get(key, 0) for key in HOST)))
        found["largest"].sort(key=lambda each: -each["bytes"])
        found["has_garbage"] = True
    found |= {"variables": list(map(tuple, variables)), "large_objects": census.large_objects()}
    return found


def _starts(request: Request, growing_modules: Iterable[str]) -> Iterator[roots.Root]:
    grown = (registries.grown_in(module, request.lengths) for module in growing_modules)
    ended = roots.error_roots(request.error) if request.error else ()
    looped_over = roots.loop_roots() if request.in_loops else ()
    return chain(roots.own_roots(), ended, looped_over, *grown)


def variables_in(census: Census, trends: Trends) -> Iterator[Variable]:
    census.count_as_old(trends.first_seen or census.large_objects())
    pairs = list(census.variables())
    for measure, least in NOTICEABLE.items():
        large = [pair for pair in pairs if pair[1].total(measure) >= least]
        large.sort(key=lambda pair: -pair[1].total(measure))
        for variable, node in large[:MOST_VARIABLES]:
            size, holders = node.total(measure), variable.lineage()[:-1]
            # Naming is slow, and only a variable that has grown will need a name.
            is_wanted = trends.is_larger(measure, variable.key, size)
            yield Variable(
                measure,
                variable.key,
                size,
                name=name_of(variable, node)._asdict() if is_wanted else None,
                old=node.old,
                length=objects.length(node.value),
                capacity=objects.capacity(node.value),
                items=_digest(node),
                address=id(node.value),
                around=tuple(id(each.value) for each in holders),
                holders=tuple(each.key for each in holders if variable.is_attribute),
                scope="" if holders or variable.root.is_resumable else variable.root.scope,
                is_librarys=bool(variable.root.cost),
            )


def _digest(node: Node) -> int:
    if not objects.base_container(node.value):
        return 0
    items = objects.sample_of(node.value, objects.SAMPLE)
    is_dict = objects.is_a(node.value, dict)
    return hash(tuple(id(item[0] if is_dict else item) for item in items))
