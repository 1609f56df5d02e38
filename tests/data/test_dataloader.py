"""`leanloop.DataLoader`, in the place of torch's."""

import gc
import json
import os
import random
import signal
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from running import python
from torch.utils import data

from leanloop import DataLoader, InfiniteSampler, Run, UserError
from leanloop.system.errors import OutOfMemory

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
shared_rng = np.random.default_rng()


class Noisy(data.Dataset):
    """Its index, and a draw from every kind of generator."""

    def __init__(self, size=22):
        self.size, self.loaded = size, []
        self.own = [random.Random(), np.random.RandomState(), torch.Generator()]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        draws = [each.random() for each in (random, np.random, shared_rng, *self.own[:2])]
        draws += [torch.rand((), generator=each).item() for each in (None, self.own[2])]
        return torch.tensor([index, *draws], dtype=torch.float64)


class Calling(data.Dataset):
    def __init__(self, function, size=12):
        self.function, self.size = function, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


class Buckets:
    """Shuffles its list in place, draws again for each batch, and refills one list."""

    def __init__(self):
        self.indices, self.rng = list(range(22)), np.random.default_rng()

    def __iter__(self):
        random.shuffle(self.indices)
        batch = []
        for index in self.indices:
            batch.append(index)
            if self.rng.random() + np.random.random() > 1.1 or len(batch) == 4:
                yield batch
                batch.clear()


def rows(batches):
    return [batch.tolist() for batch in batches]


def epochs(loader, how_many=2):
    return [rows(loader) for _ in range(how_many)]


def workers():
    return [each for each in psutil.Process().children() if "tracker" not in str(each.cmdline())]


@pytest.fixture(autouse=True)
def leaves_no_worker():
    before = workers()
    yield
    assert set(workers()) <= set(before)


@pytest.mark.parametrize(
    "arguments",
    [(), (5,), (None,), (5, False, None, None, 2, tuple, False, True), (1, None, None, [[3], [1]])],
)
def test_it_gives_what_torchs_loader_gives(arguments):
    samples = [{"x": np.arange(3) * n, "name": f"n{n}", "pair": (n, 0.5)} for n in range(12)]
    ours, theirs = (kind(samples, *arguments) for kind in (DataLoader, data.DataLoader))
    assert repr(list(ours)) == repr(list(theirs))
    assert (len(ours), ours.batch_size) == (len(theirs), theirs.batch_size)


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"num_workers": 3, "prefetch_factor": 1}])
@pytest.mark.parametrize("persistent", [False, True])
def test_the_workers_do_not_change_a_batch(options, persistent):
    expected = epochs(DataLoader(Noisy(), 2, True, seed=1))
    loader = DataLoader(Noisy(), 2, True, seed=1, persistent_workers=persistent, **options)
    assert epochs(loader) == expected
    first, second = torch.tensor(expected, dtype=torch.float64).flatten(1, 2)
    assert sorted(first[:, 0]) == list(range(22)) != first[:, 0].tolist() != second[:, 0].tolist()
    assert torch.cat([first, second])[:, 1:].unique().numel() == 2 * 22 * 7


def test_loading_leaves_the_process_as_it_was():
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        stored = shared_rng.bit_generator.state, dataset.own[0].getstate()
        handlers = [signal.getsignal(each) for each in signal.valid_signals()]
        flag = data._utils.signal_handling._SIGCHLD_handler_set
        return generators, torch.get_rng_state().tolist(), stored, handlers, flag

    dataset, frozen = Noisy(), gc.get_freeze_count()
    for num_workers in (0, 2):
        loader = DataLoader(dataset, 4, True, num_workers=num_workers)
        before = state()
        assert all(state() == before and gc.get_freeze_count() <= frozen for _ in loader)
        assert state() == before


def test_the_seed_is_given_or_drawn():
    def first_epoch(global_seed, **options):
        torch.manual_seed(global_seed)
        return rows(DataLoader(Noisy(), 4, True, **options))

    assert first_epoch(1) == first_epoch(1) != first_epoch(2)
    assert first_epoch(1, seed=-5) == first_epoch(2, seed=-5) != first_epoch(1, seed=2**64)
    one, same, other = (torch.Generator().manual_seed(seed) for seed in (7, 7, 8))
    assert first_epoch(1, generator=one) == first_epoch(2, generator=same)
    assert first_epoch(1, generator=other) != first_epoch(1, generator=one.manual_seed(7))
    assert rows(DataLoader(range(22), 4, True)) != rows(DataLoader(range(22), 4, True))


