"""An archive reads as the folder that it would unpack to."""

import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest
import verbs
from packing import contents, put_tar, put_zip
from running import put_image, snapshot, train

from leanloop import load_config
from leanloop.data import storage
from leanloop.data.source import Unreadable
from leanloop.system.errors import Failure, UserError
from leanloop.vision.images import folder
from leanloop.vision.images.decode import read_file
from leanloop.vision.images.notes import Notes
from leanloop.vision.images.reading import Reader, read_for_training

DATA = load_config("data.val_fraction=0").data


def picture(seed):
    put_image(Path("made.jpg"), seed=seed)
    return Path("made.jpg").read_bytes()


def pictures(*names):
    return {name: picture(sum(name.encode()) + 1000 * n) for n, name in enumerate(names)}


def listed(root, **changes):
    data = DATA.model_copy(update={"root": str(Path(root).absolute()), **changes})
    return Reader(read_for_training, data, "classification")(Notes())[0]


def read(root, **changes):
    """Each file's label, split and content."""
    listing = listed(root, **changes)
    return {
        file.path: (file.label, file.split, read_file(f"{listing.base}/{file.path}"))
        for file, _ in listing.entries()
    }


def labels(root, **changes):
    return sorted(each[:2] for each in read(root, **changes).values())


PACKERS = {
    "a.zip": put_zip,
    "stored.zip": lambda path, files: put_zip(path, files, zipfile.ZIP_STORED),
    "bzip2.ZIP": lambda path, files: put_zip(path, files, zipfile.ZIP_BZIP2),
    "windows.zip": lambda path, files: put_zip(
        path, {k.replace("/", "\\"): v for k, v in files.items()}
    ),
    "a.tar": put_tar,
    "dotted.tar": lambda path, files: put_tar(path, {f"./{k}": v for k, v in files.items()}),
}


@pytest.mark.parametrize("name", PACKERS)
@pytest.mark.parametrize("has_table", [False, True])
def test_it_reads_as_its_folder(name, has_table):
    files = pictures("pets/chat é/1.jpg", "pets/chat é/no suffix", f"pets/dog/{'long/' * 30}2.jpg")
    files |= {"__MACOSX/pets/._1.jpg": b"junk", "pets/dog/Thumbs.db": b"", "pets/README": b"hello"}
    if has_table:
        files = pictures(*(f"pets/images/{n}.jpg" for n in range(4)))
        files["pets/labels.csv"] = "file,label\n0.jpg,é\n1.jpg,b\n2.jpg,é\n3.jpg,b\n".encode(
            "utf-16"
        )
    for path, content in files.items():
        Path("plain", path).parent.mkdir(parents=True, exist_ok=True)
        Path("plain", path).write_bytes(content)
    assert read(PACKERS[name](name, files)) == read("plain") != {}


def test_a_zip_whose_names_are_utf8_without_saying_so():
    content = put_zip("a.zip", pictures("cafXY/1.jpg", "tea/1.jpg")).read_bytes()
    Path("a.zip").write_bytes(content.replace(b"cafXY", "café".encode()))
    assert labels("a.zip") == [("café", "train"), ("tea", "train")]


BOTH = [("cat", "train"), ("dog", "train")]
WITH_VAL = [("cat", "train"), ("cat", "val"), ("dog", "train"), ("dog", "val")]


@pytest.mark.parametrize(
    ("archives", "expected"),
    [
        ({"cat.tar": ["1.jpg"], "dog.tar": ["1.jpg"]}, BOTH),
        ({"cat.zip": ["cat/1.jpg"], "dog.tar": ["images/1.jpg"]}, BOTH),
        ({"n01.tar": ["a.JPEG"], "n02.tar": ["b.JPEG"]}, [("n01", "train"), ("n02", "train")]),
        (
            {"n01.tar": ["day1/a.jpg", "day2/a.jpg"], "n02.tar": ["day1/a.jpg"]},
            [("n01", "train")] * 2 + [("n02", "train")],
        ),
        ({"part1.zip": ["cat/1.jpg"], "part2.zip": ["dog/1.jpg"]}, BOTH),
        ({"download.zip": ["pets/cat/1.jpg", "pets/dog/1.jpg"]}, BOTH),
        ({f"{split}.zip": ["cat/1.jpg", "dog/1.jpg"] for split in ("train", "val")}, WITH_VAL),
        (
            {f"{s}/{name}.tar": ["1.jpg"] for s in ("train", "val") for name in ("cat", "dog")},
            WITH_VAL,
        ),
        (
            {
                "train-0.tar": ["cat/1.jpg"],
                "train-1.tar": ["dog/1.jpg"],
                "val-0.tar": ["cat/1.jpg", "dog/1.jpg"],
            },
            WITH_VAL,
        ),
    ],
)
def test_a_folder_of_archives(archives, expected):
    for number, (name, paths) in enumerate(archives.items()):
        files = {path: picture(10 * number + n) for n, path in enumerate(paths)}
        (put_zip if name.endswith("zip") else put_tar)(f"data/{name}", files)
    before = snapshot(Path("data"))
    assert labels("data") == expected and snapshot(Path("data")) == before


