"""Folders shaped like public data sets: what is read as it is, and what gets a suggestion."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import pytest
from running import put_text

from leanloop import load_config
from leanloop.images.index import count_files, list_files
from leanloop.images.notes import Notes
from leanloop.recipe.data import build_data

DATA = load_config("data.val_fraction=0").data
KINDS = ("ant", "bee", "fly")
ALL = [(n, KINDS[n % 3]) for n in range(12)]
TRAIN, VAL = ALL[:9], ALL[9:]


def each(template, items=ALL, **more):
    return [template.format(n=n, k=k, i=n % 3, b=n // 6, p=n // 2, **more) for n, k in items]


def samples(path, label, split="train", items=ALL):
    return {p: (k, split) for p, k in zip(each(path, items), each(label, items), strict=True)}


def build(wanted, tables, others=()):
    for name in (*wanted, *others):
        put_text(Path("d", name), "")
    for name, lines in tables.items():
        put_text(Path("d", name), "\n".join(lines))


def read(*overrides):
    data, kind, notes = DATA.model_copy(update={"root": "d"}), "classification", Notes()
    if overrides:
        cfg = load_config("data.root=d", "data.val_fraction=0", *overrides)
        data, kind = cfg.data, cfg.task.name
    with suppress(ValueError):
        count_files(listing := list_files(data, kind, notes))
        base = listing.base.resolve().relative_to(Path("d").resolve())
        return {(base / f.path).as_posix(): (f.label, f.split) for f, _ in listing.entries()}, notes
    return None, notes


def split(path, label, other="val", other_path=None):
    return samples(path, label, "train", TRAIN) | samples(other_path or path, label, other, VAL)


READ = {
    "a table in each split folder": (
        split("train/{n}.jpg", "{k}", "val", "valid/{i}.jpg"),
        {
            "train/_classes.csv": ["filename, ant, bee, fly"]
            + [
                f"{n}.jpg, {int(n % 3 == 0)}, {int(n % 3 == 1)}, {int(n % 3 == 2)}"
                for n, _ in TRAIN
            ],
            "valid/_classes.csv": [
                "filename, fly, bee, ant",
                "0.jpg,0,0,1",
                "1.jpg,0,1,0",
                "2.jpg,1,0,0",
            ],
        },
    ),
    "tables named for their splits": (
        split("x/p{n}.jpg", "{k}", "test"),
        {
            "Train.csv": ["id,class", *each("p{n},{k}", TRAIN)],
            "Test.csv": ["id,class", *each("p{n},{k}", VAL)],
        },
    ),
    "lists beside class folders": (
        split("{k}/p {n}.jpg", "{k}"),
        {"train.txt": each("{k}/p {n}.jpg", TRAIN), "val.txt": each("{k}/p {n}.jpg", VAL)},
    ),
    "numbered lists beside class folders": (
        split("images/{k}/p{n}.jpg", "{k}", "test"),
        {"train.txt": each("{k}/p{n}.jpg {i}", TRAIN), "test.txt": each("{k}/p{n}.jpg {i}", VAL)},
    ),
    "lists beside a table": (
        split("p{n}.jpg", "{k}"),
        {
            "labels.csv": each("p{n}.jpg,{k}"),
            "train.txt": each("p{n}", TRAIN),
            "val.txt": each("p{n}", VAL),
        },
    ),
    "a flat test folder with other names for the classes": (
        split("Train/{k}/p{n}.jpg", "{k}", "test", "Test/p{n}.jpg"),
        {
            "Train.csv": ["Width,ClassId,Path", *each("3{n},{i},Train/{k}/p{n}.jpg", TRAIN)],
            "Test.csv": ["Width,ClassId,Path", *each("3{n},{i},Test/p{n}.jpg", VAL)],
        },
    ),
    "a validation column": (
        split("p{n}.jpg", "{k}"),
        {
            "l.csv": [
                "name,label,is_valid",
                *each("p{n},{k},False", TRAIN),
                *each("p{n},{k},True", VAL),
            ]
        },
    ),
    "a split column beside class folders": (
        split("{k}/p{n}.jpg", "{k}", "test"),
        {"l.csv": ["name,label,set", *each("p{n},{i},train", TRAIN), *each("p{n},{i},test", VAL)]},
    ),
    "a class called test": (
        samples("p{n}.jpg", "{k}") | {"q.jpg": ("test", "train")},
        {
            "l.csv": ["f,ant,bee,fly,test", "q,0,0,0,1"]
            + [f"p{n},{'0,' * (n % 3)}1" for n, _ in ALL]
        },
    ),
    "another machine's paths": (
        samples("pics/é {n}.jpg", "{k}"),
        {"l.csv": ["image,label", *each("s3://bucket/raw/{e}{n}.jpg?v=2,{k}", e=quote("é "))]},
    ),
    "labels that cut across batches": (
        samples("2024-0{b}/p{n}.jpg", "{k}"),
        {"l.jsonl": each('{{"file": "p{n}.jpg", "label": "{k}"}}')},
    ),
    "labels that rename the folders": (
        samples("{k}/p{n}.jpg", "{k}"),
        {"l.csv": ["f,label", *each("p{n},{i}")]},
    ),
    "another fact that cuts across": (
        samples("{k}/p{n}.jpg", "{k}"),
        {"l.csv": ["f,camera", *each("p{n},c{b}")]},
    ),
    "a table of some images": (
        samples("{k}/p{n}.jpg", "{k}"),
        {"test.csv": ["f,label", *each("p{n},{b}", ALL[3:])]},
    ),
    "a list of the classes": (samples("images/{k}/p{n}.jpg", "{k}"), {"labels.txt": KINDS}),
    "a column that only mentions a test": (
        samples("p{n}.jpg", "{k}"),
        {"l.csv": ["f,label,pcr_test", *each("p{n},{k},0", TRAIN), *each("p{n},{k},1", VAL)]},
    ),
    "predictions for a flat test folder": (
        samples("train/{k}/p{n}.jpg", "{k}"),
        {"test_predictions.csv": ["f,label", *each("t{n},{k}")]},
        each("test/t{n}.jpg"),
    ),
    "labels with spaces in a list": (
        samples("p{n}.jpg", "{k}", items=TRAIN) | samples("p{n}.jpg", "red {k}", items=VAL),
        {"labels.txt": each("p{n} {k}", TRAIN) + each("p{n} red {k}", VAL)},
    ),
    "a header without a cell for the files": (
        samples("p{n}.jpg", "{k}"),
        {"labels.txt": ["12", "other label", *each("p{n}.jpg {b} {k}")]},
    ),
    "a short list beside a table": (
        samples("p{n}.jpg", "{k}"),
        {"labels.csv": each("p{n}.jpg,{k}"), "bad_train_images.txt": each("p{n}.jpg", VAL)},
    ),
    "labels that look like the files' numbers": (
        samples("all/{n}.jpg", "{i}"),
        {"labels.txt": each("/mnt/old/{n}.jpg {i}")},
    ),
    "netpbm": (samples("{k}/{n}.pgm", "{k}"), {}),
}


@pytest.mark.parametrize("name", READ)
def test_what_is_read_as_it_is(name):
    build(*READ[name])
    found, notes = read()
    assert found == READ[name][0]
    assert "unclear" not in notes.origin


def several(n):
    return sorted({KINDS[n % 3], KINDS[n // 4]})


SUGGESTED = {
    "a table with an unknown heading": (
        samples("part{b}/p{n}.jpg", "{k}"),
        {"meta/info.csv": ["case_id,image,finding,age", *each("c{p},p{n},{k},3{n}")]},
    ),
    "a coarser table": (
        samples("patient{p}/p{n}.jpg", "{b}"),
        {"l.csv": ["image,label", *each("p{n},{b}")]},
    ),
    "one of two tables": (
        samples("p{n}.jpg", "{k}"),
        {"a.csv": ["f,label", *each("p{n},{b}")], "b.csv": ["f,label", *each("p{n},{k}")]},
    ),
    "the second label column": (
        samples("p{n}.jpg", "{k}"),
        {"l.csv": ["f,class,species", *each("p{n},{b},{k}")]},
    ),
    **{
        f"labels joined by {mark!r}": (
            {f"p{n}.jpg": (str(several(n)).replace("'", '"'), "train") for n, _ in ALL},
            {"l.tsv": ["f\ttags", *(f"p{n}\t{mark.join(several(n))}" for n, _ in ALL)]},
        )
        for mark in (" ", ",", ";")
    },
    "a column for each of several labels": (
        {f"p{n}.jpg": (str(several(n)).replace("'", '"'), "train") for n, _ in ALL},
        {
            "l.csv": ["f,ant,bee,fly"]
            + [f"p{n}," + ",".join(str(int(k in several(n))) for k in KINDS) for n, _ in ALL]
        },
    ),
    "measurements": (samples("p{n}.jpg", "{n}.5"), {"l.csv": ["f,weight", *each("p{n},{n}.50")]}),
    "ages": (samples("p{n}.jpg", "2{n}.0"), {"l.csv": ["f,age", *each("p{n},2{n}")]}),
    "lists elsewhere": (
        split("{k}/p{n}.jpg", "{k}", "test"),
        {"sets/main/train.txt": each("p{n}", TRAIN), "sets/main/test.txt": each("p{n}", VAL)},
    ),
    "a test list alone": (
        split("{k}/p{n}.jpg", "{k}", "test"),
        {"test_list.txt": each("p{n}.jpg", VAL)},
    ),
    "a test list beside a table": (
        split("images/p{n}.jpg", "{k}", "test"),
        {"entries.csv": each("p{n}.jpg,{k}"), "test_list.txt": each("p{n}.jpg", VAL)},
    ),
    "a column that marks the training images": (
        split("p{n}.jpg", "{k}"),
        {"l.csv": ["f,label,is_train", *each("p{n},{k},1", TRAIN), *each("p{n},{k},0", VAL)]},
    ),
    "a split in numbers": (
        split("p{n}.jpg", "{k}", "test"),
        {"l.csv": ["f,label,split", *each("p{n},{k},0", TRAIN), *each("p{n},{k},2", VAL)]},
    ),
    "such a column beside class folders": (
        split("{k}/p{n}.jpg", "{k}"),
        {"l.csv": ["f,label,is_train", *each("p{n},{k},1", TRAIN), *each("p{n},{k},0", VAL)]},
    ),
    "depth maps": (samples("{k}/{n}.jpg", "{k}"), {}, each("{k}/{n}.pgm")),
    "a label before a number": (samples("images/{k}_x_{n}.jpg", "{k}_x"), {}),
    "a label after a number": (samples("{n}-{k}.jpg", "{k}"), {}),
    "masks beside the images": (
        samples("{k}/{n}.jpg", "{k}"),
        {},
        each("{k}/{n}_segmentation.png"),
    ),
    "masks in folders": (samples("{k}/images/{n}.jpg", "{k}"), {}, each("{k}/masks/{n}.jpg")),
}


@pytest.mark.parametrize("name", SUGGESTED)
def test_what_a_suggestion_puts_right(name):
    build(*SUGGESTED[name])
    found, notes = read()
    assert found != SUGGESTED[name][0]
    assert any(read(*each.overrides)[0] == SUGGESTED[name][0] for each in notes.suggestions[:3])


def test_a_split_that_only_a_table_labels_is_named():
    build(*READ["a flat test folder with other names for the classes"])
    assert "The test images are not in class folders" in " ".join(read()[1].warnings)


def test_ordinary_folders_get_no_suggestion():
    names = ["red fox", "grey wolf", "mask", "no_mask", "a,b", "17"]
    build([f"{name}/{name}_{n}.jpg" for name in names for n in range(3)], {"README.txt": ["Hello"]})
    assert not read()[1].suggestions


def test_a_column_that_groups_images_is_suggested():
    build(each("p{n}.jpg"), {"l.csv": ["f,Patient ID,label", *each("p{n},{p},{k}")]})
    (suggestion,) = read()[1].suggestions
    assert "each 'Patient ID'" in read(*suggestion.overrides)[1].origin


def test_a_refusal_to_train_shows_the_suggestions():
    build(each("{k}.{n}.jpg"), {})
    with pytest.raises(ValueError, match=r"no class folders.*\n.*add: .data.label_pattern="):
        build_data(load_config("data.root=d"))


def test_what_is_excluded_and_what_excludes_nothing():
    build(samples("{k}/{n}.jpg", "{k}"), {}, ["ant/old/1.jpg", "junk/1.jpg", "bee/x.png"])
    found, notes = read('data.exclude=["ant/old","junk/","**/*.png","*.gif"]')
    assert found == samples("{k}/{n}.jpg", "{k}")
    assert "data.exclude: nothing matches *.gif." in notes.warnings
