"""`leanloop.Run` around loops that are written as people write them."""

import gc
import logging
import os
import random
import shutil
import signal
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from running import ROOT, read_rows
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from tqdm import tqdm

import leanloop
from leanloop.store.files import read_json


class Noisy(Dataset):
    def __init__(self, length=20):
        self.length, self.rng = length, np.random.default_rng(1)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        noise = [random.random(), np.random.rand(), self.rng.random()]
        return torch.tensor(noise, dtype=torch.float32) + torch.rand(3) + index / 10, index % 2


class Flowing(IterableDataset):
    def __iter__(self):
        dataset = Noisy()
        return (dataset[n] for n in random.sample(range(20), 20))


class Counting:
    """A loader with a state of its own, which must spare it any replay."""

    def __init__(self):
        self.state, self.made = {"epoch": 0, "batch": 0}, 0

    def __iter__(self):
        while self.state["batch"] < 5:
            self.state["batch"] += 1
            self.made += 1
            value = self.state["epoch"] + self.state["batch"] / 10
            yield torch.full((4, 3), value), torch.tensor([0, 1, 0, 1])
        self.state = {"epoch": self.state["epoch"] + 1, "batch": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Noisy(), 4, True, num_workers=1, persistent_workers=True),
    "generator": lambda: DataLoader(Noisy(), 4, True, generator=torch.Generator().manual_seed(3)),
    "weighted": lambda: DataLoader(Noisy(), 4, sampler=WeightedRandomSampler([1, 2] * 10, 20)),
    "iterable": lambda: DataLoader(Flowing(), 4),
    "list": lambda: list(DataLoader(Noisy(), 4)),
    "stateful": Counting,
    "leanloop": lambda: leanloop.DataLoader(Noisy(), 4, shuffle=True, num_workers=1),
}


class Untouched:
    """What the script does without leanloop."""

    epochs, steps = range, iter

    def restore(self, **objects):
        pass


class Script:
    """A loop whose `stop_at`-th batch gets a SIGTERM. Subclasses vary the epoch."""

    def __init__(self, make_loader=LOADERS["shuffled"], stop_at=None):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(5)
        self.make_loader, self.loader = make_loader, make_loader()
        self.stop_at, self.seen = stop_at, 0
        self.model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.7)

    def train(self, run_dir="run", epochs=3, **options):
        run = (
            leanloop.Run(run_dir, report=False, **options) if run_dir else nullcontext(Untouched())
        )
        with run as self.run:
            self.run.restore(model=self.model, optimizer=self.optimizer, scheduler=self.scheduler)
            self.loop(epochs)
        return [*(p.tolist() for p in self.model.parameters()), torch.rand(1).item()]

    def loop(self, epochs):
        for _ in self.run.epochs(epochs):
            self.epoch()

    def epoch(self):
        for batch in self.run.steps(self.loader):
            loss = self.step(batch)
        self.scheduler.step()
        assert loss > 0  # a resumed pass that gave no batch would leave it undefined

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.backward(batch)
        self.optimizer.step()
        return loss

    def backward(self, batch):
        self.seen += 1
        if self.seen == self.stop_at:
            signal.raise_signal(signal.SIGTERM)
        loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        loss.backward()
        return loss


class SetsUpEachEpoch(Script):
    def epoch(self):
        if self.optimizer.state:
            self.scheduler.step()
        subset = torch.utils.data.Subset(Noisy(), torch.randperm(20)[:16].tolist())
        for batch in self.run.steps(DataLoader(subset, 4, shuffle=True)):
            self.step(batch)


class Accumulates(Script):
    def epoch(self):
        for number, batch in enumerate(self.run.steps(self.loader)):
            self.backward(batch)
            if getattr(self.run, "batch", number) in (1, 3, 4):
                self.optimizer.step()
                self.optimizer.zero_grad()


class HasTwoLoaders(Script):
    def loop(self, epochs):
        loaders = LOADERS["generator"](), Counting()
        for _ in self.run.epochs(epochs):
            for loader in loaders:
                for batch in self.run.steps(loader):
                    self.step(batch)
                self.scheduler.step()


class CountsItsOwnEpochs(Script):
    def loop(self, epochs):
        for _ in range(epochs):
            for batch in self.run.steps(self.loader):
                self.step(batch)
            self.scheduler.step()


class CountsSteps(Script):
    def loop(self, epochs):
        endless = (batch for _ in range(epochs) for batch in self.loader)
        for batch in self.run.steps(endless):
            self.step(batch)


