"""A shipped preset's numbers neither reach a part of one's own nor get a run refused."""

from itertools import cycle, product
from pathlib import Path

import pytest
from torch import nn

from leanloop import load_config
from leanloop.config.composing import CONFIG_DIR
from leanloop.data.loader import CPU
from leanloop.recipe.data import build_data
from leanloop.recipe.model import build_model
from leanloop.recipe.optimizer import build_optimizer
from leanloop.recipe.schedule import build_schedule
from leanloop.recipe.tasks import build_task


def choices(group):
    return [f"{group}={file.stem}" for file in sorted((CONFIG_DIR / group).glob("*.yaml"))]


@pytest.fixture(autouse=True)
def trashnet_folder(in_scratch_folder):
    Path("data/trashnet").mkdir(parents=True)


def optimizer_for(*overrides):
    cfg = load_config(*overrides)
    optimizer = build_optimizer(cfg, nn.Linear(2, 2), None)
    build_schedule(cfg, optimizer, 300, 50).set_rate(0)
    return optimizer


@pytest.mark.parametrize("experiment", choices("experiment"))
def test_an_experiment_goes_with_every_schedule_and_optimizer(experiment):
    assert len(choices("schedule")) >= len(choices("optimizer"))
    for pair in zip(choices("schedule"), cycle(choices("optimizer"))):
        assert optimizer_for(experiment, *pair).param_groups[0]["lr"] > 0


@pytest.mark.parametrize("preset", choices("experiment") + choices("optimizer"))
def test_an_optimizer_of_ones_own_keeps_its_defaults(preset):
    defaults = optimizer_for(preset, "optimizer._target_=torch.optim.AdamW").defaults
    assert (defaults["lr"], defaults["weight_decay"]) == (1e-3, 1e-2)


def named(num_classes, name="mine"):
    model = nn.Sequential(nn.Linear(2, num_classes))
    model.name = name
    return model


@pytest.mark.parametrize("experiment", choices("experiment"))
def test_a_model_of_ones_own_keeps_its_name(experiment):
    assert (
        build_model(load_config(experiment, f"model._target_={__name__}.named"), 3).name == "mine"
    )


@pytest.mark.parametrize("experiment", choices("experiment"))
def test_only_an_experiment_with_its_own_data_refuses_a_stream(experiment):
    cfg = load_config(experiment, "data=stream")
    if cfg.data.root:
        with pytest.raises(ValueError, match=r"data\.root has no effect"):
            build_data(cfg)
    else:
        assert len(build_data(cfg).splits["train"]) == 1024


def test_an_experiment_goes_with_every_task():
    samples = f"_target_:{__name__}.numbers"
    data = build_data(load_config(f"+data.datasets={{train:{{{samples}}}}}", "task=regression"))
    for experiment, choice in product(choices("experiment"), choices("task")):
        task = build_task(cfg := load_config(experiment, choice), ["a", "b"], nn.Identity(), CPU)
        task.study_labels(cfg, data, CPU)
        assert type(task).__name__.lower() == cfg.task.name


def numbers():
    return [([1.0], [0.0, 1.0]), ([2.0], [1.0, 0.0])]
