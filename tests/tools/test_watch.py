"""leanloop watch, around real commands."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from leaky_loops import LOOPS
from running import ROOT, command, exhaustive, free_port, put_text, python

from leanloop.cli.verbs import watch
from leanloop.system.console import showing_log

WATCH = [sys.executable, "-m", "leanloop", "watch"]
QUIET = [*WATCH, "run_dir=out", "trainer.report=false", "--"]
LEAK = """
    import os, time
    kept = []
    for step in range({steps}):
        kept.append(os.urandom(2**20))
        time.sleep(0.03)
"""
SAID = {
    "native": "native memory that is in use",
    "three_lists": "Also growing: kept_",
    "fragmentation": "fragmented heap",
    "figures_beside_workers": "plt.close",
    "at_each_validation": "only during validate()",
}
slow = pytest.mark.slow


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text())


def test_the_command_gets_its_arguments_streams_and_status(monkeypatch):
    put_text("site/sitecustomize.py", "print('site', end=' ')")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}site")
    script = "import sys; print(sys.argv[1:], input(), 'torch' in sys.modules); sys.exit(7)"
    words = [*QUIET, sys.executable, "-c", script, "--", "a b", "--help"]
    done = subprocess.run(words, input="typed", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "site site ['--', 'a b', '--help'] typed False\n")
    assert (summary()["status"], summary()["findings"]) == ("failed", [])


def test_a_folder_can_be_used_again_after_a_command_too_short_to_measure():
    for name in ("true", "false"):
        python(*QUIET[1:], name, status=int(name == "false"))
    assert summary()["command"] == "false"


def test_an_unnamed_signal_is_reported():
    python(*QUIET[1:], sys.executable, "-c", "import os; os.kill(os.getpid(), 40)", status=168)
    assert summary()["status"] == "killed"


def test_it_does_not_import_torch_and_leaves_a_page():
    script = "import sys, leanloop.__main__ as m; m.main(); assert 'torch' not in sys.modules"
    python("-c", script, "watch", "run_dir=out", "--", "sleep", "0.5")
    assert "<code>sleep 0.5</code>" in Path("out/report.html").read_text()


@pytest.mark.parametrize(("send", "leaves"), [(os.kill, 0), (os.killpg, 0), (os.killpg, 1)])
def test_a_signal_arrives_once(send, leaves):
    script = f"""
        import os, signal, time
        if {leaves}:
            os.setpgid(0, 0)
        got = []
        signal.signal(signal.SIGINT, lambda *_: got.append(1))
        print(flush=True)
        while not got:
            time.sleep(0.01)
        time.sleep(0.5)
        raise SystemExit(40 + len(got))
    """
    put_text("script.py", script)
    words = [*QUIET, sys.executable, "script.py"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as job:
        job.stdout.readline()
        while not Path("out/memory.jsonl").exists():
            time.sleep(0.01)
        send(job.pid, signal.SIGINT)
        assert job.wait(60) == 41


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("python x.py", "after two dashes"),
        ("rundir=a -- true", "no setting rundir"),
        ("memory.limit=much -- true", "not a size"),
        ("memory.limit=8 -- true", "give a unit"),
        ("-- no-such-command", "Cannot run no-such-command"),
        ("run_dir=mine -- true", "did not write"),
    ],
)
def test_what_is_refused(words, said, capsys):
    put_text("mine/summary.json", "{}")
    with showing_log():  # which puts the log's handlers back
        assert watch.main(words.split()) == 2
    assert said in capsys.readouterr().err


@slow
def test_a_killed_script_is_still_named():
    put_text("leaky.py", LEAK.format(steps=150) + "    os.kill(os.getpid(), 9)\n")
    python(*QUIET[1:], sys.executable, "-m", "leaky", status=137)
    (finding,) = summary()["findings"]
    assert (finding["culprit"], finding["location"]) == ("kept", "leaky.py:2")
    os.remove("out/summary.json")  # as if the watcher had been killed too
    command("report", "out")
    assert "kept (a list of" in Path("out/report.html").read_text()


@slow
def test_another_python_gets_the_part_without_a_name():
    put_text("leaky.py", LEAK.format(steps=150))
    python(*QUIET[1:], sys.executable, "-I", "leaky.py")
    assert [(f["kind"], f["culprit"]) for f in summary()["findings"]] == [("main_growth", None)]


@slow
def test_it_follows_the_ranks_of_torchrun():
    put_text("leaky.py", LEAK.format(steps=150))
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2"]
    if not torchrun[0].exists():  # the console script is installed elsewhere
        torchrun[:1] = [sys.executable, "-m", "torch.distributed.run"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    python(*QUIET[1:], *torchrun, *address, "leaky.py")
    assert summary()["findings"][0]["culprit"] == "kept"


@slow
@pytest.mark.parametrize(
    "name",
    [
        *("figures_beside_workers", "native", "at_each_validation", "bounded_cache"),
        exhaustive("below_an_earlier_peak"),
        *map(exhaustive, ("fragmentation", "three_lists", "array_of_objects", "preloading")),
        *map(exhaustive, ("cache_in_a_forkservers_workers", "library_registry", "exceptions")),
        *map(exhaustive, ("cache_of_the_first_epoch", "evicting_dict", "filling_a_buffer")),
        *map(exhaustive, ("beside_a_list_of_references", "references_alone")),
    ],
)
def test_leaks_are_named_and_healthy_loops_are_not(name):
    """One at a time: with many to a core, a short loop's start and exit would outlast it."""
    python(*QUIET[1:], sys.executable, ROOT / "scripts/leaky_loops.py", name)
    findings, right = summary()["findings"], LOOPS[name][1]
    culprits = [finding["culprit"] or "" for finding in findings]
    assert len(culprits) == (right is not None)
    assert all(right in culprit and bool(right) == bool(culprit) for culprit in culprits)
    assert SAID.get(name, "") in str(findings)


@slow
def test_a_leak_is_still_named_after_its_function_has_returned():
    script = """
        import os, time
        def main():
            kept = []
            for step in range(250):
                kept.append(os.urandom(2**19))
                time.sleep(0.03)
        main()
        time.sleep(2.5)
    """
    put_text("leaky.py", script)
    python(*QUIET[1:], sys.executable, "leaky.py")
    assert [finding["culprit"] for finding in summary()["findings"]] == ["kept"]