def test_ranks_share_an_order_but_no_draws():
    def epoch_of(rank, epoch):
        sampler = data.DistributedSampler(range(22), 2, rank)
        loader = DataLoader(Noisy(), 4, sampler=sampler, seed=0)
        loader.sampler.set_epoch(epoch)
        samples = torch.cat(list(loader))
        assert samples[:, 0].tolist() == list(sampler)
        return samples

    both = torch.cat([epoch_of(0, 0), epoch_of(1, 0), epoch_of(0, 1)])
    assert both[:, 1:].unique().numel() == 33 * 7


def test_a_samplers_own_generator_decides_its_order():
    def order(seed, own_seed):
        sampler = data.RandomSampler(range(22), generator=torch.Generator().manual_seed(own_seed))
        return epochs(DataLoader(range(22), 22, sampler=sampler, seed=seed))

    assert order(0, 0) == order(1, 0) != order(0, 1)
    assert order(0, 0)[0] != order(0, 0)[1]


ORDERS = {
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler(range(1, 23), 22)},
    "buckets": lambda: {"batch_sampler": Buckets()},
}


@pytest.mark.parametrize("order", ORDERS)
def test_it_resumes_anywhere_and_loads_nothing_again(order):
    loader = DataLoader(Noisy(), num_workers=2, **ORDERS[order]())
    whole, stops = [], []
    for epoch in range(3):
        batches = iter(loader)
        whole.append([])
        stops.append((epoch, 0, loader.state_dict()))
        for done, batch in enumerate(batches, 1):
            whole[-1].append(batch.tolist())
            stops.append((epoch, done, loader.state_dict()))
        stops.append((epoch + 1, 0, loader.state_dict()))
    for epoch, done, state in stops[:-1]:
        resumed = DataLoader(Noisy(), **ORDERS[order]())
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert resumed.state_dict() == state
        assert rows(resumed) == whole[epoch][done:]
        assert len(resumed.dataset.loaded) == sum(map(len, whole[epoch][done:]))
        assert epochs(resumed, 2 - epoch) == whole[epoch + 1 :]


def test_a_state_for_other_data_is_refused():
    state = DataLoader(range(10), 2).state_dict()
    with pytest.raises(UserError, match="samples=10, and it has 11"):
        DataLoader(range(11), 2).load_state_dict(state)
    with pytest.raises(UserError, match="batch_size=2, and it has 5"):
        DataLoader(range(10), 5).load_state_dict(state)


@pytest.mark.parametrize("persistent", [False, True])
def test_an_epoch_can_be_left_or_have_another_inside_it(persistent):
    expected = epochs(DataLoader(Noisy(), 4, True, seed=0), 3)
    loader = DataLoader(Noisy(), 4, True, seed=0, num_workers=1, persistent_workers=persistent)
    assert rows(islice(loader, 2)) == expected[0][:2]
    outer = iter(loader)
    assert rows(islice(outer, 2)) == expected[1][:2]
    assert rows(loader) == expected[2]
    assert rows(outer) == expected[1][2:]


def test_an_endless_sampler_is_drawn_from_as_needed():
    loader = DataLoader(range(9), None, sampler=InfiniteSampler(9), num_workers=1)
    assert list(islice(loader, 30)) == list(islice(InfiniteSampler(9), 30))


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_exception_surfaces_and_the_epoch_can_go_on(num_workers, raised, seen):
    def sample(index):
        if index == 1:
            raise raised("my own words")
        return index

    batches = iter(DataLoader(Calling(sample, 4), None, num_workers=num_workers))
    assert next(batches) == 0
    with pytest.raises(seen, match=r"my own words|raised StopIteration"):
        next(batches)
    assert list(batches) == [2, 3]


def test_a_batch_may_be_anything_that_can_be_sent():
    class Many(Calling):
        def __getitems__(self, indices):
            return None if 0 in indices else SimpleNamespace(x=torch.tensor(indices))

    loader = DataLoader(Many(None, 4), 2, collate_fn=lambda batch: batch, num_workers=1)
    first, second = loader
    assert first is None and second.x.tolist() == [2, 3]
    with pytest.raises(Exception, match=r"(?i)pickle|local object"):
        list(DataLoader(range(4), collate_fn=lambda batch: lambda: 0, num_workers=1))


def test_a_worker_sees_the_users_dataset_as_it_is_in_this_epoch():
    def start(number):
        data.get_worker_info().dataset.worker = number

    dataset = Calling(lambda index: 10 * dataset.epoch + dataset.worker, 2)
    loader = DataLoader(dataset, None, num_workers=2, worker_init_fn=start)
    for dataset.epoch in (1, 2):
        assert list(loader) == [10 * dataset.epoch, 10 * dataset.epoch + 1]


