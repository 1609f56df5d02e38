"""An IterableDataset in leanloop.DataLoader and in the trainer."""

import json
import os
from itertools import islice
from pathlib import Path

import psutil
import pytest
import streams
import torch
import verbs
from running import EXACT, Result, command, put_text, run_ranks
from torch.utils.data import IterableDataset, get_worker_info

import leanloop
from leanloop.data.source import Machine
from leanloop.data.streams.numbered import Numbered


def loader_of(stream, workers, **options):
    return leanloop.DataLoader(stream, 3, num_workers=workers, seed=0, **options)


def flat(batches):
    return [each for batch in batches for each in batch.tolist()]


def hugging_face():
    import datasets

    numbers = datasets.Dataset.from_dict({"n": range(23)})
    return numbers.to_iterable_dataset(num_shards=4)


def only_n(samples):
    return torch.tensor([each["n"] for each in samples])


KINDS = {"plain": streams.Numbers, "by worker": streams.ByWorker, "stateful": streams.Stateful}
KINDS |= {
    "in place": streams.InPlace,
    "own generator": streams.ByShard,
    "hugging face": hugging_face,
}
KINDS["hugging face, shuffled"] = lambda: hugging_face().shuffle(seed=1, buffer_size=8)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_comes_once_and_a_resumed_loader_goes_on_exactly(kind, workers):
    def new():
        return loader_of(KINDS[kind](), workers, collate_fn=only_n if "hugging" in kind else None)

    whole = new()
    first, second = flat(whole), flat(whole)
    assert sorted(first) == sorted(second) == list(range(23))
    assert (first != second) == (kind not in ("stateful", "hugging face"))
    cut, resumed = new(), new()
    before = flat(islice(cut, 3))
    torch.save(cut.state_dict(), "state.pt")
    resumed.load_state_dict(torch.load("state.pt"))
    assert (before + flat(resumed), flat(resumed)) == (first, second)
    cut.close()
    if kind == "stateful":
        assert "9" in Path("starts").read_text().split()


def test_only_a_stream_that_divides_itself_needs_the_same_workers_to_resume():
    def resumed(stream):
        before = flat(islice(cut := loader_of(stream, 2), 3))
        (other := loader_of(stream, 0)).load_state_dict(cut.state_dict())
        cut.close()
        return before + flat(other)

    assert resumed(streams.Numbers()) == flat(loader_of(streams.Numbers(), 0))
    with pytest.raises(ValueError, match="divided among 2 workers"):
        resumed(streams.ByWorker())


def test_a_stream_that_worker_init_fn_divides_and_one_that_makes_its_samples():
    class Span(IterableDataset):
        numbers = range(10)

        def __iter__(self):
            return iter(self.numbers)

    class Noise(IterableDataset):
        def __iter__(self):
            return (torch.rand(()) for _ in range(12 // get_worker_info().num_workers))

    def divide(number):
        info = get_worker_info()
        info.dataset.numbers = range(number, 10, info.num_workers)

    assert sorted(flat(loader_of(Span(), 2, worker_init_fn=divide))) == list(range(10))
    assert len(set(flat(loader_of(Noise(), 2)))) == 12


def test_a_killed_worker_is_replaced_at_its_place():
    others = psutil.Process().children()
    batches = iter(loader_of(streams.ByWorker(60), 2))
    before = flat(islice(batches, 3))
    max(set(psutil.Process().children()) - set(others), key=lambda each: each.pid).kill()
    assert before + flat(batches) == flat(loader_of(streams.ByWorker(60), 2))


@pytest.mark.slow
def test_ranks_share_no_sample_and_uneven_ones_end_together():
    script = """
        import json, torch, leanloop, streams
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(rank := torch.distributed.get_rank())
        seen = []
        for stream, workers in [(streams.Numbers(24), 0), (streams.ByWorker(24), 2), (streams.ByRank(), 1)]:
            seen.append([])
            for batch in leanloop.DataLoader(stream, 3, num_workers=workers):
                torch.distributed.all_reduce(torch.ones(1))
                seen[-1] += batch.tolist()
        with open(f"{rank}.json", "w") as file:
            json.dump(seen, file)
    """
    put_text("script.py", script)
    run_ranks(script="script.py")
    plain, by_worker, by_rank = zip(
        *(json.loads(Path(f"{n}.json").read_text()) for n in (0, 1)), strict=True
    )
    assert sorted(plain[0] + plain[1]) == sorted(by_worker[0] + by_worker[1]) == list(range(24))
    assert by_rank == (list(range(9)), list(range(100, 107)))


def test_a_numbered_stream_is_the_same_in_any_order_and_from_its_bookmark():
    def new(stream):
        return Numbered(stream, "it", 0, Machine(), is_endless=True)

    numbered = new(streams.Numbers(5))
    samples = [numbered[n] for n in range(15)]
    assert all(sorted(samples[n : n + 5]) == list(range(5)) for n in (0, 5, 10))
    assert [numbered[n] for n in (12, 3, 7)] == [samples[n] for n in (12, 3, 7)]
    (stateful := new(streams.Stateful(5)))[7]
    (resumed := new(streams.Stateful(5))).bookmark = stateful.mark()
    os.remove("starts")
    assert resumed[8] == 3 and Path("starts").read_text() == "3\n"


def with_streams(train, val, *overrides):
    entries = [f"++data.datasets.train={{_target_:streams.{train}}}"]
    entries += [f"++data.datasets.val={{_target_:streams.{val}}}"]
    return [*EXACT, "model=densenet_small", "loader.batch_size=4", *entries, *overrides]


@pytest.mark.slow
def test_the_trainer_resumes_a_stream_exactly_with_other_workers():
    words = with_streams(
        "colours", "colours,count:9,first:500", "trainer.epochs=2", "data.image_size=32"
    )
    whole = verbs.command("train", "whole", *words, "loader.num_workers=0")
    assert (whole.summary["steps"], whole.summary["val_samples"]) == (20, 9)
    command("train", "cut", *words, "trainer.stop_after=13", "loader.num_workers=2", status=75)
    assert command("train", "cut", *words, "loader.num_workers=0").weights == whole.weights


@pytest.mark.slow
def test_the_trainer_takes_ranks_of_uneven_streams():
    words = with_streams(
        "uneven_colours", "uneven_colours,first:500", "trainer.epochs=2", "data.image_size=32"
    )
    run_ranks("train", *words, "run_dir=run")
    summary = Result(Path("run"), "").summary
    assert (summary["steps"], summary["val_samples"], summary["val_skipped"]) == (8, 30, 0)
