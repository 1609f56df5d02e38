"""leanloop watch: the peak, the other kinds of growth, other environments, and the gate."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest
from running import command, exhaustive, put_text, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the probe needs Linux")
slow, MIB = pytest.mark.slow, 2**20
LEAK = """
    import os, signal, sys, time
    {}
    kept = []
    for step in range(150):
        kept.append(os.urandom(2**20))
        time.sleep(0.03)
"""


def watch(script, *settings, status=0, python_=(sys.executable,)):
    put_text("script.py", script)
    words = ["-m", "leanloop", "watch", "run_dir=out", "trainer.report=false", *settings]
    printed = python(*words, "--", *python_, "script.py", status=status)
    return json.loads(Path("out/summary.json").read_text()) | {"printed": printed}


def names(summary):
    return [each["expression"] for each in summary["peak"]["largest"]]


def test_the_program_has_the_modules_that_it_would_have_had():
    for name in ("glob", "random", "typing", "enum"):
        put_text(f"{name}.py", "IS_MINE = True")
    script = """
        import os, posix, sys, time
        kept = b"x" * 2**26
        time.sleep(0.5)
        print(sorted(sys.modules), sys.path, os.fork is posix.fork)
        import enum, glob, random, typing
        print(enum.IS_MINE and glob.IS_MINE and random.IS_MINE and typing.IS_MINE)
    """
    put_text("script.py", script)
    words = ["-P", "-m", "leanloop", "watch", "run_dir=out", "trainer.report=false", "--"]
    watched = subprocess.check_output(
        [sys.executable, *words, sys.executable, "script.py"], text=True
    )
    assert watched == python("script.py") and watched.endswith("True\n")


def test_mocks_profilers_and_finalizers_see_nothing_of_the_probe():
    script = """
        import builtins, cProfile, os, pstats, threading, time
        from unittest import mock
        class Cycle:
            def __del__(self):
                threads.add(threading.get_ident())
        def work():
            for step in range(50):
                kept.append(b"x" * 2**21)
                for _ in range(33):
                    cycle = Cycle()
                    cycle.me = cycle
                sleep(0.03)
        sleep, kept, threads = time.sleep, [], set()
        names = "time.time time.monotonic time.sleep os.listdir os.lstat os.getpid builtins.open"
        mocks = [mock.patch(name).start() for name in names.split()]
        with cProfile.Profile() as profile:
            work()
        mock.patch.stopall()
        assert not any(each.called for each in mocks) and threads == {threading.get_ident()}
        assert not any("probe" in file for file, _, _ in pstats.Stats(profile).stats)
    """
    assert names(watch(script)) == ["kept"]


@slow
def test_what_was_freed_before_the_peak_is_not_named_and_shared_pages_count_once():
    script = """
        import mmap, os, time
        def load():
            raw = b"x" * 400 * 2**20
            time.sleep(0.5)
        def train():
            activations = b"x" * 430 * 2**20
            time.sleep(0.5)
        shared = mmap.mmap(-1, 100 * 2**20)
        shared[::4096]
        load()
        time.sleep(0.5)
        train()
        for _ in range(3):
            if not (pid := os.fork()):
                shared[::4096]
                time.sleep(0.4)
                os._exit(0)
            os.waitpid(pid, 0)
    """
    summary = watch(script)
    assert names(summary) == ["activations", "shared"] and summary["peak_bytes"] < 560 * MIB


@slow
def test_a_leak_in_a_generator_that_only_a_for_statement_holds():
    script = """
        import os, time
        def batches():
            seen = []
            for _ in range(250):
                seen.append(os.urandom(2**19))
                yield
        for step, batch in enumerate(batches()):
            time.sleep(0.03)
    """
    assert [finding["culprit"] for finding in watch(script)["findings"]] == ["seen"]


@slow
def test_a_script_that_is_killed_within_a_second_has_its_line_and_its_variable():
    script = """
        import os, time
        import numpy as np
        def rank():
            distances = np.ones((12_000, 12_000))
            time.sleep(0.3)
            os.kill(os.getpid(), 9)
        checkpoint = {"weights": np.ones(2**24)}
        time.sleep(1)
        rank()
    """
    summary = watch(script, status=137)
    peak = summary["peak"]
    assert (peak["function"], peak["location"]) == ("rank", "script.py:4")
    assert names(summary) == ["distances", 'checkpoint["weights"]']
    assert peak["largest"][0]["bytes"] == pytest.approx(8 * 12_000**2, rel=0.01)
    assert summary["peak_bytes"] > 8 * 12_000**2
    assert "No steady growth" not in summary["printed"] and "in rank()" in summary["printed"]
    command("report", "out")
    assert "in rank() at script.py:4" in Path("out/report.html").read_text().partition("<h2>")[0]


@slow
@pytest.mark.parametrize(
    ("start", "process"),
    [
        ("threading.Thread", "main"),
        ("multiprocessing.get_context('fork').Process", "worker"),
        exhaustive("multiprocessing.get_context('spawn').Process", "worker"),
    ],
)
def test_a_spike_in_a_thread_or_a_worker(start, process):
    script = f"""
        import multiprocessing, threading, time
        import numpy as np
        def decode():
            time.sleep(1)
            video = np.ones(60_000_000)
            time.sleep(0.6)
        if __name__ == "__main__":
            table = np.ones(20_000_000)
            (job := {start}(target=decode)).start()
            while job.is_alive():
                time.sleep(0.01)
    """
    summary = watch(script)
    assert (summary["peak"]["function"], summary["peak"]["process"]) == ("decode", process)
    assert names(summary) == ["video", "table"]


@slow
def test_a_kill_inside_one_call_that_keeps_the_gil():
    script = """
        import os, subprocess, time
        def expand():
            return list(range(10**9))
        time.sleep(0.5)
        grown = f"[ $(cut -d' ' -f2 /proc/{os.getpid()}/statm) -gt 400000 ]"
        subprocess.Popen(f"until {grown}; do sleep 0.05; done; kill -9 {os.getpid()}", shell=True)
        expand()
    """
    assert watch(script, status=137)["peak"]["function"] == "expand"


@slow
def test_a_run_that_is_killed_leaves_its_peak_for_the_report():
    script = """
        import os, time, leanloop
        def pile_up():
            outputs = b"x" * 2**29
            while "outputs" not in (os.path.exists("run/peak.json") and open("run/peak.json").read() or ""):
                time.sleep(0.05)
            os.kill(os.getpid(), 9)
        with leanloop.Run("run") as run:
            for _ in run.steps(range(3)):
                pass
            pile_up()
    """
    put_text("script.py", script)
    python("script.py", status=-9)
    command("report", "run")
    opening = Path("run/report.html").read_text().partition("<h2>")[0]
    assert "in pile_up() at script.py:" in opening and "outputs (512 MiB" in opening


@slow
@pytest.mark.parametrize(
    ("each_step", "culprit", "said"),
    [
        ("gc.disable(); Link()", "Link", "switched off"),
        (
            "streams[step] = zlib.compressobj(9, memLevel=9); streams[step].compress(noise)",
            "streams",
            "outside Python",
        ),
        exhaustive("link = Link(); gc.collect(1)", "Link", "comes too late"),
    ],
)
def test_garbage_and_handles_are_named(each_step, culprit, said):
    script = f"""
        import gc, os, time, zlib
        class Link:
            def __init__(self):
                self.me, self.pixels = self, os.urandom(400_000)
        streams, losses, noise = {{}}, [], os.urandom(100_000)
        for step in range(400):
            {each_step}
            losses.append(step / 3)
            time.sleep(0.02)
    """
    (finding,) = watch(script)["findings"]
    assert finding["culprit"] == culprit and said in finding["message"]


@slow
def test_nested_records_that_new_workers_copy_in_each_epoch():
    script = """
        import time, torch
        class Scenes(torch.utils.data.Dataset):
            def __init__(self):
                self.records = [[{"at": [n + 0.5, m + 0.5]} for m in range(100)] for n in range(2000)]
            def __len__(self):
                return len(self.records)
            def __getitem__(self, index):
                return sum(sum(box["at"]) for box in self.records[index])
        for epoch in range(2):
            for batch in torch.utils.data.DataLoader(Scenes(), 40, shuffle=True, num_workers=2):
                time.sleep(0.05)
    """
    (finding,) = watch(script)["findings"]
    assert finding["culprit"].endswith(".records") and finding["location"] == "script.py:4"


@slow
def test_a_python_without_leanloop_whose_packages_come_through_a_pth_file():
    venv.create("other", symlinks=True)
    (packages,) = Path("other").glob("lib/*/site-packages")
    put_text("modules/hoard-1.0.dist-info/METADATA", "")
    put_text(
        "modules/hoard.py",
        """
        import time, torch
        def collect():
            everything = []
            for _ in range(150):
                everything.append(torch.ones(2**18))
                time.sleep(0.03)
    """,
    )
    paths = [Path("modules").absolute(), sysconfig.get_path("purelib")]
    (packages / "cluster.pth").write_text("\n".join(map(str, paths)))
    script = """
        import importlib.util, hoard
        assert not importlib.util.find_spec("leanloop")
        hoard.collect()
    """
    other = ("sh", "-c", 'PYTHONPATH=${PYTHONPATH%%:*} exec other/bin/python "$0"')
    (finding,) = watch(script, python_=other)["findings"]
    assert (finding["culprit"], finding["location"]) == ("everything", "script.py:3")


@pytest.mark.parametrize(
    ("settings", "flags", "why"),
    [(["memory.probe=false"], [], "memory.probe is off"), ([], ["-I"], "without -I")],
)
def test_the_report_says_why_nothing_is_named(settings, flags, why):
    script = "import os, time; time.sleep(0.3); print(len(os.listdir('/proc/self/task')), 'thread')"
    summary = watch(script, *settings, python_=(sys.executable, *flags))
    assert why in summary["peak"]["message"] and "1 thread" in summary["printed"]


@slow
@pytest.mark.parametrize(
    "wrapper",
    [
        (),
        ("sh", "-c", '"$@"; true', "sh"),
        exhaustive(("sh", "-c", 'trap true TERM; "$@"; true', "sh")),
    ],
)
def test_enforce_asks_the_command_to_stop_in_time(wrapper):
    saving = 'signal.signal(signal.SIGTERM, lambda *_: time.sleep(0.5) or sys.exit(print("saved")))'
    settings = "memory.limit=120MiB", "memory.enforce=true"
    summary = watch(LEAK.format(saving), *settings, status=3, python_=(*wrapper, sys.executable))
    assert summary["status"] == "out_of_memory" and "saved" in summary["printed"]
    assert 80 * MIB < summary["peak_bytes"] < 120 * MIB


def test_enforce_leaves_a_command_that_fits_alone():
    script = "import time; kept = b'x' * 2**26; time.sleep(1)"
    assert watch(script, "memory.limit=90MiB", "memory.enforce=true")["status"] == "finished"


@slow
def test_fail_on_growth_fails_only_a_leak_and_forecasts_nothing_past_the_limit():
    settings = "memory.fail_on_growth=true", "memory.limit=50MiB"
    summary = watch(LEAK.format(""), *settings, status=3)
    assert summary["exit_status"] == 0 and "limit" not in summary["findings"][0]["message"]
    assert watch("import time; time.sleep(1)", *settings)["findings"] == []


@slow
def test_the_report_is_refreshed_while_the_command_runs():
    script = "import leanloop.run.live_report as live, leanloop.__main__ as m; live.FIRST_SECONDS = 1; m.main()"
    words = [sys.executable, "-c", script, "watch", "run_dir=out", "--", "sleep", "300"]
    page, versions, end = Path("out/report.html"), set(), time.monotonic() + 250
    with subprocess.Popen(words) as job:
        while len(versions) < 2 and time.monotonic() < end:
            versions |= {page.read_text()} if page.exists() else set()
            time.sleep(0.1)
        os.kill(job.pid, signal.SIGTERM)
    assert len(versions) == 2 and all("<b>running</b>" in each for each in versions)
    assert "<b>killed</b>" in page.read_text() and not Path("out/peak.json").exists()
