import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from running import put_files, put_image

from leanloop import load_config
from leanloop.vision.images.index import count_files, list_files
from leanloop.vision.images.notes import Notes
from leanloop.vision.images.reading import Reader, read_for_training

DATA = load_config("data.val_fraction=0").data


def read(root, **changes):
    """({path: (label, split)}, the warnings)"""
    data = DATA.model_copy(update={"root": str(root), **changes})
    listing, _ = Reader(read_for_training, data, "classification")(Notes())
    return {f.path: (f.label, f.split) for f, _ in listing.entries()}, " ".join(
        listing.notes.warnings
    )


def pets(*prefixes):
    return [f"{prefix}{name}/1.jpg" for prefix in prefixes for name in ("cat", "dog")]


@settings(max_examples=25)
@given(
    wrappers=st.lists(st.sampled_from(["data", "archive (1)", "pets-main"]), max_size=2),
    folders=st.tuples(
        st.sampled_from(["train", "Train", "TRAINING", "seg_train", "training set"]),
        st.sampled_from([None, "val", "Valid", "validation", "dev"]),
        st.sampled_from([None, "test", "Testing", "test_set"]),
    ),
    classes=st.sets(st.sampled_from(["train", "test", "car", "é", "10", "2", "a b"]), min_size=2),
    nested=st.sampled_from(["", "2024/june/"]),
)
def test_split_layouts(wrappers, folders, classes, nested):
    expected = {
        f"{folder}/{name}/{path}": (name, split)
        for folder, split in zip(folders, ("train", "val", "test"), strict=True)
        for name in classes
        for path in ("a.jpg", f"{nested}b.PNG")
        if folder
    }
    with tempfile.TemporaryDirectory() as root:
        for path in [*expected, ".git/x.jpg", "__MACOSX/x/x.jpg", f"{folders[0]}/@eaDir/x.jpg"]:
            file = Path(root, *wrappers, path)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        assert read(root)[0] == expected


@pytest.mark.parametrize(
    ("names", "used", "said"),
    [
        (
            ["train/1.jpg", "car/1.jpg"],
            {"train/1.jpg": ("train", "train"), "car/1.jpg": ("car", "train")},
            "",
        ),
        ([*pets("train/"), "test/1.jpg"], dict.fromkeys(pets("train/")), "not scored"),
        ([*pets("train/"), "test/unknown/1.jpg"], dict.fromkeys(pets("train/")), "not scored"),
        ([*pets("train/", "val/"), "extra/1.jpg"], dict.fromkeys(pets("train/", "val/")), "extra/"),
        (pets("train/train/", "test/test/"), dict.fromkeys(pets("train/train/", "test/test/")), ""),
        ([*pets(""), "stray.jpg"], dict.fromkeys(pets("")), "stray.jpg"),
        (
            ["cat/train/1.jpg", "cat/test/1.jpg", "dog/train/1.jpg"],
            {"cat/train/1.jpg": None, "cat/test/1.jpg": ("cat", "test"), "dog/train/1.jpg": None},
            "inside each class",
        ),
        (
            ["train/é/1.jpg", "train/b/1.jpg", "val/e\u0301/1.jpg"],
            {"train/é/1.jpg": None, "train/b/1.jpg": None, "val/e\u0301/1.jpg": ("é", "val")},
            "",
        ),
    ],
)
def test_awkward_layouts(tmp_path, names, used, said):
    found, warnings = read(put_files(tmp_path, *names))
    assert found.keys() == used.keys()
    assert all(found[path] == meaning for path, meaning in used.items() if meaning)
    assert said in warnings


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ([], "no images"),
        (["1.jpg"], "data.labels"),
        (["cat/1.jpg"], "single class, cat"),
        ([*pets("train/"), "val/cat/1.jpg", "val/Dog/1.jpg"], "alike: 'dog', 'Dog'"),
        ([*pets("train/"), "val/cat/1.jpg", "val/dogs/1.jpg"], "dogs. Did you mean dog"),
        (["Cat/1.jpg", "cat./1.jpg"], "alike: 'Cat', 'cat.'"),
        (["a/ant/1.jpg", "a/ape/1.jpg", "b/bee/1.jpg"], "a/ant, a/ape, b/bee"),
        ([*pets("train/", "test/"), "test/ant/1.jpg"], "ant"),
        ([*pets("train/"), "val/1.jpg"], "val/ has no class folders"),
        (pets("train/", "val/", "valid/"), "Both val/ and valid/"),
        (["train/1.jpg", "test/1.jpg"], "look like splits"),
        (["images/1.jpg", "masks/1.jpg"], "images/ beside masks/"),
        (["a/images/1.jpg", "a/masks/1.jpg", "b/1.jpg"], "images/ beside masks/"),
        (["a/1.jpg", "b/" * 70 + "1.jpg"], "64 folders deep"),
    ],
)
def test_unclear_layouts_are_refused_by_name(tmp_path, names, said):
    with pytest.raises(ValueError, match=said):
        read(put_files(tmp_path, *names))


def test_what_lies_beside_a_wrapper_is_named(tmp_path):
    put_files(tmp_path, "cats/2023/1.jpg", "cats/2024/1.jpg")
    (tmp_path / "dogs").mkdir()
    (tmp_path / "list.csv").touch()
    assert all(word in read(tmp_path)[1] for word in ("dogs", "list.csv", "inside cats/"))


def test_odd_names_links_and_leftovers(tmp_path):
    root = put_files(tmp_path / "d", *pets(""), "cat/download", "cat/caf\udce9.jpg", "cat/._1.jpg")
    (root / "cat/notes.txt").write_text("BMW is not a bitmap")
    (root / "bird").mkdir()
    (root / "metadata.csv").write_text("1.jpg,x\n")
    os.symlink(put_image(tmp_path / "dog/far.jpg"), root / "cat/linked.jpg")
    for name, target in (("same", "."), ("up", ".."), ("further", "../.."), ("self", "self")):
        os.symlink(target, root / "cat" / name)
    found, warnings = read(root)
    assert list(found) == [
        "cat/1.jpg",
        "cat/caf\udce9.jpg",
        "cat/download",
        "cat/linked.jpg",
        "dog/1.jpg",
    ]
    assert all(word in warnings for word in ("bird", "notes.txt", "metadata.csv"))


def test_the_split_and_fingerprint_survive_a_move_but_only_the_split_an_addition(tmp_path):
    def fingerprints(root):
        return count_files(list_files(DATA.model_copy(update={"root": str(root)}))).fingerprints

    first = put_files(tmp_path / "a", *(f"{name}/{n}.jpg" for name in "xy" for n in range(50)))
    second = shutil.copytree(first, tmp_path / "b")
    assert fingerprints(first) == fingerprints(second)
    put_files(second, "x/0a.jpg")
    assert fingerprints(first) != fingerprints(second)
    before = read(first, val_fraction=0.3)[0]
    assert 15 < sum(split == "val" for _, split in before.values()) < 45
    assert before.items() <= read(second, val_fraction=0.3)[0].items()
    assert before != read(first, val_fraction=0.3, split_seed=1)[0]