def test_workers_end_with_their_epoch_or_their_loader():
    before = workers()
    loader = DataLoader(range(9), num_workers=2)
    next(iter(loader))
    assert workers() == before
    loader = DataLoader(range(9), num_workers=2, persistent_workers=True)
    list(loader)
    kept = workers()
    next(batches := iter(loader))
    assert workers() == kept != before
    loader.close()
    assert workers() == before
    assert len(list(loader)) == 9
    del loader, batches
    assert workers() == before


def test_killed_workers_are_replaced(caplog):
    list(data.DataLoader(range(1), num_workers=1))  # which sets torch's SIGCHLD handler
    expected, before = epochs(DataLoader(Noisy(60), 2, True, seed=0)), workers()
    loader = DataLoader(Noisy(60), 2, True, seed=0, num_workers=2, persistent_workers=True)
    seen = []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 10:
            min(set(workers()) - set(before), key=lambda each: each.pid).kill()
    max(set(workers()) - set(before), key=lambda each: each.pid).kill()
    assert [seen, rows(loader)] == expected
    assert caplog.text.count("New workers go on from the same position.") == 2


def test_a_sample_that_kills_every_worker_ends_in_an_error():
    dataset = Calling(lambda index: os.kill(os.getpid(), signal.SIGKILL) if index == 3 else index)
    seen = []
    with pytest.raises(OutOfMemory, match=r"One worker alone.*num_workers=0"):
        seen.extend(DataLoader(dataset, None, num_workers=2))
    assert seen == [0, 1, 2][: len(seen)]


@pytest.mark.slow
def test_spawned_workers_give_the_same_and_an_open_epoch_exits_quietly():
    Path("main.py").write_text("""
import numpy as np, torch, leanloop
rng = np.random.default_rng()
class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.items, self.own = list(range(100)), torch.Generator()
    def __len__(self):
        return len(self.items)
    def __getitem__(self, index):
        return self.items[index] + rng.random() + torch.rand(()) + torch.rand(2, generator=self.own)
if __name__ == "__main__":
    packed = leanloop.pack(Noisy())
    here = leanloop.DataLoader(Noisy(), 4, True, seed=0)
    there = leanloop.DataLoader(packed, 4, True, seed=0, num_workers=1, multiprocessing_context="spawn")
    print(torch.equal(torch.cat(list(here)), torch.cat(list(there))))
    next(left_open := iter(leanloop.DataLoader(packed, num_workers=1)))
""")
    assert python("main.py") == "True\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and PSS")
def test_a_runs_guard_replaces_workers_that_leak():
    Path("main.py").write_text("""
import time, torch, leanloop
from leanloop.memory.tree import read_tree
class Leaky(torch.utils.data.Dataset):
    kept = []
    def __len__(self):
        return 150
    def __getitem__(self, index):
        self.kept.append(b"x" * 2**22)
        time.sleep(0.01)
        return index
train = leanloop.DataLoader(Leaky(), None, num_workers=1, persistent_workers=True)
other = leanloop.DataLoader(range(3), None, num_workers=1, persistent_workers=True)
next(iter(train))  # so these workers are older than the run
limit = read_tree().held + 300 * 2**20
with leanloop.Run("run", memory_limit=limit, report=False) as run:
    for epoch in run.epochs(2):
        for loader in (other, train):
            assert list(run.steps(loader)) == list(range(len(loader)))
assert list(other) == [0, 1, 2]
""")
    assert "neared the limit. New workers went on" in python("main.py")
    assert json.loads(Path("run/summary.json").read_text())["status"] == "finished"


@pytest.mark.parametrize("stop_at", [2, 5, 11, 14])
def test_a_run_resumes_loaders_that_it_leaves_early_or_loops_over_twice(stop_at):
    def train(folder, seen, stop_at=None):
        torch.manual_seed(0)
        short, full = DataLoader(Noisy(), 4, True), DataLoader(Noisy(), 4, True)
        with Run(folder, report=False) as run:
            run.restore(model=torch.nn.Linear(1, 1))
            for _ in run.epochs(3):
                for loader in (short, full):
                    for batch in run.steps(loader):
                        seen.append([batch.tolist(), rows(islice(loader, 1))])
                        if len(seen) == stop_at:
                            signal.raise_signal(signal.SIGTERM)
                        if loader is short and len(seen) % 9 == 3:
                            break
        return seen

    with pytest.raises(SystemExit, match="75"):
        train("cut", seen := [], stop_at)
    assert train("cut", seen) == train("whole", [])
