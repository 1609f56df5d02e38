import csv

import pytest
from running import command, settings

from leanloop.cli.verbs.compare import recommended

pytestmark = pytest.mark.slow


def compare(photos, *overrides):
    result = command("compare", "out", *settings(photos, "compare.steps=3", *overrides))
    assert (result.folder / "compare.png").exists()
    with (result.folder / "compare.csv").open() as file:
        return list(csv.DictReader(file)), result.output


def test_agreement_is_reported_and_a_failure_stops_nothing(photos):
    rows, output = compare(photos, "data.image_size=16,4,20", "loader.num_workers=0")
    assert [row["agrees"] for row in rows] == ["True", "", "False"]
    assert "data.image_size=13" in rows[1]["error"]
    assert "Recommended" in output


def test_a_glob_is_refused_rather_than_dropped():
    refused = command("compare", "out", "model=glob(densenet*)", "data.storage=list,mmap", status=2)
    assert "Write out a glob" in refused.output


def test_a_small_folder_shows_what_a_long_list_would_do(photos):
    (listed, mapped), _ = compare(
        photos, "data.storage=list,mmap", "data.repeat_to=400000", "compare.loader_only=true"
    )
    assert int(listed["worker_bytes"]) - int(mapped["worker_bytes"]) > 30 * 2**20
    assert mapped["agrees"] == "True"


def test_the_devices_memory_counts_before_the_hosts():
    keys = ("samples_per_second", "device_bytes", "peak_bytes")
    figures = [(100, 900, 1), (95, 400, 9), (99, 410, 5), (50, 100, 1)]
    trials = [dict(zip(keys, each, strict=True)) for each in figures]
    assert recommended(trials) is trials[2]
