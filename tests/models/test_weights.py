"""model.weights reads the files that people have, and runs nothing in them."""

import argparse
import os
from pathlib import Path

import numpy as np
import own
import pytest
import torch
from omegaconf import OmegaConf
from verbs import command

from leanloop import build_model, load_config


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


class AttributeDict(dict):
    pass


def net(*overrides, classes=3):
    return build_model(load_config("model._target_=own.Net", *overrides), classes)


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def lightning(state):
    return {
        "state_dict": prefixed("model._orig_mod.", state) | {"criterion.weight": torch.ones(3)},
        "hyper_parameters": AttributeDict(cfg=OmegaConf.create({"lr": 1}), root=Path("data")),
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(1.0)}},
        "optimizer_states": [{"state": {0: {"step": torch.tensor(1)}}}],
    }


FILES = {
    "plain": lambda state: state,
    "ddp": lambda state: {"net": prefixed("module.", state), "best": np.float64(0.9)},
    "compiled": lambda state: {"model_state_dict": prefixed("_orig_mod.module.", state)},
    "nested": lambda state: {"state": {"weights": prefixed("model.", state)}, "model": "a name"},
    "average": lambda state: {"ema": {k: 0 * v for k, v in state.items()}, "model": state},
    "namespace": lambda state: {"model": state, "args": argparse.Namespace(out=Path("runs"))},
    "trap": lambda state: {"state_dict": state, "extra": Trap()},
    "tuple": lambda state: (state, 7),
    "lightning": lightning,
}


@pytest.mark.parametrize("kind", FILES)
def test_the_weights_are_found(kind):
    state = net("seed=5").state_dict()
    torch.save(FILES[kind](state), "start.pt")
    torch.testing.assert_close(net("model.weights=start.pt").state_dict(), state)
    assert not os.path.exists("sprung")


def test_the_old_format_runs_nothing_either():
    state, old = net("seed=5").state_dict(), {"_use_new_zipfile_serialization": False}
    torch.save({"model": state, "args": argparse.Namespace(lr=1)}, "old.pt", **old)
    torch.testing.assert_close(net("model.weights=old.pt").state_dict(), state)
    torch.save(FILES["trap"](state), "trap.pt", **old)
    with pytest.raises(ValueError, match="plain weights"):
        net("model.weights=trap.pt")
    assert not os.path.exists("sprung")


def test_only_the_last_layer_may_differ():
    source = net("seed=5", classes=10)
    torch.save(source.state_dict(), "start.pt")
    assert torch.equal(net("model.weights=start.pt").conv.weight, source.conv.weight)
    torch.save(source.state_dict() | {"conv2.weight": torch.ones(1)}, "deeper.pt")
    torch.save(source, "whole.pt")
    for overrides, said in (
        (["model.weights=start.pt", "+model.width=5"], "another model"),
        (["model.weights=deeper.pt"], "another model"),
        (["model.weights=whole.pt"], "no state dict"),
    ):
        with pytest.raises(ValueError, match=said):
            net(*overrides)


def wrapper(num_classes):
    model, nn = torch.nn.Module(), torch.nn
    model.net = nn.Module()
    model.net.body, model.net.fc = nn.Linear(2, 4), nn.Linear(4, num_classes)
    return model


def deep_head(num_classes):
    model, nn = torch.nn.Module(), torch.nn
    model.body, model.head = (
        nn.Linear(2, 4),
        nn.Sequential(nn.Linear(4, 5), nn.Linear(5, num_classes)),
    )
    return model


def test_a_wrapped_network_and_a_heads_hidden_layers_are_loaded():
    torch.save((inner := wrapper(10).net).state_dict(), "inner.pt")
    model = net(f"model._target_={__name__}.wrapper", "model.weights=inner.pt")
    assert torch.equal(model.net.body.weight, inner.body.weight)
    torch.save((source := deep_head(10)).state_dict(), "deep.pt")
    model = net(f"model._target_={__name__}.deep_head", "model.weights=deep.pt")
    assert torch.equal(model.head[0].weight, source.head[0].weight)


@pytest.mark.slow
def test_a_run_starts_from_a_lightning_checkpoint():
    state = net("seed=5").state_dict()
    torch.save(lightning(state), "start.ckpt")
    command("train", "run", *own.settings("model.weights=start.ckpt", "optimizer.lr=1e-12"))
    trained = torch.load("run/checkpoints/last.pt")["model"]
    torch.testing.assert_close(trained["conv.weight"], state["conv.weight"])
