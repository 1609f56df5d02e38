"""Folders shaped like public data sets: what is read as it is, and what is asked about."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import pytest
from running import put_text

from leanloop import load_config
from leanloop.recipe.data import build_data
from leanloop.system.errors import UserError
from leanloop.vision.images.notes import Notes, Reading, as_typed
from leanloop.vision.images.reading import Reader, read_for_training

CFG = load_config("data.val_fraction=0")
DATA = CFG.data
KINDS = ("ant", "bee", "fly")
ALL = [(n, KINDS[n % 3]) for n in range(12)]
TRAIN, VAL = ALL[:9], ALL[9:]
MANY = [(n, KINDS[n % 3]) for n in range(300)]  # more than a first look at a table takes in


def each(template, items=ALL, **more):
    return [template.format(n=n, k=k, i=n % 3, b=n // 6, p=n // 2, **more) for n, k in items]


def samples(path, label, split="train", items=ALL):
    return {p: (k, split) for p, k in zip(each(path, items), each(label, items), strict=True)}


def build(wanted, tables, others=()):
    for name in (*wanted, *others):
        put_text(Path("d", name), "")
    for name, lines in tables.items():
        put_text(Path("d", name), "\n".join(lines))


def reader_for(**changes):
    data = DATA.model_copy(update={"root": "d", **changes})
    return Reader(read_for_training, data, "classification")


def read(reader=None):
    notes = Notes()
    with suppress(UserError):
        listing, _ = (reader or reader_for())(notes)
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
    "a coarser table for folders of patients": (
        samples("patient{p}/p{n}.jpg", "{b}"),
        {"l.csv": ["image,label", *each("p{n},{b}")]},
    ),
    "a class's number beside its name": (
        samples("p{n}.jpg", "{k}"),
        {"l.csv": ["f,class_id,class_name", *each("p{n},{i},{k}")]},
    ),
    "a list that is held out beside one for training": (
        split("{k}/p{n}.jpg", "{k}", "test"),
        {"train.txt": each("p{n}", TRAIN), "holdout.txt": each("p{n}", VAL)},
    ),
    "splits inside the classes, and strays": (
        split("{k}/train/{n}.jpg", "{k}", "test", "{k}/test/{n}.jpg"),
        {},
        ["ant/preview.png", "bee/old/1.png"],
    ),
    "a test folder inside each class": (
        split("{k}/{n}.jpg", "{k}", "test", "{k}/test/{n}.jpg"),
        {},
    ),
    "a test folder beside the classes": (
        split("{k}/{n}.jpg", "{k}", "test", "test/{k}/{n}.jpg"),
        {},
    ),
    "a class and its boxes in a cell": (
        split("train/{k}/p{n}.jpg", "{k}", "val", "val/v{n}.jpg"),
        {"val_solution.csv": ["id,answer", *each("v{n},{k} 1 2 {n} 4 {k} 5 6 7 8", VAL)]},
    ),
    **{
        f"labels that are {mark}": (
            samples("p{n}.jpg", "{k}"),
            {"l.csv": ["f,label", *each("p{n},{k}"), f"q,{mark}"]},
            ["q.jpg"],
        )
        for mark in ("N/A", "NA", "#N/A", "NaN", "?", "-")
    },
    "characters that cannot be seen": (
        samples("p{n}.jpg", "red {k}"),
        {"l.csv": each("p{n},red {k}", TRAIN) + each("p{n},red\u00a0\u200b{k}\u00a0", VAL)},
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
    "a split that shows only in the last rows": (
        samples("p{n}.jpg", "{k}", items=MANY[:290])
        | samples("p{n}.jpg", "{k}", "test", MANY[290:]),
        {
            "l.csv": [
                "f,label,phase",
                *each("p{n},{k},", MANY[:290]),
                *each("p{n},{k},test", MANY[290:]),
            ]
        },
    ),
    "a class that shows only in the last rows": (
        samples("p{n}.jpg", "ant", items=MANY[:298]) | samples("p{n}.jpg", "bee", items=MANY[298:]),
        {"l.csv": ["f,ant,bee", *each("p{n},x,", MANY[:298]), *each("p{n},,x", MANY[298:])]},
    ),
    "true and false in German": (
        split("p{n}.jpg", "{k}", "test"),
        {
            "l.csv": [
                "f;label;is_test",
                *each("p{n};{k};FALSCH", TRAIN),
                *each("p{n};{k};WAHR", VAL),
            ]
        },
    ),
    "a further test set beside the classes": (
        split("{k}/{n}.jpg", "{k}", "test", "external_test/{k}/{n}.jpg"),
        {},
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


ASKED = {
    "a table with an unknown heading": (
        samples("part{b}/p{n}.jpg", "{k}"),
        {"meta/info.csv": ["case_id,image,finding,age", *each("c{p},p{n},{k},3{n}")]},
    ),
    "a coarser table": (
        samples("{k}/p{n}.jpg", "{b}"),
        {"l.csv": ["image,label", *each("p{n},{b}")]},
    ),
    "folders that a table would overrule": (
        samples("{k}/p{n}.jpg", "{k}"),
        {"l.csv": ["image,label", *each("p{n},{b}")]},
    ),
    "the same below a folder of images": (
        samples("images/{k}/p{n}.jpg", "{k}"),
        {"labels.csv": ["image,label", *each("p{n},{b}")]},
    ),
    "a table of corrections": (
        samples("{k}/p{n}.jpg", "{k}"),
        {"notes/fixed.csv": ["image,label", "p0,bee", "p1,fly"]},
    ),
    "the lower of two levels": (
        samples("a/{k}/{n}.jpg", "{k}", items=TRAIN[::3] + TRAIN[1::3])
        | samples("b/{k}/{n}.jpg", "{k}", items=TRAIN[2::3]),
        {},
    ),
    "classes in several batches": (samples("batch_{b}/{k}/{n}.jpg", "{k}"), {}),
    "a flat test folder beside the classes": (samples("{k}/{n}.jpg", "{k}"), {}, ["test/1.jpg"]),
    "a folder that a table does not hold out": (
        samples("pics/p{n}.jpg", "{k}", items=TRAIN),
        {"l.csv": ["f,label", *each("p{n},{k}")]},
        each("holdout/p{n}.jpg", VAL),
    ),
    "most files missing": (
        samples("p{n}.jpg", "{k}", items=VAL),
        {"l.csv": ["f,label", *each("p{n},{k}")]},
    ),
    "an empty label column": (
        samples("p{n}.jpg", "{k}"),
        {"l.csv": ["f,label,animal", *each("p{n},,{k}")]},
    ),
    "a fine and a coarse label": (
        samples("p{n}.jpg", "{k}"),
        {"l.csv": ["f,label,fine_label", *each("p{n},{b},{k}")]},
    ),
    "another case": (
        samples("p{n}.jpg", "{k}") | {"q.jpg": ("ant", "train")},
        {"l.csv": ["f,label", *each("p{n},{k}"), "q,Ant"]},
    ),
    "-1 among the classes' numbers": (
        samples("p{n}.jpg", "{i}"),
        {"l.csv": ["f,label", *each("p{n},{i}"), "q,-1"]},
        ["q.jpg"],
    ),
    "NA among other codes": (
        samples("p{n}.jpg", "EU") | {"q.jpg": ("NA", "train")},
        {"l.csv": ["f,label", *each("p{n},EU"), "q,NA"]},
    ),
    "a row for each label": (
        {f"p{n}.jpg": (str(several(n)).replace("'", '"'), "train") for n, _ in ALL},
        {"l.csv": ["f,label", *(f"p{n},{k}" for n, _ in ALL for k in several(n))]},
    ),
    "a list with another name": (
        split("{k}/p{n}.jpg", "{k}", "test"),
        {"held_out.txt": each("p{n}.jpg", VAL)},
    ),
    "a list for training alone": (
        samples("{k}/p{n}.jpg", "{k}", items=TRAIN),
        {"meta/train.txt": each("p{n}.jpg", TRAIN)},
        each("{k}/p{n}.jpg", VAL),
    ),
    "a column that marks what is held out": (
        split("p{n}.jpg", "{k}", "test"),
        {"l.csv": ["f,label,is_holdout", *each("p{n},{k},0", TRAIN), *each("p{n},{k},1", VAL)]},
    ),
    "such a column in a table of its own": (
        split("{k}/p{n}.jpg", "{k}", "test"),
        {"meta/m.csv": ["f,use", *each("p{n},train", TRAIN), *each("p{n},holdout", VAL)]},
    ),
    "a split that is linked by numbers": (
        samples("{k}/p{n}.jpg", "{k}"),
        {"train_test_split.txt": each("90{n} {b}")},
    ),
    "a table whose first files are missing": (
        samples("p{n}.jpg", "{k}", items=MANY[220:]),
        {"l.csv": ["f,label", *each("p{n},{k}", MANY)]},
    ),
    "a test set among the folds": (
        split("p{n}.jpg", "{k}", "test"),
        {"l.csv": ["f,label,fold", *each("p{n},{k},{i}", TRAIN), *each("p{n},{k},test", VAL)]},
    ),
    "a test list in JSON": (samples("{k}/p{n}.jpg", "{k}"), {"test_set.json": ['["p1", "p2"]']}),
    "a table that swaps the folders' names": (
        samples("{k}/p{n}.jpg", "{k}"),
        {"l.csv": ["f,label", *(f"p{n},{KINDS[(n + 1) % 3]}" for n, _ in ALL)]},
    ),
    "the same classes in two styles": (
        samples("art/{k}/{n}.jpg", "{k}") | samples("photo/{k}/{n}.jpg", "{k}"),
        {},
    ),
    "a folder called null": (samples("{k}/{n}.jpg", "{k}") | {"null/1.jpg": ("null", "train")}, {}),
    "a word among the classes' numbers": (
        samples("p{n}.jpg", "{i}"),
        {"l.csv": ["f,label", *each("p{n},{i}"), "q,None"]},
        ["q.jpg"],
    ),
    "a corrected label": (
        samples("p{n}.jpg", "{k}"),
        {"l.csv": ["f,label,label_corrected", *each("p{n},{b},{k}")]},
    ),
    "masks in another format": (samples("{k}/{n}.jpg", "{k}"), {}, each("{k}/{n}_lesion.bmp")),
    "masks with the same name": (samples("{k}/{n}.jpg", "{k}"), {}, each("{k}/{n}.png")),
    "masks with a prefix": (samples("{k}/scan_{n}.png", "{k}"), {}, each("{k}/mask_{n}.png")),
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
        for mark in " ,;|+"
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


@pytest.mark.parametrize("name", ASKED)
def test_what_is_refused_until_an_override_says_how_to_read_it(name):
    def outcomes(reader):
        found, notes = read(reader)
        if found:
            return [found]
        assert notes.suggestions, "an override that was offered leads nowhere"
        return [found for each in notes.suggestions for found in outcomes(reader.following(each))]

    build(*ASKED[name])
    assert read()[0] is None
    assert ASKED[name][0] in outcomes(reader_for())


@pytest.mark.parametrize("labels", ["a b.csv", ["a b.csv", "t.txt"], {"test": "t.txt"}, False])
def test_an_override_as_it_is_typed_means_what_was_tried(labels):
    build({}, {"a b.csv": [], "t.txt": []})
    settings = {
        "task": "multilabel",
        "data.labels": labels,
        "data.label_column": ["Finding, 1", 3],
        "data.label_separator": " " if labels else "|",
        "data.label_pattern": None if labels else r"(?:^|/)([^\W\d][^/]*?)[._ (-]*\d+\)?\.\w+$",
        "data.exclude": ["*_mask*", "held out"],
        "data.na_values": ["-1", ""],
        "data.value_range": [-1000, 0.02],
        "data.as_is": ["masks"],
    }
    settings = {key: value for key, value in settings.items() if value is not None}
    cfg = load_config("data.root=d", *as_typed(settings))
    tried = reader_for(root=cfg.data.root).following(Reading("", settings))
    names = {key.removeprefix("data.") for key in settings}
    assert cfg.data.model_dump(include=names) == tried.data.model_dump(include=names)
    assert cfg.task.name == tried.kind


def test_a_split_that_only_a_table_labels_is_named():
    build(*READ["a flat test folder with other names for the classes"])
    assert "The test images are not in class folders" in " ".join(read()[1].warnings)


PLAIN = samples("{k}/p{n}.jpg", "{k}")
FLAT = samples("images/p{n}.jpg", "{k}")
ORDINARY = {
    "a README and a licence": (PLAIN, {"README.md": ["# Insects"], "LICENSE.txt": ["Free"]}),
    "a script and its log": (PLAIN, {"train.py": [""], "test.py": [""], "train_log.txt": ["0 1"]}),
    "results and a recipe": (
        PLAIN,
        {"eval.json": ['{"acc": 0.9}'], "banana_split.txt": ["Peel it"]},
    ),
    "a list of classes": (PLAIN, {"classes.txt": KINDS, "dataset-metadata.json": ["{}"]}),
    "dates and photographers": (
        PLAIN,
        {"metadata.csv": ["file,date,photographer", *each("p{n}.jpg,2024-0{b}-1{i},ann{b}")]},
    ),
    "a date column": (FLAT, {"l.csv": ["f,label,label_date", *each("p{n},{k},2024-01-1{b}")]}),
    "who labelled it": (FLAT, {"l.csv": ["f,label,labelled_by", *each("p{n},{k},a{b}")]}),
    "sizes and boxes": (FLAT, {"l.csv": ["f,label,x,y,width", *each("p{n},{k},{p},{b},6{n}")]}),
    "a model's guess": (FLAT, {"l.csv": ["f,label,predicted_label", *each("p{n},{k},{b}")]}),
    "a control group": (FLAT, {"l.csv": ["f,label,group,valid", *each("p{n},{k},g{b},1")]}),
    "a sample submission": (
        samples("train/p{n}.jpg", "{k}"),
        {
            "train.csv": ["id,label", *each("p{n},{k}")],
            "test.csv": ["id", *each("t{n}")],
            "sample_submission.csv": ["id,label", *each("t{n},ant")],
        },
        each("test/t{n}.jpg"),
    ),
    "lists that repeat the folders": (
        split("train/{k}/p{n}.jpg", "{k}", "test", "test/{k}/p{n}.jpg"),
        {"meta/train.txt": each("p{n}", TRAIN), "meta/test.txt": each("p{n}", VAL)},
    ),
    "names of two words": (samples("{k} {b}x/p{n}.jpg", "{k} {b}x"), {}),
    "names with marks": (
        {
            f"{k}/1.jpg": (k, "train")
            for k in ("hot dog", "dog", "salt & pepper", "a,b", "test tube")
        },
        {},
    ),
    "letters in both cases": (
        samples("p{n}.jpg", "a") | {"q.jpg": ("A", "train")},
        {"l.csv": [*each("p{n},a"), "q,A"]},
    ),
    "face masks": (
        {f"{k}/{k}_{n}.jpg": (k, "train") for k in ("mask", "no_mask", "bare") for n in range(3)},
        {},
    ),
    "wine labels": (PLAIN | samples("ant/wine_label_9{n}.jpg", "ant"), {}),
    "years as folders": (samples("19{n}/p.jpg", "19{n}"), {}),
    "ten digits": (
        samples("p{n}.jpg", "{p}"),
        {"l.csv": ["f,digit", *each("p{n},{p}")]},
    ),
    "sources inside the classes": (
        samples("{k}/web/p{n}.jpg", "{k}") | samples("{k}/own/p{n}.jpg", "{k}"),
        {},
    ),
    "months inside the classes": (samples("{k}/2024-0{p}/p{n}.jpg", "{k}"), {}),
    "several formats": (PLAIN | samples("{k}/q{n}.png", "{k}"), {}),
    "a few files missing": (FLAT, {"l.csv": ["f,label", *each("p{n},{k}"), "gone,ant"]}),
    "a class called none": (
        FLAT | {"images/q.jpg": ("none", "train")},
        {"l.csv": ["f,label", *each("p{n},{k}"), "q,none"]},
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_folder_gets_no_question(name):
    build(*ORDINARY[name])
    assert read()[0] == ORDINARY[name][0]


def test_an_override_that_leaves_the_question_open_is_not_offered():
    for name in samples("train/{k}/{n}.jpg", "{k}") | samples("val/{k}/{n}.jpg", "{k}"):
        put_text(Path("d", name), Path(name).stem)
    assert [each.settings for each in read()[1].suggestions] == [{"data.as_is": ["copies"]}]


def test_a_table_of_patients_groups_class_folders():
    build(PLAIN, {"who.csv": ["f,source_video", *each("p{n},v{p}")]})
    found, notes = read()
    assert found == PLAIN and "each 'source_video'" in notes.origin


def test_a_suggestion_that_would_fail_is_not_offered():
    build(each("p{n}.jpg"), {"l.csv": ["f,label,kind,x", *each("p{n},,{k},1")]})
    with pytest.raises(UserError, match="No image has a label in 'label'") as refusal:
        build_data(CFG.replace({"data.root": "d"}))
    assert "data.label_column=kind" in str(refusal.value)
    assert "data.label_column=x" not in str(refusal.value)


def test_a_refusal_to_train_shows_the_suggestions():
    build(each("{k}.{n}.jpg"), {})
    with pytest.raises(ValueError, match=r"no class folders.*\n.*add: .data.label_pattern="):
        build_data(CFG.replace({"data.root": "d"}))


def test_what_is_excluded_and_what_excludes_nothing():
    build(samples("{k}/{n}.jpg", "{k}"), {}, ["ant/old/1.jpg", "junk/1.jpg", "bee/x.png"])
    found, notes = read(reader_for(exclude=["ant/old", "junk/", "**/*.png", "*.gif"]))
    assert found == samples("{k}/{n}.jpg", "{k}")
    assert "data.exclude: nothing matches *.gif." in notes.warnings
