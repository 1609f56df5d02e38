import csv
import shutil

import pytest
from running import put_files
from verbs import command


def samples(result):
    with (result.folder / "samples.csv").open(newline="", encoding="utf-8") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


def test_it_reports_counts_broken_files_and_twins(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "zip/photos")
    shutil.copy(root / "train/red/0.jpg", root / "train/blue/twin.jpg")
    shutil.copy(root / "train/red/1.jpg", root / "val/red/leak.jpg")
    for file in list(root.glob("train/green/*"))[4:]:
        file.unlink()
    result = command("check", "out", "data.root=zip")
    report, rows = result.json("check.json"), samples(result)
    assert report["counts"]["train"] == {"blue": 16, "green": 4, "red": 13}
    assert report["sizes"]["width"]["median"] == 32
    assert [path for path, row in rows.items() if row["status"] != "ok"] == [
        "photos/train/red/3.jpg",
        "photos/train/red/1.jpg",
    ]
    assert rows["photos/train/blue/twin.jpg"]["note"] == "identical to photos/train/red/0.jpg"
    for said in (
        "conflicting labels: photos/train/blue/twin.jpg",
        "left out: train/red/1.jpg",
        "imbalanced",
        "web page",
    ):
        assert any(said in warning for warning in report["warnings"])
    assert (result.folder / "contact_sheet.png").read_bytes().startswith(b"\x89PNG")


def test_an_untrainable_folder_exits_2(tmp_path):
    put_files(tmp_path / "one", "cat/1.jpg")
    assert (
        "single class"
        in command("check", "a", "data.root=one", status=2).json("check.json")["error"]
    )
    for file in put_files(tmp_path / "bad", *(f"{c}/{n}.jpg" for c in "ab" for n in range(4))).glob(
        "*/[123].jpg"
    ):
        file.write_bytes(b"")
    assert len(samples(command("check", "b", "data.root=bad", status=2))) == 8


def test_names_stay_text(tmp_path):
    root = put_files(
        tmp_path / "odd", "=1+1/a.jpg", "-1/a.jpg", "$\\oops$/a.jpg", "\x1b[31m/a\n.jpg"
    )
    (root / "\x1b[31m/\x1b[2J.jpg").touch()
    result = command("check", "out", "data.root=odd", "data.val_fraction=0")
    assert "\x1b" not in result.output
    assert samples(result)["'=1+1/a.jpg"]["label"] == "'=1+1"
    assert "-1" in {row["label"] for row in samples(result).values()}


@pytest.mark.slow
def test_outputs_inside_the_data_do_not_become_a_class(tmp_path):
    put_files(tmp_path, "calm/1.jpg", "calm/2.jpg", "upset/1.jpg", "upset/confusion.png")
    for run in ("outputs/first", "outputs/second"):
        report = command("check", run, "data.root=.", "data.val_fraction=0").json("check.json")
        assert report["counts"] == {"train": {"calm": 2, "upset": 2}}


def test_a_class_without_val_images_is_named(tmp_path):
    root = put_files(tmp_path / "data", "train/cat/1.jpg", "train/dog/1.jpg", "val/cat/2.jpg")
    assert "no val images of dog" in command("check", "out", f"data.root={root}").output
