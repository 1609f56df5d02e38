import os
import sys

import pytest
import toy
import yaml
from running import ROOT, command, python

from leanloop.system.processes import share_cores


def test_help_and_cfg_need_no_torch():
    output = python("-X", "importtime", ROOT / "train.py", "--help")
    assert "num_workers: auto" in output
    assert "| torch\n" not in output
    shown = yaml.safe_load(python(ROOT / "train.py", "--cfg", "job", "seed=5"))
    assert (shown["seed"], shown["data"]["image_size"], shown["model"]["pretrained"]) == (
        5,
        32,
        False,
    )


def test_a_typo_exits_2_before_any_work(tmp_path):
    output = python("-m", "leanloop", "train", "loader.workers=2", status=2)
    assert output.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_demos_settings_are_for_the_demo_alone():
    assert "demo's settings apply: data.image_size=32" in command("plan", "demo").output
    real = command("train", "real", *toy.SETTINGS)
    assert "demo's settings" not in real.output
    data = yaml.safe_load((real.folder / "config.yaml").read_text())["data"]
    assert (data["image_size"], data["num_classes"]) == (224, None)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have another OpenMP.")
def test_idle_threads_soon_sleep():
    others = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    script = "from leanloop import main; main(['train', '--cfg', 'job']); import torch"
    output = python("-c", script, env=others | {"OMP_DISPLAY_ENV": "VERBOSE"})
    assert "GOMP_SPINCOUNT = '3000'" in output


@pytest.mark.parametrize("own", [{"OMP_WAIT_POLICY": "PASSIVE"}, {"GOMP_SPINCOUNT": "7"}])
def test_the_users_choice_of_how_threads_wait_is_kept(own, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(own))
    share_cores()
    assert os.environ == own