class ShowsABar(Script):
    def epoch(self):
        self.counting = getattr(self, "counting", None) or Counting()
        for batch in self.run.steps(tqdm(self.counting, disable=True)):
            self.step(batch)


class ZipsLoaders(Script):
    def loop(self, epochs):
        loaders = leanloop.DataLoader(Noisy(), 4, True), leanloop.DataLoader(Noisy(24), 4, True)
        for _ in self.run.epochs(epochs):
            for batches in self.run.steps(zip(*loaders, strict=False)):
                self.step([*map(torch.cat, zip(*batches, strict=True))])


class KeepsItsOwnState(Script):
    def loop(self, epochs):
        loader, rng, sums = (
            LOADERS["generator"](),
            np.random.default_rng(2),
            {"seen": np.float64(0)},
        )
        self.run.restore(order=loader.generator, rng=rng, sums=sums)
        self.model[0].requires_grad_(False)
        for epoch in self.run.epochs(epochs):
            for number, (inputs, labels) in self.run.steps(enumerate(loader)):
                sums["seen"] += number
                self.step((inputs * rng.random() + sums["seen"] / 100, labels))
            if epoch == 0:
                self.model.requires_grad_(True)


class StopsEarly(Script):
    def loop(self, epochs):
        for epoch in self.run.epochs(epochs):
            self.epoch()
            if epoch == 1:
                break


def stop(script, *arguments, **options):
    with pytest.raises(SystemExit) as exit:
        script.train(*arguments, **options)
    assert exit.value.code == 75
    # torch waits 5 s for each persistent worker that the garbage collector frees.
    getattr(script.loader, "__dict__", {}).pop("_iterator", None)


@pytest.mark.parametrize("kind", LOADERS)
def test_any_loader_ends_on_the_untouched_scripts_bits(kind):
    expected = Script(LOADERS[kind]).train(None)
    for stop_at in (7, 3):  # in the second epoch, and then at its last batch
        stop(Script(LOADERS[kind], stop_at))
    resumed = Script(LOADERS[kind])
    assert resumed.train() == expected
    assert resumed.seen == 5
    assert kind != "stateful" or resumed.loader.made == 5


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    "script",
    [
        SetsUpEachEpoch,
        Accumulates,
        HasTwoLoaders,
        CountsItsOwnEpochs,
        CountsSteps,
        ShowsABar,
        ZipsLoaders,
        KeepsItsOwnState,
        StopsEarly,
    ],
)
def test_any_shape_of_loop_ends_on_the_untouched_scripts_bits(script):
    expected = script().train(None)
    for stop_at in (3, 4, 1):
        stop(script(stop_at=stop_at))
    assert script().train() == expected


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("script", [Script, CountsItsOwnEpochs, StopsEarly])
def test_a_finished_run_gives_its_weights_and_may_be_extended(script):
    weights = script().train(epochs=2)[:-1]
    again = script()
    assert (again.train(epochs=2)[:-1], again.seen) == (weights, 0)
    assert script().train(epochs=4)[:-1] == script().train(None, epochs=4)[:-1]


@pytest.mark.parametrize("is_after_the_work", [True, False])
def test_a_step_that_ends_in_break_counts_if_it_has_trained(is_after_the_work):
    def loop(epochs):
        while script.run.step < 7:
            for batch in script.run.steps(script.loader):
                if script.run.step == 7:
                    break
                script.step(batch)
                if is_after_the_work and script.run.step == 6:
                    break

    for expected in (7, 0):
        script = Script()
        script.loop = loop
        script.train()
        assert (script.run.step, script.seen) == (7, expected)


def test_a_signal_outside_the_steps_is_not_lost():
    def evaluating_epoch():
        Script.epoch(script)
        for _ in script.run.steps(range(9)):
            signal.raise_signal(signal.SIGTERM)

    def failing_epoch():
        Script.epoch(script)
        signal.raise_signal(signal.SIGTERM)
        raise RuntimeError("DataLoader worker exited unexpectedly")

    for epoch, steps in ((evaluating_epoch, 6), (failing_epoch, 5)):
        script = Script()
        script.epoch = epoch
        stop(script, epoch.__name__)
        assert script.run.step == steps
    stop(StopsEarly(stop_at=10))


