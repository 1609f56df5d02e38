"""The callbacks, inside the real trainers."""

import json
import logging
import os
import re
import signal
import threading
from pathlib import Path

import callback_scripts
import pytest
import torch
from callback_scripts import MIB, STEPS
from running import exhaustive, free_port, python, read_rows

from leanloop import UserError

pytestmark = pytest.mark.slow  # importing either framework takes seconds


@pytest.fixture(params=["lightning", "huggingface"])
def train(request):
    pytest.importorskip({"huggingface": "transformers"}.get(request.param, request.param))
    return getattr(callback_scripts, request.param)


def quick():
    return {"report": False, "log_every": 5}


def summary():
    return json.loads(Path("run/summary.json").read_text())


def process_state():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    return handlers, set(threading.enumerate()), list(logging.getLogger("leanloop").handlers)


def test_it_logs_changes_no_weight_and_runs_again_in_its_folder(train):
    plain, _ = train(None, steps=12)
    before = process_state()
    for _ in range(2):
        torch.testing.assert_close(train(quick, steps=12)[0], plain, rtol=0, atol=0)
        rows = [(row["stage"], row["step"]) for row in read_rows(Path("run/memory.jsonl"))]
        assert rows == [("start", 0), ("train", 1), ("train", 5), ("train", 10), ("end", 12)]
        assert (summary()["status"], summary()["steps"]) == ("finished", 12)
        assert process_state() == before


@pytest.mark.parametrize(
    ("error", "status"), [(ValueError("mine"), "failed"), (MemoryError(), "out_of_memory")]
)
def test_an_error_passes_through_and_leaves_nothing_behind(train, error, status):
    def fail(net):
        raise error

    train(None, steps=1)
    before = process_state()
    with pytest.raises(type(error)) as raised:
        train(quick, fail)
    assert (raised.value, summary()["status"], process_state()) == (error, status, before)


def test_lightning_still_handles_sigterm():
    exceptions = pytest.importorskip("lightning.pytorch.utilities.exceptions")
    with pytest.raises(exceptions.SIGTERMException):
        callback_scripts.lightning(quick, lambda net: signal.raise_signal(signal.SIGTERM))
    assert summary()["status"] == "interrupted"


def test_a_report_is_written():
    pytest.importorskip("lightning")
    callback_scripts.lightning(dict, steps=3)
    assert "<img" in Path("run/report.html").read_text()


def test_a_bad_limit_is_refused_before_training(train):
    with pytest.raises(UserError, match="memory_limit"):
        train(lambda: {"memory_limit": 8})


def test_pytorch_lightning_gets_a_callback_of_its_own_kind():
    pytest.importorskip("pytorch_lightning")
    code = "import pytorch_lightning as pl, leanloop.callbacks.lightning as ours"
    python("-c", f"{code}; assert issubclass(ours.MemoryCallback, pl.Callback)")


def resume_from(output):
    return re.search(r"To resume: call trainer.*='(.*)'\)", output)[1]


def test_a_leak_is_named_and_saved_and_the_trainer_goes_on_from_there(train):
    output = python(callback_scripts.__file__, train.__name__, 1, status=3)
    stopped = summary()
    assert stopped["status"] == "out_of_memory"
    assert stopped["findings"][0]["culprit"].endswith("history"), output
    assert stopped["peak_bytes"] < read_rows(Path("run/memory.jsonl"))[0]["limit_bytes"]

    batches = []
    weights, steps = train(quick, batches.append, resume_from(output))
    assert (steps, len(batches)) == (STEPS, 2 * (STEPS - stopped["steps"]))
    assert stopped["steps"] in [row["step"] for row in read_rows(Path("run/memory.jsonl"))]
    if train is callback_scripts.huggingface:  # Lightning does not restore the random state
        torch.testing.assert_close(weights, train(None)[0], rtol=0, atol=0)


@pytest.mark.parametrize("framework", ["lightning", exhaustive("huggingface")])
def test_all_ranks_stop_together_and_each_is_counted_once(framework):
    pytest.importorskip({"huggingface": "transformers"}.get(framework, framework))
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={address['MASTER_PORT']}")
    launcher = [] if framework == "lightning" else torchrun  # Lightning starts its own ranks
    script = callback_scripts.__file__, framework, 2
    output = python(*launcher, *script, status=None, env=os.environ | address)
    assert (summary()["status"], summary()["ranks"]) == ("out_of_memory", 2), output
    assert output.count("is too near memory_limit") == 2, output
    assert Path(resume_from(output)).exists()
    assert 200 * MIB < summary()["steps"] * 8 * MIB < 400 * MIB
