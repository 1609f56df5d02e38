"""Reading memory where /proc is not as on a plain machine."""

import os
import re
import subprocess
import sys
import time
from multiprocessing import get_context
from types import SimpleNamespace

import psutil
import pytest
from running import python

from leanloop.memory import measure, tree
from leanloop.memory.probe import system

MIB = 2**20
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's files")

HIDDEN = """
import os, subprocess, time
from leanloop import MemoryMonitor
import leanloop.memory.probe.thread, tempfile, ctypes
other = subprocess.Popen(["sh", "-c", "sleep 60 & exit"]).wait()  # leaves root a process
if os.fork():
    raise SystemExit(os.wait()[1] and 1)
os.setgroups([]), os.setgid(65534), os.setuid(65534)
ctypes.CDLL(None).prctl(4, 1)  # or its own files in /proc would still be root's
if not os.fork():
    time.sleep(60)
with MemoryMonitor() as monitor:
    print("workers:", monitor.mark("start")["workers"]["count"])
"""


def test_the_monitor_works_where_other_users_processes_are_hidden():
    private = ["unshare", "--mount", "--pid", "--fork", "sh", "-c"]
    mount = "mount -t proc -o hidepid=1 proc /proc"
    if os.getuid() or subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("no namespace can be made")
    words = [*private, f'{mount} && exec "$0" -c "$1"', sys.executable, HIDDEN]
    done = subprocess.run(words, capture_output=True, text=True, timeout=100)
    assert done.stdout == "workers: 1\n", done.stderr


def test_pages_that_are_swapped_out_still_count(monkeypatch):
    recorded = {
        name: measure.read_proc(f"self/{name}").decode() for name in ("status", "smaps_rollup")
    }

    def reading(swapped):
        def read(name):
            text = recorded[name.rpartition("/")[2]]
            return re.sub(r"(?m)^(VmSwap|SwapPss):\s+\d+", rf"\1: {swapped >> 10}", text).encode()

        monkeypatch.setattr(measure, "read_proc", read)
        monkeypatch.setattr(system, "read_small", read)
        usage, rss, _ = measure.read_process(os.getpid())
        return usage.held, usage.private, rss.anonymous, system.host_levels()["bytes"]

    assert reading(300 * MIB) == tuple(size + 300 * MIB for size in reading(0))


def test_forked_workers_count_once_where_pss_is_rss(monkeypatch):
    """gVisor has no smaps_rollup, and calls every page private."""
    sizes = {os.getpid(): 400 * MIB}

    def info(process):
        size = sizes.get(process.pid, 0)
        return SimpleNamespace(rss=size, vms=size, pss=size, uss=size)

    workers = [get_context("fork").Process(target=time.sleep, args=[60]) for _ in range(3)]
    try:
        for worker in workers:
            worker.start()
            sizes[worker.pid] = 400 * MIB
        with monkeypatch.context() as patch:
            patch.setattr(measure, "read_proc", lambda name: b"")
            patch.setattr(tree, "descendants", lambda pid: [each.pid for each in workers])
            patch.setattr(psutil.Process, "memory_info", info)
            patch.setattr(psutil.Process, "memory_full_info", info)
            watched = tree.Tree()
            before = watched.estimate()
            sizes[workers[0].pid] += 50 * MIB
            watched.sample_pss()
            after = watched.estimate()
    finally:
        for worker in workers:
            worker.kill()
    assert (before.held, after.held, after.measure) == (400 * MIB, 450 * MIB, "rss")


def test_a_launcher_counts_toward_the_limit():
    job = "from leanloop.memory.budget import MemoryBudget as B; print(B.now('1GiB', 0).ceiling)"
    launcher = f"""
import os, subprocess, sys
kept = b"x" * 200 * 2**20
for mark in ({{}}, {{"TORCHELASTIC_RUN_ID": "none"}}):
    subprocess.run([sys.executable, "-c", {job!r}], env=os.environ | mark)
"""
    alone, launched = map(int, python("-c", launcher).split())
    assert alone == 1024 * MIB and 200 * MIB < alone - launched < 240 * MIB
