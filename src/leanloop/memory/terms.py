"""Advice names what its reader can set: a call's argument, unless settings drive the run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_in_force: list[Mapping[str, str]] = [{}]


def term(argument: str) -> str:
    return _in_force[-1].get(argument, argument)


@contextmanager
def using_terms(terms: Mapping[str, str]) -> Iterator[None]:
    _in_force.append(terms)
    try:
        yield
    finally:
        _in_force.pop()
