"""leanloop.train and leanloop.load_model, in a script, a thread and a notebook."""

import logging
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import matplotlib
import own
import pytest
import torch
from jobs import weights_digest
from PIL import Image
from running import command, put_text, python, settings

import leanloop
from leanloop.system.errors import OutOfMemory


def process_state():
    loggers = (logging.getLogger(), logging.getLogger("leanloop"))
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        [(log.level, list(log.handlers), list(log.filters), log.propagate) for log in loggers],
        (sys.stdout, sys.stderr, torch.get_num_threads(), random.getstate()),
        torch.get_rng_state().tolist(),
        matplotlib.rcParams["font.size"],
    )


@pytest.mark.slow
def test_calls_match_the_command_and_leave_the_process_as_it_was(photos, reference):
    import leanloop.api  # importing a library may add to the logging

    def train(name, *overrides):
        return leanloop.train(
            leanloop.load_config(*settings(photos, *overrides), f"run_dir={name}")
        )

    matplotlib.rcdefaults()
    before = process_state()
    assert train("run", "trainer.stop_after=5").summary["status"] == "interrupted"
    result = train("run", "trainer.report=true")
    with ThreadPoolExecutor() as threads:
        others = list(threads.map(train, ["first", "second"]))
    with pytest.raises(ValueError, match="cannot resume"):
        train("run", "seed=1")
    trained = leanloop.load_model(result.run_dir)
    assert process_state() == before
    assert {weights_digest(each.run_dir) for each in (result, *others)} == {reference.weights}
    assert result.summary["val_accuracy"] == reference.summary["val_accuracy"]
    assert "Resuming at step 5" in (result.run_dir / "train.log").read_text()

    files = sorted(photos.glob("test/*/*"))
    command("predict", "out", "checkpoint=run", f"data.root={photos / 'test'}")
    with open("out/predictions.csv") as file:
        expected = [line.split(",")[1] for line in file][1:]
    assert trained.predict(files) == trained.predict(map(Image.open, files)) == expected
    assert trained.predict(str(files[0])) == expected[:1]
    with pytest.raises(ValueError, match="web page"):
        trained.predict(photos / "train/red/3.jpg")


def test_objects_are_trained_in_place_and_load_again():
    cfg, model = leanloop.load_config(*own.QUICK, "optimizer.lr=0.01"), own.Net(3)
    cfg.trainer.epochs = 5
    datasets = {"train": own.Colours(), "val": own.Colours()}
    result = leanloop.train(cfg, model, datasets)
    saved = torch.load(result.run_dir / "checkpoints/last.pt")["model"]
    torch.testing.assert_close(dict(model.state_dict()), saved)

    again = own.Net(3)
    leanloop.train(cfg.replace({"run_dir": str(result.run_dir)}), again, datasets)
    torch.testing.assert_close(dict(again.state_dict()), saved)

    green = Image.new("RGB", (8, 8), (50, 180, 50))
    trained = leanloop.load_model(result.run_dir)
    assert trained.classes == own.NAMES and trained.model is not model
    with pytest.raises(ValueError, match="transform="):
        trained.predict(green)
    copy = result.run_dir.rename("copy")
    with pytest.raises(ValueError, match="model="):
        leanloop.load_model(copy)
    to_tensor = own.transforms.ToTensor()
    assert leanloop.load_model(copy, model=own.Net(3), transform=to_tensor).predict(green) == [
        "green"
    ]


def test_given_parts_get_the_defaults_that_named_ones_get():
    cfg = leanloop.load_config(*own.QUICK, "data.resize_arrays=false", "trainer.epochs=1")
    result = leanloop.train(cfg, own.Net(3), {"train": own.Colours(named=False)})
    assert leanloop.load_config(f"resume={result.run_dir}").optimizer.head_lr_factor == 1
    trained = leanloop.load_model(result.run_dir, transform=own.transforms.ToTensor())
    assert trained.classes == ["0", "1", "2"]
    for images, said in (
        ([torch.zeros(3)], "paths and PIL"),
        ([Image.new("RGB", (n, n)) for n in (8, 9)], "sizes"),
    ):
        with pytest.raises(ValueError, match=said):
            trained.predict(images)