def test_a_tar_of_a_tar_for_each_class():
    inner = {name: pictures(f"{name}_1.jpg") for name in ("cat", "dog")}
    put_tar("all.tar", {f"{k}.tar": put_tar(f"{k}.tar", v).read_bytes() for k, v in inner.items()})
    assert read("all.tar") == {
        f"{k}/{k}_1.jpg": (k, "train", *v.values()) for k, v in inner.items()
    }


def test_an_archive_beside_unpacked_images_is_left_alone():
    for name in ("cat", "dog"):
        put_image(Path("data", name, "1.jpg"), seed=len(name) + ord(name[0]))
    Path("data/backup.tar.gz").write_bytes(b"\x1f\x8b")
    assert labels("data") == BOTH and "backup.tar.gz" in str(listed("data").notes.warnings)


def test_the_names_of_shards_without_labels_are_no_classes():
    for number in range(2):
        put_tar(f"data/train-{number}.tar", pictures(f"{number}.jpg") | {f"{number}.txt": b"a cat"})
    with pytest.raises(UserError):
        read("data")


def test_one_shard_with_its_splits_in_its_keys():
    keys = {"train/a": b"cat", "train/b": b"dog", "val/a": b"cat", "val/b": b"dog"}
    files = pictures(*(f"{key}.jpg" for key in keys)) | {f"{k}.cls": v for k, v in keys.items()}
    assert labels(put_tar("all.tar", files)) == WITH_VAL


def test_each_part_keeps_its_own_table():
    for number, label in enumerate(("cat", "dog")):
        table = f"file,label\n{number}.jpg,{label}\n".encode()
        put_zip(f"data/part{number}.zip", pictures(f"images/{number}.jpg") | {"labels.csv": table})
    with pytest.raises(UserError, match=r"part1_labels\.csv"):
        read("data")


@pytest.mark.parametrize("form", ["pets-{}-00000{}", "{}{}"])
@pytest.mark.parametrize("suffix", ["cls", "json"])
def test_webdataset_shards(suffix, form):
    expected = {}
    for number, split in enumerate(["train", "train", "val"]):
        files = {}
        for key in range(4):  # the same keys in each shard
            label, content = ("cat", "dog")[key % 2], picture(10 * number + key)
            text = label if suffix == "cls" else json.dumps({"label": label, "width": 32})
            files |= {f"{key:04}.img.jpg": content, f"{key:04}.{suffix}": f"{text}\n".encode()}
            expected[content] = label, split
        put_tar(f"shards/{form.format(split, number)}.tar", files)
    assert {each[2]: each[:2] for each in read("shards").values()} == expected


def test_a_table_beside_the_archives_or_named_inside_one():
    table = b"file,label\n0.jpg,cat\n1.jpg,dog\n"
    put_zip("data/images.zip", files := pictures("0.jpg", "1.jpg"))
    Path("data/labels.csv").write_bytes(table)
    assert labels("data") == BOTH
    put_zip("all.zip", files | {"meta/a.csv": table})
    named = load_config("data.root=all.zip", "data.labels=meta/a.csv").data.labels
    assert labels("all.zip", labels=named) == BOTH
    with pytest.raises(UserError, match="does not exist"):
        labels("all.zip", labels=named.replace("a.csv", "b.csv"))


def test_no_name_becomes_a_path_and_no_link_leads_out(tmp_path):
    files = pictures("../../cat/1.jpg", "/dog/1.jpg")
    links = {
        "dog/2.jpg": "1.jpg",
        "dog/3.jpg": str(tmp_path / "made.jpg"),
        "dog/4.jpg": "4.jpg",
        "pup": "dog",
    }
    base = listed(put_tar("a.tar", files | links)).base
    assert storage.entries(base).folders == ["cat", "dog", "pup"]
    assert read_file(f"{base}/dog/2.jpg") == files["/dog/1.jpg"]
    for name in ("3.jpg", "4.jpg"):
        with pytest.raises(Unreadable, match="not a regular file"):
            read_file(f"{base}/dog/{name}")


