"""The step against a loop written the way PyTorch's tutorials write it."""

import math
from itertools import islice

import pytest
import torch
import toy
from running import exhaustive, run_ranks
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel
from verbs import command

from leanloop import InfiniteSampler

EPOCHS, STEPS, WARM_UP = 3, 9, 2
SETTINGS = [*toy.SETTINGS, "optimizer.weight_decay=0.05"]


def rate(step):
    if step < WARM_UP:
        return (step + 1) / WARM_UP
    return (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP))) / 2


def textbook(micro_batch=8, clip=None, ema=None, sgd=False):
    """Steps of 8 samples, of which the last in each epoch has 6."""
    torch.manual_seed(0)
    model = toy.Net(None, 3)
    groups = [
        {"params": [p], "lr": 0.1 if "head" in name else 0.05, "weight_decay": 0.05 * (p.ndim > 1)}
        for name, p in model.named_parameters()
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9) if sgd else torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)

    def blend(average, current, n):
        decay = min(ema, (1 + int(n)) / (10 + int(n)))
        return decay * average + (1 - decay) * current

    average = AveragedModel(model, avg_fn=blend, use_buffers=True)
    order = iter(InfiniteSampler(toy.SAMPLES, seed=0))
    for _ in range(EPOCHS):
        for batch in torch.tensor(list(islice(order, toy.SAMPLES))).split(8):
            optimizer.zero_grad()
            for part in batch.split(micro_batch):
                loss = F.cross_entropy(model(toy.INPUTS[part]), toy.LABELS[part], reduction="sum")
                (loss / 8).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            scheduler.step()
            if ema:
                average.update_parameters(model)
    return average.module if ema else model


def trained_weights():
    return torch.load("run/checkpoints/last.pt")["model"]


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ("", {}),
        ("optimizer=sgd", {"sgd": True}),
        (
            "optimizer=sgd loader.batch_size=4 trainer.accumulate_steps=2",
            {"sgd": True, "micro_batch": 4},
        ),
        ("loader.batch_size=2 trainer.accumulate_steps=4", {"micro_batch": 2}),
        ("optimizer=sgd optimizer.clip_norm=0.3", {"sgd": True, "clip": 0.3}),
        ("trainer.ema=0.3", {"ema": 0.3}),
    ],
    ids=["plain", "sgd", "a short micro-batch", "an empty micro-batch", "clipping", "ema"],
)
def test_the_weights_equal_a_textbook_loops(overrides, options):
    command("train", "run", *SETTINGS, *overrides.split())
    expected = textbook(**options).state_dict()
    torch.testing.assert_close(trained_weights(), dict(expected), atol=1e-10, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "accumulate_steps"), [exhaustive(4, 1), (2, 2)])
def test_two_ranks_equal_a_textbook_loop(batch_size, accumulate_steps):
    split = [f"loader.batch_size={batch_size}", f"trainer.accumulate_steps={accumulate_steps}"]
    clipped = ["optimizer=sgd", "optimizer.clip_norm=0.3"]
    run_ranks("train", *SETTINGS, *split, *clipped, "run_dir=run")
    # Each rank keeps BatchNorm statistics of its own, so only the parameters can be compared.
    expected = dict(textbook(batch_size, clip=0.3, sgd=True).named_parameters())
    weights = {name: trained_weights()[name] for name in expected}
    torch.testing.assert_close(weights, expected, atol=1e-10, rtol=0)
