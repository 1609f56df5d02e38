import pickle
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader

from leanloop import PackedList
from leanloop.data.packed import STORAGES

VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)


@pytest.mark.parametrize("storage", STORAGES)
@given(items=st.lists(VALUES, max_size=6), span=st.slices(6))
def test_it_reads_like_the_list(storage, items, span):
    packed = PackedList(iter(items), storage)
    assert list(packed) == items
    assert packed[span] == items[span]
    assert [packed[n] for n in range(-len(items), len(items))] == items * 2
    with pytest.raises(IndexError):
        packed[len(items)]


@pytest.mark.parametrize("storage", STORAGES)
def test_a_pickle_outlives_the_original(storage):
    assert list(pickle.loads(pickle.dumps(PackedList(["a\udcff", 2], storage)))) == ["a\udcff", 2]


def test_building_never_holds_the_items():
    tracemalloc.start()
    PackedList(f"{n:01000}" for n in range(5000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000 * 200


@pytest.mark.slow
def test_it_reaches_a_spawned_worker():
    lists = [PackedList(storage, storage) for storage in STORAGES]
    loader = DataLoader(ConcatDataset(lists), None, num_workers=1, multiprocessing_context="spawn")
    assert "".join(loader) == "".join(STORAGES)


def test_what_it_would_pack_wrongly_is_refused():
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    columns = {"path": ["a", "b"]}
    for items, fix in [
        (pandas.DataFrame(columns), "to_dict"),
        (arrow.table(columns), "to_pylist"),
        (columns, "values"),
        (torch.zeros(2, 2), "as it is"),
    ]:
        with pytest.raises(TypeError, match=fix):
            PackedList(items)
    assert PackedList(pandas.DataFrame(columns)["path"]) == PackedList("ab") == ["a", "b"]
    assert PackedList("ab") != ["a"]
