import pytest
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
