"""Whether a scheduler advances by steps or by epochs, in a run of 6 epochs of 50 steps."""

import pytest
import torch
from torch.optim import lr_scheduler as lr

from leanloop import load_config
from leanloop.recipe.schedule import build_schedule


class Mine(lr.StepLR):
    pass


def halving(optimizer):
    return lr.LambdaLR(optimizer, lambda count: 0.5**count)


def linear(optimizer, num_training_steps):
    return lr.LambdaLR(optimizer, lambda count: 1 - count / num_training_steps)


def warming(optimizer, T_max, warmup_epochs=2):
    return linear(optimizer, T_max + warmup_epochs)


def new_optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1, 0.9)


def rates(spec, *overrides, first_step=0):
    spec = spec.replace("%", "_target_:torch.optim.lr_scheduler").replace(
        "@", f"_target_:{__name__}"
    )
    cfg, optimizer = load_config(f"+schedule={{{spec}}}", *overrides), new_optimizer()
    schedule, seen = build_schedule(cfg, optimizer, 300, 50, first_step), []
    for step in range(300):
        schedule.set_rate(step)
        seen.append(optimizer.param_groups[0]["lr"])
    return seen


def plain_rates(make, every):
    scheduler, seen = make(optimizer := new_optimizer()), []
    for _ in range(300 // every):
        seen += [optimizer.param_groups[0]["lr"]] * every
        optimizer.step()
        scheduler.step()
    return pytest.approx(seen)


@pytest.mark.parametrize(
    ("spec", "make", "every"),
    [
        ("%.StepLR,step_size:2", lambda o: lr.StepLR(o, 2), 50),
        ("%.MultiStepLR,milestones:[3,90]", lambda o: lr.MultiStepLR(o, [3, 90]), 50),
        ("%.ExponentialLR,gamma:0.95", lambda o: lr.ExponentialLR(o, 0.95), 50),
        ("%.CosineAnnealingLR,T_max:6", lambda o: lr.CosineAnnealingLR(o, 6), 50),
        ("%.CosineAnnealingLR", lambda o: lr.CosineAnnealingLR(o, 300), 1),
        ("%.ConstantLR", lambda o: lr.ConstantLR(o, total_iters=300), 1),
        ("%.ConstantLR,total_iters:5", lr.ConstantLR, 50),
        ("%.OneCycleLR,epochs:6", lambda o: lr.OneCycleLR(o, 0.1, 300), 1),
        ("%.CyclicLR,base_lr:0.01,step_size_up:99", lambda o: lr.CyclicLR(o, 0.01, 0.1, 99), 1),
        ("@.linear", lambda o: linear(o, 300), 1),
        (
            "%.SequentialLR,milestones:[2],schedulers:[{%.LinearLR},{%.CosineAnnealingLR}]",
            lambda o: lr.SequentialLR(
                o, [lr.LinearLR(o, total_iters=2), lr.CosineAnnealingLR(o, 4)], [2]
            ),
            50,
        ),
    ],
)
def test_a_scheduler_advances_as_its_docs_have_it(spec, make, every):
    assert rates(spec) == plain_rates(make, every)


@pytest.mark.parametrize(
    "spec",
    [
        "@.halving",
        "@.warming",
        "@.Mine,step_size:2",
        "%.LambdaLR,lr_lambda:{_target_:builtins.float,_partial_:true}",
        "%.StepLR,step_size:100",
        "%.CosineAnnealingLR,T_max:300",
        "%.ExponentialLR,gamma:0.999",
        "%.SequentialLR,milestones:[30],schedulers:[{%.LinearLR},{%.CosineAnnealingLR}]",
        "%.ChainedScheduler,schedulers:[{%.OneCycleLR},{%.StepLR,step_size:2}]",
        "%.OneCycleLR,total_steps:6",
    ],
)
def test_a_doubtful_unit_is_asked_about(spec):
    with pytest.raises(ValueError, match=r"(?s)schedule\.interval=step.*schedule\.interval=epoch"):
        rates(spec)
    assert len(set(rates(spec, "schedule.interval=epoch"))) <= 6


def test_the_answer_holds_and_a_resumed_run_is_not_asked():
    spec = "%.StepLR,step_size:100"
    assert rates(spec, "schedule.interval=step") == plain_rates(lambda o: lr.StepLR(o, 100), 1)
    assert rates(spec, first_step=1) == [0.1] * 300


def test_a_warm_up_that_the_scheduler_would_ignore_is_refused():
    with pytest.raises(ValueError, match="warmup has no effect"):
        rates("%.StepLR,step_size:2", "schedule.warmup=0.1")
