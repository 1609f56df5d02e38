"""`predict_peak`, against arithmetic and against real steps."""

import copy
import json
import random

import pytest
import torch
from running import exhaustive, python
from torch import nn
from torch.nn import functional as F

from leanloop import UserError
from leanloop.run.peak import predict_peak

GIB = 2**30
MEASURE = """
import json, os, sys, torch
from torch import nn
from leanloop.memory.measure import read_rss
from leanloop.run.peak import predict_peak

name, precision = sys.argv[1:]
if name == "convnet":
    pairs = (3, 32), (32, 64), (64, 64)
    blocks = [(nn.Conv2d(a, b, 3, 1, 1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)) for a, b in pairs]
    model, x = nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(64 * 144, 10)), torch.randn(1, 3, 96, 96)
    size, y = 96, torch.zeros(1, dtype=torch.long)
elif name == "mlp":
    layers = [(nn.Linear(2048, 2048), nn.ReLU()) for _ in range(6)]
    model, x = nn.Sequential(*sum(layers, ())), torch.randn(1, 2048)
    size, y = 64, torch.zeros(1, dtype=torch.long)
else:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(2000, 128), *layers, nn.Linear(128, 2000), nn.Flatten(0, 1))
    size, x, y = 32, *torch.zeros(2, 1, 128, dtype=torch.long)

def step(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1].flatten())

optimizer = torch.optim.Adam(model.parameters())
found = predict_peak(model, step, (x, y), batch_size=size, optimizer=optimizer, precision=precision)
for _ in range(4):
    with torch.autocast("cpu", enabled=precision == "bf16"):
        loss = step(model, [torch.cat([each] * size) for each in (x, y)])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
now = read_rss(os.getpid())
real = now.highest_rss - (now.rss - now.anonymous)  # without the libraries' own files
print(json.dumps([found.peak_bytes, real, found.parts["runtime"]]))
"""


def mlp():
    return nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 4))


def step(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def reading_step(model, batch):
    loss = step(model, batch)
    return loss * (loss.item() > 0) * random.random()


BATCH = {"x": torch.ones(2, 64), "y": torch.zeros(2, dtype=torch.long)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"),
    [("convnet", "fp32"), exhaustive("mlp", "fp32"), exhaustive("transformer", "fp32")],
)
def test_it_is_near_the_peak_of_real_steps(name, precision):
    predicted, real, _ = json.loads(python("-c", MEASURE, name, precision).splitlines()[-1])
    assert predicted == pytest.approx(real, rel=0.2)


@pytest.mark.parametrize("step", [step, reading_step])
def test_nothing_is_changed(step):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    step(model, BATCH).backward()
    optimizer.step()

    def state():
        gradients = [each.grad for each in model.parameters()]
        moments = optimizer.state_dict()["state"]
        return [model.state_dict(), gradients, moments, torch.get_rng_state(), random.getstate()[1]]

    before = copy.deepcopy(state())
    assert predict_peak(model, step, BATCH, batch_size=64, optimizer=optimizer).fits
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [(None, 0), (torch.optim.SGD, 0), (torch.optim.AdamW, 2), (torch.optim.Adafactor, 0.01)],
)
def test_the_optimizers_state_is_counted(optimizer, copies):
    with torch.device("meta"):  # so the model need not fit this machine
        model = nn.Sequential(nn.Linear(64, 2**16), nn.Linear(2**16, 2**16))
    parts = predict_peak(model, step, BATCH, optimizer=optimizer, device_memory="8GiB").parts
    assert parts["weights"] == parts["gradients"] == 4 * 2**16 * (65 + 2**16 + 1)
    assert parts.get("optimizer", 0) / parts["weights"] == pytest.approx(copies, abs=0.01)


def test_a_card_that_is_not_here():
    def predict(size, **more):
        return predict_peak(mlp(), step, BATCH, batch_size=size, device_memory="2GiB", **more)

    huge = predict(10**6)
    assert (huge.fits, huge.limit_bytes) == (False, 2 * GIB)
    assert huge.peak_bytes == sum(huge.parts.values())
    assert "does not fit" in str(huge) and f"{huge.largest_batch:,}" in str(huge)
    assert predict(huge.largest_batch).fits and not predict(2 * huge.largest_batch).fits
    halved = predict(10**6, precision="bf16").parts["activations"] / huge.parts["activations"]
    assert halved == pytest.approx(0.5, abs=0.1)


def test_a_step_that_reads_values_gets_the_same_figure():
    shapes, values = (
        predict_peak(mlp(), each, BATCH, batch_size=4096, device_memory="2GiB").parts["activations"]
        for each in (step, reading_step)
    )
    assert values == pytest.approx(shapes, rel=0.1)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"batch": [1, 2]}, "needs tensors"),
        ({"batch_size": 0}, "1 or more"),
        ({"precision": "half"}, "bf16"),
        ({"device_memory": 8}, "give a unit"),
        ({"step": lambda model, batch: model(batch["x"])}, "return the loss"),
    ],
)
def test_bad_input_is_refused(wrong, words):
    with pytest.raises(UserError, match=words):
        predict_peak(**{"model": mlp(), "step": step, "batch": BATCH} | wrong)


def test_a_step_that_calls_the_original_model_is_refused():
    model = mlp()
    with pytest.raises(UserError, match="that it is given"):
        predict_peak(model, lambda _, batch: step(model, batch), BATCH)
    assert model[1].num_batches_tracked == 0 and not model._forward_pre_hooks