@pytest.mark.slow
def test_a_run_that_starts_over_gets_the_first_weights_again():
    class ShortOnce(own.Net):
        calls = 0

        def forward(self, x):
            self.calls += not x.is_meta and self.training
            if self.calls == 3 and self.is_short:
                self.calls += 1
                raise OutOfMemory("No room.", "step")
            return super().forward(x)

    digests = set()
    for is_short in (False, True):
        torch.manual_seed(0)
        model = ShortOnce(3)
        model.is_short = is_short
        cfg = leanloop.load_config(*own.settings("memory.keep_freed=true"))
        result = leanloop.train(cfg, model)
        assert bool(result.summary["fitted"]) == is_short
        digests.add(weights_digest(result.run_dir))
    assert len(digests) == 1


@pytest.mark.slow
def test_a_signal_saves_and_then_reaches_the_scripts_handler():
    put_text("script.py", """
        import os, signal, leanloop, own
        class Signals(own.Colours):
            def __getitem__(self, index):
                if os.path.exists("run/checkpoints/last.pt") and not hasattr(self, "sent"):
                    self.sent = signal.raise_signal(signal.SIGTERM)
                return super().__getitem__(index)
        signal.signal(signal.SIGTERM, lambda *_: print("My handler"))
        cfg = leanloop.load_config(*own.settings("run_dir=run"))
        print(leanloop.train(cfg, datasets={"train": Signals()}).summary["status"])
    """)  # fmt: skip
    assert python("script.py").endswith("My handler\ninterrupted\n")


@contextmanager
def notebook():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()

    def cell(code, interrupt_at=None):
        shown = []

        def show(message):
            shown.append(text := message["content"].get("text", ""))
            if interrupt_at and interrupt_at in text and "".join(shown).count(interrupt_at) == 1:
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=show, timeout=120)["content"]
        return reply.get("ename"), "".join(shown) + reply.get("evalue", "")

    try:
        yield cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_notebook_trains_twice_and_survives_an_interrupt(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    with notebook() as cell:
        error, shown = cell("""
import leanloop, own, torch
from PIL import Image
class Mine(own.Colours): pass
datasets = {"train": Mine("pil"), "val": Mine("pil")}
def train(*overrides):
    cfg = leanloop.load_config(*own.QUICK, "loader.num_workers=2", "optimizer.lr=0.01", *overrides)
    return leanloop.train(cfg, own.Net(3), datasets)
torch.manual_seed(0)
first, second = train(), train("trainer.epochs=6")
trained = leanloop.load_model(second.run_dir, transform=lambda image: image)
print(trained.predict([Image.new("RGB", (9, 9), (50, 50, 180))]))
""")
        assert not error, shown
        assert shown.count("Run directory") == 2 and "['blue']" in shown
        endless = 'train("run_dir=long", "trainer.max_steps=100000", "trainer.eval_every=100")'
        error, shown = cell(endless, interrupt_at="Step 100 of")
        assert error == "KeyboardInterrupt" and "call leanloop.train again" in shown
        error, shown = cell(
            'print(train("run_dir=long", "trainer.max_steps=400").summary["status"])'
        )
        assert not error and "Resuming" in shown and "finished" in shown

        own_loop = """
with leanloop.Run("mine", report=False) as run:
    run.restore(model=torch.nn.Linear(1, 1))
    for number in run.steps(range(10**6)):
        print(f"At {number}.", flush=True), __import__("time").sleep(0.01)
"""
        error, shown = cell(own_loop, interrupt_at="At 2.")
        assert error == "SystemExit" and "Saved a checkpoint" in shown
        error, shown = cell(own_loop + "        break")
        assert not error and "Resuming" in shown and "At 2." not in shown
