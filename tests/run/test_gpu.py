import pytest
import torch
from running import command, settings, train

from leanloop.models.densenet import densenet

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]
ON_GPU = ["trainer.device=auto", "trainer.epochs=4"]


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("activations", ["auto", "lean", "checkpoint"])
def test_it_learns_pinned_and_logs_the_device(photos, precision, activations):
    run = train(
        photos, "run", *ON_GPU, f"trainer.precision={precision}", f"model.activations={activations}"
    )
    assert run.summary["val_accuracy"] > 0.6
    assert run.summary["resolved"]["loader.pin_memory"]
    device = run.rows("memory.jsonl")[-1]["device"]
    assert min(device[f"{name}_bytes"] for name in ("allocated", "reserved", "peak", "pinned")) > 0


def test_a_gpu_run_resumes_on_the_cpu(photos):
    train(photos, "run", *ON_GPU, "trainer.stop_after=5", status=75)
    assert command("train", "run", "resume=run", "trainer.device=cpu").summary["steps"] == 24


def test_the_plan_covers_the_device(photos):
    plan = command("plan", "plan", *settings(photos, *ON_GPU)).json("plan.json")
    assert 0 < plan["device"]["peak_bytes"] < plan["device"]["limit_bytes"]


def test_lean_gradients_match():
    standard, lean = (
        densenet(3, "densenet_small", way).cuda().double() for way in ("standard", "lean")
    )
    lean.load_state_dict(standard.state_dict())
    images = torch.randn(4, 3, 40, 40, device="cuda", dtype=torch.float64)
    gradients = [
        torch.autograd.grad(m(images).square().sum(), m.parameters()) for m in (standard, lean)
    ]
    torch.testing.assert_close(*gradients, atol=1e-9, rtol=0)
