import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leanloop import InfiniteSampler
from leanloop.data.order import Balanced, StepPlan, one_pass
from leanloop.data.sampler import Shuffled


def take(count, *arguments, **options):
    return list(islice(InfiniteSampler(*arguments, **options), count))


def assert_uniform(counts, cells):
    """Chi-squared, within five deviations."""
    observed = np.array([*counts.values(), *[0] * (cells - len(counts))])
    chi2 = ((observed - observed.mean()) ** 2 / observed.mean()).sum()
    assert chi2 < cells - 1 + 5 * (2 * (cells - 1)) ** 0.5


@given(size=st.integers(1, 600), seed=st.integers(0, 2**63), lap=st.integers(0, 10**9))
def test_each_pass_is_a_permutation(size, seed, lap):
    assert sorted(take(size, size, seed, start=lap * size)) == list(range(size))


@pytest.mark.parametrize(("size", "orders"), [(2, 2), (3, 6), (4, 24), (5, 120)])
def test_every_order_of_a_small_size_is_as_likely(size, orders):
    stream = iter(InfiniteSampler(size))
    assert_uniform(Counter(tuple(islice(stream, size)) for _ in range(1200)), orders)


@pytest.mark.parametrize("size", [10, 64, 65, 1000, 2**40])
def test_neighbouring_positions_are_independent(size):
    order, bins = Shuffled(size, seed=1), min(size, 8 if size == 64 else 5)
    gaps = Counter((order(lap * size) - order(lap * size + 1)) % size - 1 for lap in range(4000))
    if size <= 65:
        assert_uniform(gaps, size - 1)
    else:
        assert_uniform(Counter(gap * bins // size for gap in gaps.elements()), bins)
    assert_uniform(Counter(order(lap * size) * 2 // (size + size % 2) for lap in range(2000)), 2)


def test_a_huge_size_needs_no_memory():
    tracemalloc.start()
    indices = take(1000, 2**40)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert len(set(indices)) == 1000


def test_ranks_and_start_slice_one_stream():
    whole = take(60, 25, seed=3)
    assert whole[:25] != whole[25:50]
    for rank in range(3):
        assert take(10, 25, 3, start=12, rank=rank, world_size=3) == whole[12 + rank :: 3][:10]


@given(
    size=st.integers(1, 70),
    batch=st.integers(1, 9),
    accumulate=st.integers(1, 3),
    ranks=st.integers(1, 4),
    by_epoch=st.booleans(),
)
def test_ranks_cover_each_position_once(size, batch, accumulate, ranks, by_epoch):
    plans = [StepPlan(size, batch, accumulate, by_epoch, rank, ranks) for rank in range(ranks)]
    steps = plans[0].steps_in(2)
    spans = [list(plan.batches(range(steps))) for plan in plans]
    assert {len(own) for own in spans} == {steps * accumulate}
    expected = 2 * size if by_epoch else steps * batch * accumulate * ranks
    assert sorted(n for own in spans for span in own for n in span) == list(range(expected))
    scored = [
        n for rank in range(ranks) for span in one_pass(size, batch, rank, ranks) for n in span
    ]
    assert sorted(scored) == list(range(size))


def test_balanced_draws_classes_equally_and_members_in_turn():
    labels = [0] * 20 + [2] * 2 + [0] * 10 + [5] * 6
    drawn = Counter(map(Balanced(labels, seed=0), range(90)))
    assert {(labels[index], count) for index, count in drawn.items()} == {(0, 1), (2, 15), (5, 5)}