def test_a_damaged_or_oversized_member_is_only_a_broken_file(monkeypatch):
    files = pictures("cat/1.jpg", "dog/1.jpg") | {"dog/huge.jpg": bytes(2**22)}
    content = bytearray(put_zip("a.zip", files).read_bytes())
    content[200] ^= 1
    Path("a.zip").write_bytes(content)
    for module in ("vision.images.decode", "data.storage.tree"):
        monkeypatch.setattr(f"leanloop.{module}.MAX_FILE_BYTES", 2**21)
    base = listed("a.zip").base
    with pytest.raises(Unreadable, match="damaged in its archive"):
        read_file(f"{base}/cat/1.jpg")
    monkeypatch.setattr("leanloop.data.storage.archives._inflated", None)
    with pytest.raises(Unreadable, match="over the limit"):
        read_file(f"{base}/dog/huge.jpg")


def _cut(path, keep):
    os.truncate(path, keep(path.stat().st_size))
    return path


def _encrypted(files):
    content = bytearray(put_zip("bad.zip", files).read_bytes())
    content[content.index(b"PK\1\2") + 8] |= 1
    Path("bad.zip").write_bytes(content)
    return "bad.zip"


def _first_member_only(files):
    size = len(next(iter(files.values())))
    return _cut(put_tar("bad.tar", files), lambda _: 512 + -(-size // 512) * 512)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda files: _cut(put_zip("bad.zip", files), lambda size: size - 30), "cut short"),
        (lambda files: _cut(put_tar("bad.tar", files), lambda _: 700), "cut short"),
        (lambda files: _cut(put_tar("bad.tar", files), lambda _: 0), "cut short"),
        (_first_member_only, "cut short"),
        (_encrypted, "encrypted"),
        (lambda files: put_zip("bad.zip", files, zipfile.ZIP_LZMA), "rare method"),
        (lambda files: put_tar("bad.tar", files, "w:xz"), "unxz <"),
        (
            lambda files: put_zip("bad.zip", {"a.zip": put_zip("a.zip", files).read_bytes()}),
            "other archives",
        ),
    ],
)
def test_an_archive_that_cannot_be_read_is_named(make, said):
    with pytest.raises(UserError, match=f"bad.* .*{said}"):
        read(make(pictures("cat/1.jpg", "dog/1.jpg")))


def test_the_command_for_a_compressed_tar_mends_it():
    put_tar("my pets.tar.gz", pictures("cat/1.jpg", "dog/1.jpg"), "w:gz")
    with pytest.raises(UserError) as refusal:
        read("my pets.tar.gz")
    subprocess.run(str(refusal.value).rpartition(": ")[2], shell=True, check=True)
    assert labels("my pets.plain.tar") == BOTH


def test_two_archives_with_the_same_image_are_refused():
    for number in (1, 2):
        put_zip(f"data/part{number}.zip", pictures("cat/1.jpg", f"dog/{number}.jpg"))
    with pytest.raises(UserError, match=r"part1.zip and part2.zip hold cat/1.jpg"):
        read("data")


def test_the_index_is_kept_until_an_archive_changes(monkeypatch):
    def sizes():
        cfg = load_config("data.root=a.tar", "data.cache_dir=cache", "data.val_fraction=0")
        return len(folder._index(cfg.data, "classification")[3]["train"])

    put_tar("a.tar", pictures("cat/1.jpg", "dog/1.jpg"))
    assert sizes() == 2
    with monkeypatch.context() as patch:
        patch.setattr("leanloop.vision.images.mounting.unpack", None)
        patch.setattr(folder, "Reader", None)
        assert sizes() == 2
    put_tar("a.tar", pictures("cat/1.jpg", "dog/1.jpg", "dog/2.jpg"))
    with pytest.raises(Failure, match="has changed"):
        read_file(os.path.abspath("a.tar/cat/1.jpg"))
    assert sizes() == 3 and len(os.listdir("cache")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), [("a.zip", "fork"), ("a.tar", "spawn")])
def test_it_gives_the_folders_weights_across_a_stop(name, method, photos, reference):
    archive, start = PACKERS[name](name, contents(photos)), f"loader.start_method={method}"
    train(archive, "run", "trainer.stop_after=4", "loader.num_workers=0", status=75)
    run = train(archive, "run", "loader.num_workers=2", start)
    assert run.weights == reference.weights
    assert "train/red/3.jpg" in Path("run/skipped.csv").read_text()


@pytest.mark.slow
def test_every_verb_gives_what_it_gives_for_the_folder(photos, reference):
    def results(root, out):
        words = [f"checkpoint={reference.folder}", f"data.root={root}"]
        scores = verbs.command("evaluate", f"{out}/e", *words).json("evaluation.json")
        verbs.command("predict", f"{out}/p", *words)
        verbs.command("check", f"{out}/c", f"data.root={root}", "loader.num_workers=0")
        tables = (Path(out, name).read_text() for name in ("p/predictions.csv", "c/samples.csv"))
        return scores["accuracy"], scores["samples"], *tables

    assert results(put_zip("a.zip", contents(photos)), "zipped") == results(photos, "plain")
