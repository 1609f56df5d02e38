"""What differs on Windows, with the system's name and its rule for deleting files imitated."""

import os
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from running import python

from leanloop import PackedList
from leanloop.system.console import for_shell


@pytest.fixture
def windows(monkeypatch, tmp_path):
    unlink = os.unlink

    def unlink_unless_in_use(path):
        me = psutil.Process()
        if str(path) in [each.path for each in (*me.open_files(), *me.memory_maps())]:
            raise PermissionError(13, "being used by another process")
        unlink(path)

    monkeypatch.setattr(os, "unlink", unlink_unless_in_use)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "win32")


def test_mapped_files_go_with_their_list_or_with_the_next_one(windows, tmp_path):
    (tmp_path / "leanloop-killed.mapped").touch()
    (tmp_path / "leanloop-notes.txt").touch()
    first, second = PackedList("abc"), PackedList("de")
    assert (list(first), second[1]) == (["a", "b", "c"], "e")
    assert len(list(tmp_path.glob("*.mapped"))) == 2
    del first, second
    assert os.listdir() == ["leanloop-notes.txt"]


def test_commands_are_quoted_for_its_shells(windows):
    words = [r"C:\py\python.exe", "train.py", "resume=C:\\My runs\\", "a=R&D", 'b="x"', ""]
    expected = r'C:\py\python.exe train.py "resume=C:\My runs\\" "a=R&D" "b=\"x\"" ""'
    assert for_shell(*words) == expected


def test_a_job_gets_to_save_after_ctrl_c():
    """The console sends Ctrl-C to both processes, and `terminate()` would be a kill."""
    Path("job.py").write_text(
        "import os, signal, time\n"
        "os.kill(os.getppid(), signal.SIGINT)\n"
        "time.sleep(1)\n"
        "open('saved', 'w')\n"
    )
    script = "import sys, leanloop.system.processes as p; sys.platform = 'win32'; p.run_module('job', [])"
    assert "KeyboardInterrupt" in python("-c", script, status=None)
    assert os.path.exists("saved")
