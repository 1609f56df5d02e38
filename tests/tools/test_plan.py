import pytest
import torch
from running import command, settings


def test_a_batch_that_cannot_fit_is_planned_and_the_advice_fits(photos):
    huge = settings(photos, "data.image_size=128", "loader.batch_size=65536", "memory.limit=1GiB")
    plan = command("plan", "huge", *huge, "model.activations=standard").json("plan.json")
    assert not plan["fits"]
    assert plan["peak_bytes"] == sum(plan["parts"].values()) > 100 * 2**30
    split = plan["same_global_batch"]
    assert split["loader.batch_size"] * split["trainer.accumulate_steps"] == 65536
    assert plan["largest_batch"] // 2 < split["loader.batch_size"] <= plan["largest_batch"]
    assert command("plan", "advised", *huge, *plan["advice"]).json("plan.json")["fits"]


@pytest.mark.parametrize(
    ("costly", "part", "fix"),
    [
        ("data.cache=ram data.image_size=512", "cache", "data.cache=disk"),
        ("data.storage=list data.repeat_to=100000000", "index", "data.storage=mmap"),
    ],
)
def test_it_names_the_costly_part_without_allocating_it(costly, part, fix):
    plan = command("plan", "out", *settings(None, *costly.split(), "memory.limit=1GiB")).json(
        "plan.json"
    )
    assert max(plan["parts"], key=plan["parts"].get) == part
    assert plan["advice"] == [fix]


def test_a_gpu_is_planned_for_without_one(photos):
    asked = settings(photos, "trainer.device=cuda", "data.image_size=224", "loader.batch_size=2048")
    result = command("plan", "out", *asked, "memory.device_limit=8GiB", "loader.num_workers=0")
    plan = result.json("plan.json")
    device, largest = plan["device"], plan["device"]["largest_batch"]
    assert (plan["fits"], device["limit_bytes"], device["activations"]) == (False, 2**33, "lean")
    assert device["peak_bytes"] == sum(device["parts"].values())
    assert device["pinned_bytes"] == 3 * 2**29  # three batches of 294 MiB, each rounded up
    assert largest["standard"] < min(largest["checkpoint"], largest["lean"])
    assert plan["largest_batch"] == largest["lean"]
    for mode, size in largest.items():
        assert 0.7 < size * device["bytes_per_sample"][mode] / 2**33 < 0.85
    assert "an estimate" in result.output and "600 MiB for CUDA's context" in result.output


def test_a_recomputed_model_is_also_planned_without_recomputing(photos):
    resnet = [
        "model=torchvision",
        "model.name=resnet18",
        "model.pretrained=false",
        "model.dropout=0",
    ]
    words = settings(photos, *resnet, "model.activations=checkpoint", "data.image_size=128")
    result = command("plan", "out", *words, "trainer.device=cuda", "memory.device_limit=8GiB")
    each = result.json("plan.json")["device"]["bytes_per_sample"]
    assert each["standard"] > 1.1 * each["checkpoint"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_asks_for_the_size():
    assert "memory.device_limit=" in command("plan", "out", "trainer.device=cuda", status=2).output
