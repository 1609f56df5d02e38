"""The simulated GPU catches what it is there to catch, and `make gpu-check` runs on it."""

import json
from pathlib import Path

import pytest
from running import exhaustive, python, train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("item", "synchronizing operation"),
        ("mask", "synchronizing operation"),
        ("upload", "synchronizing operation"),
        ("mixed", "on the same device"),
    ],
)
def test_a_planted_fault_fails_the_run(photos, simulate, monkeypatch, fault, error):
    simulate()
    monkeypatch.setenv("FAULT", fault)
    run = train(photos, "run", "trainer.device=cuda", "task.name=plants.GoesBad", status=1)
    assert error in run.output


# Each measurement has an interpreter of its own, whose start takes far longer than it does here.
@pytest.mark.parametrize("change", ["check.fresh = lambda f, *args: f(*args)", exhaustive("pass")])
def test_gpu_check_writes_its_figures_and_its_table(simulate, change):
    simulate()
    script = f"import sys, gpu_check as check; {change}; sys.exit(check.main())"
    output = python("-c", script, "--small", "-k", "reads_the_card", "--out=out")
    record = json.loads(Path("out").read_text())
    checks = {name: check["figures"] for name, check in record["checks"].items()}
    assert record["passed"] and record["table"] in output
    assert "simulated GPU" in record["table"].splitlines()[0]
    assert checks["tests"].startswith("1 passed")
    assert checks["equality"]["float64"]["lean"] < 1e-9 < checks["equality"]["auto"]["lean"]
    assert checks["shortage"]["message"].startswith("The GPU ran out of memory")
    for way in checks["plan"].values():
        assert way["planned_bytes"] == pytest.approx(way["measured_bytes"], rel=0.15)


def test_an_operation_that_cannot_be_repeated_is_named(photos, simulate, monkeypatch):
    simulate()
    monkeypatch.setenv("FAULT", "unrepeatable")
    options = ["trainer.device=cuda", "task.name=plants.GoesBad", "trainer.deterministic=true"]
    assert "pool2d_backward has no repeatable" in train(photos, "run", *options, status=2).output
