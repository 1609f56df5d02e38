"""Composing takes a tenth of a second, and every job of a sweep pays it."""

import shutil
from functools import partial

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from running import settings

from leanloop.cli import commands
from leanloop.cli.project import find_project
from leanloop.cli.sweep import launch
from leanloop.config.composing import CONFIG_DIR, Arguments, as_dict, resolving
from leanloop.config.overrides import default_settings
from leanloop.data.seeding import keeping_threads_and_generators
from leanloop.run.lifetime import as_a_guest

TOOLS = ("check", "plan", "evaluate", "predict", "export")


@pytest.fixture
def compositions(monkeypatch):
    calls, load = [], ConfigLoaderImpl.load_configuration

    def counted(self, *arguments, **options):
        calls.append(arguments or options)
        return load(self, *arguments, **options)

    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", counted)
    default_settings.cache_clear()
    return calls


@pytest.mark.parametrize(
    "verb", ["train", "job", *(pytest.param(verb, marks=pytest.mark.slow) for verb in TOOLS)]
)
def test_a_command_composes_its_config_once(verb, photos, reference, compositions):
    shutil.copytree(reference.folder, "run")  # evaluate writes into it
    training = settings(photos, "loader.num_workers=0", "trainer.max_steps=1")
    trained = ["checkpoint=run", "loader.num_workers=0"]
    words = {
        "train": ["train", *training, "hydra/job_logging=none"],
        "job": ["train", *training, "hydra/job_logging=none", "++hydra.job.num=0"],
        "check": ["check", *training],
        "plan": ["plan", *training],
        "evaluate": ["evaluate", *trained],
        "predict": ["predict", *trained, f"data.root={photos}/test"],
        "export": ["export", *trained, "export.onnx=false"],
    }[verb]
    with keeping_threads_and_generators(), as_a_guest():
        assert commands._run(words, partial(find_project, "leanloop.recipe")) == 0
    assert len(compositions) == 1


def test_a_sweep_checks_its_first_job_with_one_composition(compositions, tmp_path):
    words = ["run_dir=sweep", "seed=1"]
    assert launch._folder(Arguments(words), words) == tmp_path / "sweep"
    assert len(compositions) == 1


@pytest.mark.skipif((CONFIG_DIR / "local/default.yaml").exists(), reason="it changes the defaults")
def test_the_default_settings_are_those_that_hydra_composes():
    with resolving(composed := Arguments([]).composed):
        expected = as_dict(composed)
    default_settings.cache_clear()
    with resolving(Arguments(["optimizer=sgd"]).composed):
        assert default_settings() == expected
