"""The rate of each parameter, and the average of the weights."""

import copy

import own
import pytest
import torch
from torch import nn
from verbs import command

import leanloop
from leanloop import load_config
from leanloop.parts.auto_rate import PLAIN_RATE, rate_for
from leanloop.recipe.optimizer import build_optimizer, update_average
from leanloop.run.tracing import PeakOfTensors


def stack(*scales):
    """A body with weights of these sizes, and a large head."""
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in scales))
    model.head = nn.Linear(4, 2)
    for layer, scale in zip(model, [*scales, 100.0], strict=True):
        nn.init.constant_(layer.weight, scale)
    return model


PLAIN = {
    "optimizer._target_=torch.optim.SGD optimizer.lr=0.1": lambda p: torch.optim.SGD(p, 0.1),
    "optimizer._target_=torch.optim.Adadelta": torch.optim.Adadelta,
    "optimizer._target_=torch.optim.AdamW": torch.optim.AdamW,
    "optimizer.name=adadelta": torch.optim.Adadelta,
    "optimizer.name=rmsprop": torch.optim.RMSprop,
    "optimizer.name=sgd optimizer.weight_decay=0.5": lambda p: torch.optim.SGD(p, weight_decay=0.5),
    "optimizer=adam optimizer.head_lr_factor=1": lambda p: torch.optim.Adam(p, 4e-4),
}


@pytest.mark.parametrize("overrides", PLAIN)
def test_an_optimizer_of_ones_own_steps_as_in_plain_torch(overrides):
    ours = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    ours.head = nn.Linear(4, 2)
    theirs, inputs = copy.deepcopy(ours), torch.randn(8, 4)
    built = build_optimizer(load_config("data.root=.", *overrides.split()), ours, None)
    for model, optimizer in ((ours, built), (theirs, PLAIN[overrides](theirs.parameters()))):
        for _ in range(5):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-7, rtol=1e-6)


def test_given_objects_train_as_in_a_plain_loop():
    inputs, labels = torch.randn(8, 4), torch.arange(8) % 2
    ours = nn.Linear(4, 2)
    theirs = copy.deepcopy(ours)
    constant = ["schedule=constant", "schedule.warmup=0"]
    cfg = load_config(*own.QUICK, *constant, "optimizer._target_=torch.optim.Adadelta")
    leanloop.train(cfg, ours, {"train": torch.utils.data.TensorDataset(inputs, labels)})
    optimizer = torch.optim.Adadelta(theirs.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(theirs(inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def fixed(params, learning_rate=1e-3, **ignored):
    return torch.optim.SGD(params, learning_rate, weight_decay=0.01)


def passing_on(params, **options):
    return torch.optim.SGD(params, **options)


@pytest.mark.parametrize(
    ("target", "values"), [("fixed", (1e-3, 0.01, 0)), ("passing_on", (0.5, 0.1, 0.9))]
)
def test_values_that_the_optimizer_has_are_accepted(target, values):
    given = dict(zip(("lr", "weight_decay", "momentum"), values, strict=True))
    words = [f"optimizer.{key}={value}" for key, value in given.items()]
    cfg = load_config(f"optimizer._target_={__name__}.{target}", *words)
    optimizer = build_optimizer(cfg, stack(1.0), None)
    assert given.items() <= optimizer.defaults.items()


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (f"optimizer._target_={__name__}.fixed optimizer.lr=0.5", "lr has no effect"),
        (f"optimizer._target_={__name__}.fixed optimizer.momentum=0.9", "momentum has no effect"),
        (f"optimizer._target_={__name__}.fixed optimizer.weight_decay=0", "decay has no effect"),
        ("optimizer.momentum=0.8", "optimizer.momentum has no effect"),
        ("optimizer._target_=torch.optim.Rprop optimizer.weight_decay=0.1", "weight_decay has no"),
        ("optimizer._target_=timm.optim.Adafactor", "Set optimizer.lr"),
    ],
)
def test_an_optimizer_that_cannot_do_as_asked_is_refused(overrides, said):
    cfg = load_config(*overrides.split())
    with pytest.raises(ValueError, match=said):
        build_optimizer(cfg, stack(1.0), None)


def test_each_quarter_of_the_body_trains_slower_than_the_next():
    words = ["optimizer.lr=0.8", "optimizer.layer_decay=0.5", "optimizer.head_lr_factor=10"]
    model = stack(*[1.0] * 8)
    groups = build_optimizer(load_config(*words), model, None).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    assert [rates[p] for p in model.parameters()] == [0.1, 0.1, 0.2, 0.2, 0.4, 0.4, 0.8, 0.8, 8, 8]


@pytest.mark.parametrize(
    ("scales", "rate"),
    [((0.1, -0.3, 5.0), 0.003), ((0.0, 0.0, 0.02), 0.0002), ((), PLAIN_RATE)],
)
def test_auto_is_a_hundredth_of_the_bodys_typical_weight(scales, rate):
    assert rate_for(stack(*scales)) == rate


@pytest.mark.slow
def test_auto_keeps_the_first_weights_rate_in_an_extended_run():
    start = own.Net(3)
    nn.init.constant_(start.conv.weight, 0.7)
    torch.save(start.state_dict(), "start.pt")
    words = own.settings("model.weights=start.pt", "optimizer.lr=auto", "schedule=onecycle")
    command("train", "run", *words, "trainer.stop_after=2", status=75)
    run = command("train", "run", *words, "trainer.epochs=4")
    groups = torch.load("run/checkpoints/last.pt")["training"]["optimizer"]["param_groups"]
    assert sorted({group["max_lr"] for group in groups}) == pytest.approx([0.0004, 0.007])
    assert "optimizer.lr=auto is 0.007" in run.output


def test_auto_is_refused_for_sgd():
    words = own.settings("optimizer.lr=auto", "optimizer.name=sgd")
    assert "Give a number" in command("train", "run", *words, status=2).output


def test_the_average_keeps_an_index_exact():
    average, model = nn.Linear(1, 1), nn.Linear(1, 1)
    for module in (average, model):
        module.register_buffer("index", torch.arange(1000))
    for step in range(20):
        update_average(average, model, 0.9, step)
    assert torch.equal(average.index, torch.arange(1000))


def test_the_average_of_many_counters_takes_few_operations_and_the_same_values():
    average, model = (nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(121))) for _ in range(2))
    for module in (average, model):
        module.register_buffer("table", torch.zeros(3, 2, dtype=torch.int32))
    pairs = zip(average.buffers(), model.buffers(), strict=True)
    pairs = [(a.random_(99), b.random_(99)) for a, b in pairs if not a.is_floating_point()]
    expected = [torch.where(a == b, a, (a * 0.9 + b * (1 - 0.9)).to(a.dtype)) for a, b in pairs]
    with PeakOfTensors() as operations:
        update_average(average, model, 0.9, 1000)
    assert len(operations.history) < 30
    torch.testing.assert_close([a for a, _ in pairs], expected, rtol=0, atol=0)
