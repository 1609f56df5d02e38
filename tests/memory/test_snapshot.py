"""Looking at a program changes nothing in it, whatever it is doing at that moment."""

import json
import sys

import pytest
from running import put_text, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the probe needs Linux")

# A thread takes one snapshot after another while `work()` runs.
LOOKING = """
import signal, threading, time
from leanloop.memory.probe.look import Request, look
from leanloop.memory.probe.snapshot import in_snapshot
from leanloop.memory.probe.stacks import read_stacks

def beside_looks(work, count=8):
    def repeat():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for n in range(count):
            read_stacks()
            looks.append(in_snapshot(lambda: look(Request(in_garbage=not n), 2**30))[0])

    looks = []
    (thread := threading.Thread(target=repeat)).start()
    while thread.is_alive():
        work()
    return looks
"""


def run(script):
    put_text("looking.py", LOOKING)
    put_text("script.py", script)
    return python("-X", "faulthandler", "script.py")


def test_the_program_sees_no_difference():
    script = """
        import gc, os, signal, sys, tempfile, threading, time, weakref
        import numpy as np
        from looking import beside_looks

        def configure(rate=0.1):
            settings, kept = vars(), bytes(2**22)
            settings["rate"] *= 10
            while not done:
                time.sleep(0.001)
            assert settings == {"rate": 1.0}

        def resize():
            array = np.ones(10)
            while not done:
                array.resize(21 - len(array))  # numpy refuses if anything else refers to it

        def forward():
            activations = np.ones(3)
            sum(range(1000))
            return weakref.ref(activations)

        def work():
            assert forward()() is None
            assert (sys.getswitchinterval(), gc.get_threshold(), gc.isenabled()) == usual

        events, done = [], False
        threading.excepthook = events.append
        signal.signal(signal.SIGCHLD, lambda *_: events.append("SIGCHLD"))
        os.register_at_fork(before=lambda: events.append("fork"), after_in_child=os.abort)
        gc.disable()
        cycle = [tempfile.TemporaryDirectory()]  # whose finalizer would delete the folder
        cycle.append(cycle)
        folder, cycle = cycle[0].name, None
        usual = sys.getswitchinterval(), gc.get_threshold(), gc.isenabled()
        print("buffered", end=" ")
        threads = [threading.Thread(target=each) for each in (configure, resize)]
        for thread in threads:
            thread.start()
        looks, done = beside_looks(work), True
        for thread in threads:
            thread.join()
        assert not events and os.path.isdir(folder), events
        gc.collect()
        print(*{look["largest"][0]["expression"] for look in looks if look})
    """
    assert run(script).splitlines()[-1] == "buffered kept"


def test_a_copy_that_hangs_or_crashes_costs_only_its_own_look():
    script = """
        import ctypes, os, time
        from leanloop.memory.probe import snapshot

        snapshot.TO_FINISH = 0.3
        for job in (lambda: time.sleep(60), lambda: ctypes.string_at(8), os.abort, lambda: 1 / 0):
            assert snapshot.in_snapshot(job)[0] is None
        snapshot.TO_FINISH = 60
        print(snapshot.in_snapshot(lambda: "fine")[0], os.listdir("."))
        assert not open(f"/proc/self/task/{os.getpid()}/children").read()
    """
    printed = run(script)
    assert printed.startswith("fine") and "core" not in printed


def test_a_copy_stops_at_its_allowance():
    script = """
        import json, resource
        from leanloop.memory.probe.look import Request, look
        from leanloop.memory.probe.snapshot import in_snapshot

        def tree(depth):  # with an object on each page, which reading it copies
            return [tree(depth - 1) for _ in range(12)] if depth else bytes(4000)

        def copied(mib):
            is_late = look(Request(), mib * 2**20)["is_late"]
            return is_late, resource.getrusage(resource.RUSAGE_SELF).ru_minflt / 256

        held = tree(4)
        print(json.dumps([in_snapshot(lambda: copied(mib))[0] for mib in (10, 1000)]))
    """
    (is_late, little), (_, much) = json.loads(run(script))
    assert is_late and little < 20 < much


@pytest.mark.slow
def test_training_ends_on_the_same_bits_beside_looks():
    script = """
        import torch
        from torch import nn
        from torch.utils.checkpoint import checkpoint
        from looking import beside_looks

        def trainer():
            torch.manual_seed(0)
            model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
            optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
            while True:
                images = torch.rand(2, 3, 32, 32)
                maps = checkpoint(model, images, use_reentrant=False).exp()
                maps[:, :2].clone().add_(1).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                images.resize_(10_000).set_(torch.ones(9))
                yield model[0].weight.sum().item()

        steps = trainer()
        sums = [next(steps)]
        looks = beside_looks(lambda: sums.append(next(steps)), 60)
        assert sums == [each for _, each in zip(sums, trainer())]
        print(sum(map(bool, looks)))
    """
    assert int(run(script)) > 30


@pytest.mark.slow
def test_a_snapshot_is_neither_a_worker_nor_half_of_the_memory():
    script = """
        import mmap
        from leanloop.memory.tree import Tree
        from looking import beside_looks

        def read():
            tree.sample_pss()
            readings.append(tree.estimate())

        held, shared = b"x" * 200 * 2**20, mmap.mmap(-1, 2**20)
        shared.write(b"x" * 2**20)  # so that only a PSS sample can tell what is held
        tree, readings = Tree(), []
        read()
        beside_looks(read, 40)
        assert not any(each.worker_count for each in readings)
        print(max(abs(each.held - readings[0].held) for each in readings) >> 20)
    """
    assert int(run(script)) < 20
