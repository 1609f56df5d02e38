"""A team's own model, optimizer and scheduler, named by `_target_`."""

import re
from pathlib import Path

import own
import pytest
import running
import torch
from running import ROOT, Result, exhaustive, put_text, run_ranks
from torch.optim import lr_scheduler
from verbs import command

from leanloop import build_model, load_config
from leanloop.recipe.optimizer import build_optimizer


def rates(run):
    return [row["lr"] for row in run.rows("metrics.jsonl") if row["split"] == "train"]


@pytest.mark.slow
def test_the_guides_first_example_resumes_on_the_same_bits(tmp_path, monkeypatch):
    first = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.DOTALL)[1]
    assert first == (ROOT / "examples/experiment/plain.yaml").read_text()
    assert len(first.splitlines()) <= 15
    assert "import leanloop" not in (ROOT / "examples/plain.py").read_text()
    monkeypatch.chdir(ROOT)
    words = ["--config-dir", "examples", "experiment=plain", "trainer.device=cpu"]
    words += ["trainer.report=false"]
    whole = command("train", tmp_path / "whole", *words, "loader.num_workers=0")
    assert whole.summary["val_accuracy"] > 0.9
    cut = tmp_path / "cut"
    command("train", cut, *words, "loader.num_workers=1", "trainer.stop_after=25", status=75)
    assert command("train", cut, f"resume={cut}", "loader.num_workers=3").weights == whole.weights


SCHEDULERS = {
    "schedule=onecycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 6),
    "{_target_:%.CosineAnnealingLR}": lambda o: lr_scheduler.CosineAnnealingLR(o, 6),
    "{_target_:%.MultiStepLR,milestones:[1,4],interval:step}": lambda o: lr_scheduler.MultiStepLR(
        o, [1, 4]
    ),
    "{_target_:%.CyclicLR,base_lr:0.01,step_size_up:2}": lambda o: lr_scheduler.CyclicLR(
        o, 0.01, 0.1, 2
    ),
    "{_target_:%.SequentialLR,interval:step,milestones:[3],schedulers:[{_target_:%.LinearLR,total_iters:3},"
    "{_target_:%.ExponentialLR,gamma:0.5}]}": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=3), lr_scheduler.ExponentialLR(o, 0.5)], [3]
    ),
    "{_target_:%.SequentialLR,interval:step,milestones:[2],schedulers:[{_target_:%.LinearLR},"
    "{_target_:%.CosineAnnealingLR}]}": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.CosineAnnealingLR(o, 4)], [2]
    ),
}


def with_schedule(choice, *overrides):
    choice = choice.replace("%", "torch.optim.lr_scheduler")
    chosen = choice if choice.startswith("schedule") else f"+schedule={choice}"
    return own.settings(
        "optimizer._target_=torch.optim.SGD", "optimizer.lr=0.1", chosen, *overrides
    )


def plain_rates(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1, 0.9)
    scheduler, seen = make(optimizer), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(seen)


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice", [c if "onecycle" in c or "[2]" in c else exhaustive(c) for c in SCHEDULERS]
)
def test_a_scheduler_follows_a_plain_loop_and_resumes(choice):
    whole = command("train", "whole", *with_schedule(choice))
    assert rates(whole) == plain_rates(SCHEDULERS[choice], 6)
    command("train", "cut", *with_schedule(choice, "trainer.stop_after=2"), status=75)
    assert command("train", "cut", "resume=cut").weights == whole.weights


@pytest.mark.slow
def test_a_scheduler_by_epoch_and_in_an_extended_run():
    run = command("train", "epochs", *with_schedule("{_target_:%.StepLR,step_size:1}"))
    assert rates(run) == pytest.approx([0.1] * 3 + [0.01] * 3)

    command("train", "run", *with_schedule("schedule=onecycle"))
    longer = rates(command("train", "run", "resume=run", "trainer.epochs=4"))
    assert longer[6:] == pytest.approx(
        plain_rates(lambda o: lr_scheduler.OneCycleLR(o, 0.1, 12), 12).expected[6:]
    )
    short = with_schedule("schedule=onecycle", "+schedule.total_steps=3")
    assert "cannot advance" in command("train", "short", *short, status=2).output


@pytest.mark.slow
@pytest.mark.parametrize("pause", [3, exhaustive(4)])
def test_a_plateau_lowers_the_rate_and_resumes(pause):
    words = with_schedule("schedule=plateau", "schedule.patience=0", "+schedule.threshold=1.0")
    words += ["trainer.epochs=3"]
    whole = command("train", "whole", *words)
    losses = [row["loss"] for row in whole.rows("metrics.jsonl") if row["split"] == "val"]
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=0, threshold=1.0)
    expected = []
    for loss in losses:
        expected += [optimizer.param_groups[0]["lr"]] * 3
        plateau.step(loss)
    assert rates(whole) == pytest.approx(expected) and expected[-1] < 0.1
    command("train", "cut", *words, f"trainer.stop_after={pause}", status=75)
    assert command("train", "cut", "resume=cut").weights == whole.weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        exhaustive("{_target_:timm.optim.Lamb}"),
        "{_target_:timm.optim.create_optimizer_v2,opt:lion}",
    ],
)
def test_timms_optimizers_and_a_lazy_model_resume(optimizer):
    words = own.settings(f"+optimizer={optimizer}", "trainer.ema=0.9", model="own.lazy")
    whole = command("train", "whole", *words)
    command("train", "cut", *words, "trainer.stop_after=2", status=75)
    assert command("train", "cut", "resume=cut").weights == whole.weights


