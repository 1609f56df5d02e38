"""Groups, copies and folds."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leanloop import load_config
from leanloop.vision.images import twins
from leanloop.vision.images.index import list_files
from leanloop.vision.images.notes import Unclear

DATA = load_config().data


def write(root, labels, groups=None, splits=None):
    lines = ["file,label,patient,split"]
    for n, label in enumerate(labels):
        Path(root, f"p{n}.jpg").touch()
        lines.append(
            f"p{n}.jpg,{label},{groups[n] if groups else ''},{splits[n] if splits else ''}"
        )
    Path(root, "labels.csv").write_text("\n".join(lines))


def read(root, kind="classification", **changes):
    listing = list_files(DATA.model_copy(update={"root": str(root), **changes}), kind)
    return [file for file, _ in listing.entries()], listing.notes


def folds(root, count, kind="classification", **changes):
    every = (read(root, kind, folds=count, fold=n, **changes)[0] for n in range(count))
    return [[file for file in files if file.split == "val"] for files in every]


@settings(max_examples=8)
@given(
    labels=st.lists(st.sampled_from("aaaabbc"), min_size=5, max_size=60), count=st.integers(2, 5)
)
def test_folds_partition_the_images_and_each_class(labels, count):
    with tempfile.TemporaryDirectory() as root:
        write(root, labels)
        parts = folds(root, count)
    assert sorted(f.path for part in parts for f in part) == sorted(
        f"p{n}.jpg" for n in range(len(labels))
    )
    assert np.ptp([len(part) for part in parts]) <= 1
    for name in set(labels):
        assert np.ptp([sum(f.label == name for f in part) for part in parts]) <= 1


def test_a_group_stays_on_one_side_and_the_folds_stay_even(tmp_path):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(80), rng.integers(1, 9, 80)).tolist()
    write(
        tmp_path, ["rare" if g % 5 == 0 and rng.random() < 0.8 else "usual" for g in groups], groups
    )
    parts = folds(tmp_path, 4, group_column="patient")
    assert sum(len({f.group for f in part}) for part in parts) == 80
    for name in ("rare", "usual"):
        assert np.ptp([sum(f.label == name for f in part) for part in parts]) <= 6
    reseeded, _ = read(tmp_path, folds=4, group_column="patient", split_seed=1)
    assert parts[0] != [file for file in reseeded if file.split == "val"]

    files, _ = read(tmp_path, group_column="patient", val_fraction=0.3)
    sides = Counter(split for _, split in {(f.group, f.split) for f in files})
    assert sides.total() == 80 and 12 < sides["val"] < 36


def test_numbers_and_rare_labels_are_spread_too(tmp_path):
    write(tmp_path, [n**2 for n in range(200)])
    means = [np.mean([float(f.label) for f in part]) for part in folds(tmp_path, 5, "regression")]
    assert np.ptp(means) < 0.05 * np.mean(means)
    write(tmp_path, ["a|z" if n < 5 else "a|b" if n % 2 else "" for n in range(200)])
    parts = folds(tmp_path, 5, "multilabel", label_separator="|")
    assert [sum("z" in f.label for f in part) for part in parts] == [1] * 5


def test_the_given_splits_stay_out_of_the_folds(tmp_path):
    write(tmp_path, "abababab", "11223345", ["train"] * 6 + ["val", "test"])
    files, notes = read(tmp_path, folds=3, group_column="patient")
    assert Counter(f.split for f in files) == {"train": 4, "val": 2, "test": 1}
    assert "val's own are left out" in notes.warnings[0]
    with pytest.raises(ValueError, match="3 images or groups cannot fill"):
        read(tmp_path, folds=4, group_column="patient")


def sides(files, key):
    """How many splits each key is in, and whether anything is held out."""
    pairs = {(key(file), file.split) for file in files}
    return max(Counter(name for name, _ in pairs).values()), any(s == "val" for _, s in pairs)


@pytest.mark.parametrize("patients", [3, 40])
def test_a_column_of_patients_groups_unasked(tmp_path, patients):
    write(tmp_path, "ab" * 60, [f"P{n % patients}" for n in range(120)])
    files, notes = read(tmp_path)
    assert sides(files, lambda file: int(file.path[1:-4]) % patients) == (1, True)
    assert "each 'patient'" in notes.origin
    assert "each path" in read(tmp_path, group_column=False)[1].origin


def test_a_class_is_never_held_out_altogether(tmp_path):
    write(tmp_path, "a" * 40 + "bbcd", [f"P{n // 2}" for n in range(44)])
    for seed in range(8):
        files, _ = read(tmp_path, val_fraction=0.5, split_seed=seed)
        assert {file.label for file in files if file.split == "train"} == set("abcd")
        assert sides(files, lambda file: file.group) == (1, True)


def test_people_who_are_the_classes_are_no_groups(tmp_path):
    write(tmp_path, "abc" * 20, "xyz" * 20)
    assert "each path" in read(tmp_path)[1].origin


def test_videos_that_the_paths_name_stay_on_one_side(tmp_path):
    for n in range(200):
        put(tmp_path / f"{'ab'[n % 2]}/video_{n % 20}/{n}.jpg", b"")
    assert sides(read(tmp_path)[0], lambda file: file.path.split("/")[1]) == (1, True)


def test_a_group_in_the_given_test_split_is_not_trained_on(tmp_path):
    write(tmp_path, "abababab", "11223341", ["train"] * 6 + ["val", "test"])
    files, notes = read(tmp_path)
    assert [file.path for file in files] == [f"p{n}.jpg" for n in range(2, 8)]
    assert "left out: p0.jpg, p1.jpg" in notes.warnings[0]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@pytest.mark.parametrize("changes", [{}, {"folds": 3}, {"folds": 3, "fold": 2}])
@pytest.mark.parametrize("most_compared", [10_000, 10])
def test_identical_files_stay_on_one_side(tmp_path, monkeypatch, changes, most_compared):
    monkeypatch.setattr(twins, "MOST_COMPARED", most_compared)
    for n in range(300):  # all of one size, and each three times
        put(tmp_path / f"{'ab'[n % 2]}/{n}.jpg", b"%03d" % (n % 100))
    files, _ = read(tmp_path, val_fraction=0.3, **changes)
    assert sides(files, lambda file: (tmp_path / file.path).read_bytes()) == (1, True)
    assert len(files) == 300 and 45 < sum(file.split == "val" for file in files) < 135


def test_copies_join_the_groups_that_they_are_in(tmp_path):
    write(tmp_path, "ab" * 60, [f"P{n // 2}" for n in range(120)])
    for n in range(120):  # a chain through each four patients
        put(tmp_path / f"p{n}.jpg", b"%d %d" % (n // 8, (n % 8 + 1) // 2))
    files, _ = read(tmp_path, val_fraction=0.4)
    assert sides(files, lambda file: int(file.path[1:-4]) // 8) == (1, True)


def test_only_a_true_copy_of_a_held_out_file_is_left_out(tmp_path):
    large = np.random.default_rng(0).bytes(3 * twins.SMALL)
    contents = {"test/a/1": large, "train/b/copy": large, "train/a/near": b"x" + large[1:]}
    for name, content in (contents | {"train/b/other": b"1"}).items():
        put(tmp_path / f"{name}.jpg", content)
    files, notes = read(tmp_path, val_fraction=0.0)
    assert {f.path for f in files} == {"test/a/1.jpg", "train/a/near.jpg", "train/b/other.jpg"}
    assert "left out: train/b/copy.jpg" in notes.warnings[0]
    assert len(read(tmp_path, val_fraction=0.0, as_is=["copies"])[0]) == 4


def test_a_val_folder_that_repeats_train_is_asked_about(tmp_path):
    for split in ("train", "val"):
        for name in "ab":
            put(tmp_path / split / name / "1.jpg", name.encode())
    with pytest.raises(Unclear, match="most of them"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [("data.fold=1", "set data.folds"), ("data.folds=3 data.fold=3", "0 to 2")],
)
def test_a_fold_that_does_not_exist(overrides, said):
    with pytest.raises(ValueError, match=said):
        load_config(*overrides.split())
