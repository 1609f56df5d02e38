"""What leanloop leaves behind after an exception or at exit, and what it keeps off the terminal."""

import os

import pytest
from running import python, settings
from torch import nn

from leanloop.parts.model import evaluating
from leanloop.system.errors import ignoring_errors


def test_each_layer_gets_its_mode_back_after_an_exception():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(1).eval())
    with pytest.raises(KeyError), evaluating(model):
        raise KeyError
    assert [each.training for each in model.modules()] == [True, True, False]


def test_ignoring_errors_does_not_ignore_a_lack_of_memory():
    with ignoring_errors():
        raise KeyError
    with pytest.raises(MemoryError), ignoring_errors():
        raise MemoryError


@pytest.mark.slow
def test_batches_that_are_still_alive_at_exit_print_nothing(photos):
    script = (
        "import leanloop, sys\n"
        "cfg = leanloop.load_config(*sys.argv[1:])\n"
        "with leanloop.open_batches(cfg) as after_its_block: next(after_its_block)\n"
        "block = leanloop.open_batches(cfg)\n"
        "next(inside_its_block := block.__enter__())\n"
    )
    output = python("-c", script, *settings(photos, "loader.num_workers=1"))
    assert "Error" not in output


@pytest.mark.slow
def test_a_first_run_shows_no_librarys_chatter(photos, tmp_path):
    words = settings(photos, "trainer.max_steps=1", "trainer.report=true", "run_dir=run")
    fresh = os.environ | {"MPLCONFIGDIR": str(tmp_path / "matplotlib")}
    output = python("-m", "leanloop", "train", *words, env=fresh)
    assert "Report:" in output
    assert "fontManager" not in output