@pytest.mark.slow
def test_own_parts_resume_on_two_ranks():
    words = with_schedule("schedule=onecycle", "loader.batch_size=4")
    run_ranks("train", *words, "run_dir=whole")
    run_ranks("train", *words, "run_dir=run", "trainer.stop_after=2", status=75)
    whole = Result(Path("whole"), "")
    assert run_ranks("train", "resume=run", "loader.num_workers=1").weights == whole.weights


@pytest.mark.slow
def test_a_builders_model_may_call_view(photos):
    words = [
        *own.QUICK,
        f"data.root={photos}",
        "trainer.max_steps=2",
        "model.builder=own.build_net",
    ]
    run = command("train", "run", *words)
    assert "model.channels_last=false" in run.output
    assert run.weights == command("train", "told", *words, "model.channels_last=false").weights
    assert "Accuracy" in command("evaluate", "out", "checkpoint=run", words[-1]).output


@pytest.mark.slow
def test_the_layout_may_change_when_a_run_resumes():
    words = [*own.QUICK, own.datasets(form="pil"), "data.image_size=16", "model=densenet_small"]
    command("train", "whole", *words)
    command("train", "cut", *words, "trainer.stop_after=3", status=75)
    command("train", "cut", "resume=cut", "model.channels_last=false")
    states = (torch.load(f"{run}/checkpoints/last.pt")["model"] for run in ("whole", "cut"))
    torch.testing.assert_close(*states, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("model._target_=own.Nothing", "cannot be imported"),
        ("model._target_=own.faulty", r"KeyError at \S*own.py:\d+: 'depth'"),
        ("model._target_=own.Net +model.widht=3", "widht"),
        ("model._target_=own.Colours", "not an nn.Module"),
        ("model=torchvision model.name=resnet19", "list_models"),
    ],
)
def test_a_model_that_cannot_be_built_gets_one_line(overrides, said):
    with pytest.raises(ValueError, match=said) as caught:
        build_model(load_config(*overrides.split()), 3)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "overrides",
    [
        "model._target_=torchvision.models.shufflenet_v2_x0_5",
        "model._target_=timm.create_model +model.model_name=test_resnet",
        "model=torchvision model.name=squeezenet1_1 model.freeze=true",
        "model=torchvision model.name=mobilenet_v3_small model.dropout=0.3",
    ],
)
def test_library_models_get_the_class_count(overrides):
    model = build_model(load_config(*overrides.split()), 5)
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 5)


@pytest.mark.slow
def test_torchvision_starts_from_its_own_cache_and_predicts(photos, tmp_path, monkeypatch):
    import torchvision

    weights = torchvision.models.get_model_weights("squeezenet1_1").DEFAULT
    state = torchvision.models.squeezenet1_1().state_dict()
    put_text(file := tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2], "")
    torch.save(state, file)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    words = [*own.QUICK, f"data.root={photos}", "data.image_size=32", "model=torchvision"]
    command("train", "run", *words, "model.name=squeezenet1_1", "model.freeze=true")
    trained = torch.load("run/checkpoints/last.pt")["model"]
    assert torch.equal(trained["features.0.weight"], state["features.0.weight"])
    assert len(trained["classifier.1.bias"]) == 3
    assert (
        "Labelled 9"
        in command("predict", "out", "checkpoint=run", f"data.root={photos}/test").output
    )
    about = command("export", "out2", "checkpoint=run", "export.onnx=false").json("model.json")
    name, arguments = (about["architecture"][key] for key in ("name", "arguments"))
    torchvision.models.get_model(name, **arguments, num_classes=3).load_state_dict(trained)


def test_an_optimizers_options_reach_its_groups():
    spec = "+optimizer={_target_:torch.optim.SGD,options:{lr:0.3,weight_decay:0.2}}"
    groups = build_optimizer(load_config(spec), own.Net(3), None).param_groups
    assert {(group["lr"], group["weight_decay"]) for group in groups} == {(0.3, 0.2)}


def hidden_fc(num_classes, name):
    model = torch.nn.Module()
    model.fc, model.out, model.name = torch.nn.Linear(9, 7), torch.nn.Linear(7, num_classes), name
    return model


def test_a_hidden_layer_named_fc_is_no_head():
    model = build_model(load_config(f"model._target_={__name__}.hidden_fc", "model.freeze=true"), 3)
    assert model.out.weight.requires_grad and not model.fc.weight.requires_grad
    assert model.name == "densenet121"


@pytest.mark.slow
def test_what_a_target_cannot_take_is_said():
    for idle in ("model.pretrained=true", "data.root=.", "checkpoint=.", "+schedule.options.a=1"):
        output = command("train", "run", *own.settings(idle), status=2).output
        assert "has no effect" in output and idle.strip("+")[:9] in output
    wrong = ["+model.in_features=5", "+model.out_features=3"]
    output = running.command(
        "train", "linear", *own.settings(*wrong, model="torch.nn.Linear"), status=1
    ).output
    assert "samples of float32 [3, 8, 8]" in output
    task = own.settings("task._target_=collections.OrderedDict")
    assert "has no loss" in command("train", "task", *task, status=2).output
