"""`leanloop.Run` in real processes: the manual's script, signals, leaks and ranks."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from jobs import Job
from running import ROOT, Result, free_port, put_text, python, run_ranks

from leanloop.store.files import read_json

SAVE = '    torch.save(model.state_dict(), "weights.pt")\n'


def plain_script():
    """With workers, which a scheduler's signal kills as well."""
    text = (ROOT / "examples/plain.py").read_text()
    return text.replace("shuffle=True", "shuffle=True, num_workers=2")


def with_the_manuals_edit(text, in_each_step=""):
    set_up, loop = re.split(r"(?m)^(?=    for epoch in)", text)
    text = set_up + textwrap.indent(loop, "    ")
    diff = re.search(r"```diff\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)[1]
    assert len(re.findall(r"(?m)^\+", diff)) <= 6
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text.replace("run.log(loss=loss)", f"run.log(loss=loss); {in_each_step}")


@pytest.mark.slow
def test_the_manuals_script_survives_a_signal_to_its_whole_group():
    put_text("plain.py", plain_script() + SAVE)
    assert Job(script="plain.py").wait() == 0
    expected = torch.load("weights.pt")

    pause = "run.step == 24 and (open('here', 'w'), __import__('time').sleep(2))"
    put_text("mine.py", with_the_manuals_edit(plain_script(), pause) + SAVE)
    job = Job(script="mine.py")
    assert job.wait_for(Path("here").exists), job.output
    job.signal(signal.SIGTERM, group=True)
    assert job.wait() == 75, job.output
    assert "Traceback" not in job.output
    assert torch.load("outputs/mine/checkpoints/last.pt")["step"] == 25

    os.remove("weights.pt")
    job = Job(script="mine.py")
    assert job.wait() == 0, job.output
    torch.testing.assert_close(torch.load("weights.pt"), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_leak_is_named_and_saved_before_the_limit_without_hydra():
    text = with_the_manuals_edit(plain_script(), "history.append(torch.ones(2**19))")
    text = text.replace('"8GiB"', '"800MiB"').replace("epochs(6)", "epochs(60)")
    start = "import sys\nsys.modules['hydra'] = sys.modules['omegaconf'] = None\nhistory = []\n"
    put_text("leaky.py", start + text.replace("6 * len", "60 * len"))
    output = python("leaky.py", status=3)
    summary = read_json(Path("outputs/mine/summary.json"))
    assert summary["status"] == "out_of_memory"
    assert summary["findings"][0]["culprit"] == "history"
    assert torch.load("outputs/mine/checkpoints/last.pt")["step"] == summary["steps"] > 0
    assert "memory_limit=800MiB" in output
    assert not re.search(r"\b(loader|memory|trainer|data)\.\w+=|Traceback", output)


def test_a_forked_child_can_still_be_terminated():
    put_text("pool.py", """
        import multiprocessing, time, leanloop
        with leanloop.Run(report=False) as run:
            for _ in run.steps("a"):
                context = multiprocessing.get_context("fork")
                started = context.Event()
                child = context.Process(target=lambda: (started.set(), time.sleep(600)))
                child.start(), started.wait(), child.terminate(), child.join()
        assert child.exitcode == -15
    """)  # fmt: skip
    job = Job(script="pool.py")
    assert job.wait() == 0, job.output


RANKS = """
import contextlib, os, signal, sys, torch, leanloop
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler
sys.path.insert(0, {examples!r})
from plain import Net, Stripes, random

mode, rank = sys.argv[1], int(os.environ["RANK"])
class Untouched:
    epochs, steps, restore, validated = range, iter, dict, dict
with contextlib.nullcontext(Untouched) if mode == "untouched" else leanloop.Run("run") as run:
    distributed.init_process_group("gloo")
    random.seed(rank), torch.manual_seed(rank)
    sampler, model = DistributedSampler(Stripes("train")), nn.parallel.DistributedDataParallel(Net(3))
    loader = DataLoader(Stripes("train"), 32, sampler=sampler, num_workers=1)
    optimizer = torch.optim.Adam(model.parameters())
    run.restore(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        sampler.set_epoch(epoch)
        for images, labels in run.steps(loader):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(images), labels)).backward()
            optimizer.step()
            if mode == "stopped" and rank == 1 and run.step == 6:
                signal.raise_signal(signal.SIGTERM)
        if rank == 0:
            run.validated({{"loss": loss}})
    distributed.destroy_process_group()
torch.save(model.state_dict(), f"{{mode}}{{rank}}.pt")
"""


@pytest.mark.slow
def test_ranks_stop_together_and_resume_exactly():
    put_text("ranks.py", RANKS.format(examples=str(ROOT / "examples")))
    run_ranks("untouched", script="ranks.py")
    run_ranks("stopped", script="ranks.py", status=75)
    assert Result(Path("run"), "").summary["steps"] == 7
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run([*torchrun, *loopback, "ranks.py", "resumed"], check=True, timeout=300)
    torch.testing.assert_close(
        torch.load("resumed1.pt"), torch.load("untouched1.pt"), rtol=0, atol=0
    )
