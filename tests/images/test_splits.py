"""Groups and folds."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leanloop import load_config
from leanloop.images.index import list_files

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


@settings(max_examples=15)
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
    assert parts != folds(tmp_path, 4, group_column="patient", split_seed=1)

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
    write(tmp_path, "abababab", "11223341", ["train"] * 6 + ["val", "test"])
    files, notes = read(tmp_path, folds=3, group_column="patient")
    assert Counter(f.split for f in files) == {"train": 4, "val": 2, "test": 1}
    assert "val's own are left out" in notes.warnings[0]
    assert notes.warnings[1].endswith("as it is: 1.")
    with pytest.raises(ValueError, match="3 images or groups cannot fill"):
        read(tmp_path, folds=4, group_column="patient")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [("data.fold=1", "set data.folds"), ("data.folds=3 data.fold=3", "0 to 2")],
)
def test_a_fold_that_does_not_exist(overrides, said):
    with pytest.raises(ValueError, match=said):
        load_config(*overrides.split())