def test_a_validation_loader_with_persistent_workers_draws_its_seed_once():
    def train(run_dir, stop_at=None):
        def epoch():
            Script.epoch(script)
            assert len(list(validation)) == 2

        script = Script(stop_at=stop_at)
        script.epoch = epoch
        validation = DataLoader(Noisy(8), 4, num_workers=1, persistent_workers=True)
        try:
            return script.train(run_dir)
        finally:
            validation._iterator = None

    expected = train(None)
    for stop_at in (2, 5):  # before its first pass, and after it
        with pytest.raises(SystemExit):
            train("run", stop_at)
    assert train("run") == expected


def test_a_crash_resumes_from_the_last_periodic_checkpoint():
    script = Script()
    script.step = lambda batch: 1 / (script.seen - 8) and Script.step(script, batch)
    with pytest.raises(ZeroDivisionError):
        script.train(checkpoint_every=3, log_every=1)
    assert read_json(Path("run/summary.json"))["status"] == "failed"
    resumed = Script()
    assert resumed.train(log_every=1) == Script().train(None)
    assert resumed.seen == 9
    assert [row["step"] for row in read_rows(Path("run/metrics.jsonl"))] == [*range(1, 16)]


def test_a_run_that_saves_nothing_starts_over():
    for _ in range(2):
        with leanloop.Run("run", report=False) as run:
            assert [n for _ in run.epochs(2) for n in run.steps("ab")] == [*"abab"]


def test_what_cannot_resume_exactly_is_refused():
    stop(Script(stop_at=7))
    with pytest.raises(ValueError, match="had 5 batches and has 6"):
        Script(lambda: DataLoader(Noisy(24), 4)).train()
    script = Script()
    with pytest.raises(ValueError, match="optimizer, scheduler"), leanloop.Run("run") as run:
        run.restore(model=script.model)
        next(run.steps(script.loader))
    assert Script().train() == Script().train(None)


def test_an_optimizer_that_would_lose_its_state_is_refused():
    script = Script()
    with pytest.raises(ValueError, match=r"run\.restore"), leanloop.Run(report=False) as run:
        run.restore(model=script.model)
        for batch in run.steps(script.loader):
            script.step(batch)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="memory_limit: give a unit"):
        leanloop.Run(memory_limit=8)
    with pytest.raises(ValueError, match="inside the `with`"):
        leanloop.Run().restore(model=nn.Linear(1, 1))
    with leanloop.Run(report=False) as run:
        for _ in run.steps("a"):
            with pytest.raises(ValueError, match="at once"):
                next(run.steps("b"))
        with pytest.raises(ValueError, match="higher_is_better=True"):
            run.validated({"oddness": 1})


def test_scores_and_values_reach_the_files_and_the_loggers():
    class Recorder:
        def __init__(self, run_dir):
            rows.append(run_dir.name)

        def log_metrics(self, metrics, step):
            rows.append((step, metrics.get("train/loss"), metrics.get("val/accuracy")))

    model, rows = nn.Linear(1, 1), []
    with leanloop.Run("run", loggers=[Recorder]) as run:
        run.restore(model=model)
        for epoch in run.epochs(3):
            for batch in run.steps([torch.ones(2)]):
                nn.init.constant_(model.bias, epoch)
                run.log(loss=batch.sum() + epoch)
            run.validated({"epoch": epoch, "accuracy": torch.tensor([0.25, 0.75, 0.5])[epoch]})
    assert rows[:3] == ["run", (1, 2.0, None), (1, None, 0.25)]
    assert torch.load("run/checkpoints/best.pt")["model"]["bias"] == 1
    summary = read_json(Path("run/summary.json"))
    assert (summary["status"], summary["best_step"], summary["val_accuracy"]) == (
        "finished",
        2,
        0.75,
    )
    assert "0.75" in Path("run/report.html").read_text()


def test_a_run_leaves_the_process_as_it_found_it():
    def state():
        log = logging.getLogger("leanloop")
        return (
            [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
            (sys.stdout, sys.stderr, [*log.handlers], log.propagate, log.level),
            (dict(os.environ), torch.get_num_threads(), gc.get_freeze_count(), [*gc.callbacks]),
            len(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks),
        )

    Script().train(None)
    before, threads = state(), set(threading.enumerate())
    stop(Script(LOADERS["workers"], stop_at=2))
    assert state() == before
    Script().train()
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
    assert (state(), set(threading.enumerate()) - threads) == (before, set())


def test_the_two_kinds_of_run_do_not_open_each_other():
    with pytest.raises(ValueError, match="leanloop train"):
        Script().train(shutil.copytree(ROOT / "tests/stored/v2", "theirs"))
    Script().train()
    with pytest.raises(ValueError, match="own loop"):
        leanloop.load_model("run")
