import csv
import io
import json
import tempfile
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from running import put_files

from leanloop import load_config
from leanloop.recipe import build_data
from leanloop.vision.images.index import list_files
from leanloop.vision.images.notes import Notes
from leanloop.vision.images.reading import Reader

DATA = load_config("data.val_fraction=0").data


def read(root, files, content, kind="classification", name="labels.csv", **changes):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch()
    if content is not None:
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    listing = Reader(list_files, DATA.model_copy(update={"root": str(root), **changes}), kind)(
        Notes()
    )
    found = {path: (label, split) for path, label, split, *_ in listing.files}
    return found, " ".join(listing.notes.warnings)


@settings(max_examples=60)
@given(
    labels=st.lists(
        st.sampled_from(["cat", "crème brûlée", "a,b", "x;y", "007", "1", "None"]),
        min_size=2,
        max_size=6,
    ),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    header=st.sampled_from([None, ("id", "label"), ("File Name", "CLASS"), ("Bild", "Art")]),
    name=st.sampled_from(["{:03}.jpg", "{:03}", "images/{:03}.jpg", "C:\\images\\{:03}.JPG"]),
    title=st.sampled_from([[], [["My photos"], []], [["Exported labels", ""]]]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    with_split=st.booleans(),
    label_first=st.booleans(),
)
def test_tables_as_people_save_them(
    labels, delimiter, encoding, header, name, title, newline, with_split, label_first
):
    splits = [("train", "val")[n % 2] if with_split else "" for n in range(len(labels))]
    rows = [[*header, "Split"]] if header else []
    rows += [[name.format(n + 20), *row] for n, row in enumerate(zip(labels, splits, strict=True))]
    rows = [row[:2][:: -1 if label_first else 1] + row[2:] * with_split for row in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows(
        [*title, *rows, ["", ""]]
    )
    expected = {
        f"images/{n + 20:03}.jpg": row for n, row in enumerate(zip(labels, splits, strict=True))
    }
    with tempfile.TemporaryDirectory() as root:
        found, warnings = read(Path(root), expected, content := text.getvalue().encode(encoding))
    assert found == expected
    assert bool(warnings) == (encoding == "cp1252" and not content.isascii())


@pytest.mark.parametrize(
    ("files", "content", "labels"),
    [
        (["001.jpg", "002.jpg"], "id,label\n1,a\n2,b\n", "ab"),  # a spreadsheet dropped the zeros
        (["01.jpg", "1.jpg"], "id,label\n01,a\n1,b\n", "ab"),
        (["0.jpg", "1.jpg"], "label,id\n1,0\n0,1\n", "10"),
        (["0.jpg", "1.jpg"], ",file,label\n0,1.jpg,b\n1,0.jpg,a\n", "ab"),  # pandas' row numbers
        (["0.jpg", "1.jpg"], ",id,label\n0,1,b\n1,0,a\n", "ab"),
        (["1.jpg", "2.jpg"], "id,image_id,label\n1,2,b\n2,1,a\n", "ab"),
        (["images/p/x.jpg", "images/q/y.jpg"], "x.jpg,a\ny.jpg,b\n", "ab"),
        (["x.v1.jpg", "x.v2.png"], "x.v1 a\nx.v2 b\n", "ab"),
        (["x.jpg", "y.jpg"], "sep=;\nfile;width;label\nx.jpg;3;a\ny.jpg;4;b\n", "ab"),
    ],
)
def test_names_and_columns(tmp_path, files, content, labels):
    found, warnings = read(tmp_path, files, content)
    assert ("".join(found[name][0] for name in files), warnings) == (labels, "")


def test_folders_give_the_splits(tmp_path):
    found, _ = read(tmp_path, ["images/test/a.jpg", "images/train/b.jpg"], "a,x\nb,y\n")
    assert list(found.values()) == [("x", "test"), ("y", "train")]


def test_missing_unlisted_and_conflicting_are_reported(tmp_path):
    table = "gone.jpg,x\na.jpg,x\na.jpg,x\nb.jpg,x\nb.jpg,y\nb.jpg,x\nd.jpg,\n"
    found, warnings = read(tmp_path, ["a.jpg", "b.jpg", "c.jpg", "d.jpg"], table)
    assert found == {"a.jpg": ("x", "")}
    for said in (
        "no image and are left out: gone.jpg",
        "conflicting rows and are left out: b.jpg",
        "c.jpg, d.jpg",
    ):
        assert said in warnings


@pytest.mark.parametrize(
    ("files", "content", "said"),
    [
        (["a.jpg"], "file,colour,shape\na.jpg,red,round\n", "Set data.label_column"),
        (["a.jpg"], "file,label,split\na.jpg,x,fold3\n", "line 2: 'fold3'"),
        (["a.jpg"], "file,label,Set\na.jpg,x,extra\n", "'extra'"),
        (["a.jpg"], "file,label\na.jpg,x,y\n", "more cells than the header"),
        (["狗.jpg"], "file,label\n狗.jpg,x\n".encode("gbk"), "data.encoding"),
        (["1.jpg", "2.jpg"], "p,q,label\n1,2,b\n2,1,a\n", "Two columns"),
        (["a.jpg", "a.png"], "id,label\na,x\n", "a.jpg, a.png"),
        (["a.jpg"], "p,q\nr,s\n", "No column"),
        (["a.jpg"], b"PK\3\4", "workbook"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, files, content, said):
    with pytest.raises(ValueError, match=said):
        read(tmp_path, files, content)


AB = ["a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    "labels",
    [["año", "niño"], ["it\u2019s", "5 µm"], ["Öl", "perché"], ["été", "à"], ["20°C", "ação"]],
)
def test_a_western_table_is_read_and_its_encoding_named(tmp_path, labels):
    content = "file,label\na.jpg,{}\nb.jpg,{}\n".format(*labels).encode("cp1252")
    found, warnings = read(tmp_path, AB, content)
    assert [label for label, _ in found.values()] == labels
    assert "cp1252" in warnings


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp932", ["猫", "犬"]),
        ("cp932", ["ネコ", "cat"]),
        ("cp932", ["A型", "B型"]),
        ("gbk", ["猫", "狗"]),
        ("gbk", ["class_猫", "class_狗"]),
        ("cp1251", ["да", "нет"]),
        ("cp949", ["개", "새"]),
        ("big5", ["貓", "狗"]),
    ],
)
def test_another_encoding_is_asked_about(tmp_path, encoding, labels):
    content = "file,label\na.jpg,{}\nb.jpg,{}\n".format(*labels).encode(encoding)
    with pytest.raises(ValueError, match=f"add: data.encoding={encoding}"):
        read(tmp_path, AB, content)
    found, warnings = read(tmp_path, AB, content, encoding=encoding)
    assert ([label for label, _ in found.values()], warnings) == (labels, "")
    with pytest.raises(ValueError, match=r"Change data\.encoding"):
        read(tmp_path, AB, content, encoding="utf-8")


@pytest.mark.parametrize("suffix", ["jsonl", "xlsx", "parquet"])
def test_typed_formats(tmp_path, suffix):
    records = [
        {"id": 7, "label": 1.0, "is_valid": False},
        {"id": 8, "label": 2.5, "is_valid": True},
    ]
    path = tmp_path / f"meta.{suffix}"
    if suffix == "jsonl":
        path.write_text("\n\n".join(map(json.dumps, records)))
    elif suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        book = openpyxl.Workbook()
        book.active.append(["About these data"])
        sheet = book.create_sheet("labels")
        for row in ([], list(records[0]), *(list(each.values()) for each in records)):
            sheet.append(row)
        book.save(path)
    found, _ = read(tmp_path, ["007.jpg", "008.jpg"], None)
    assert found == {"007.jpg": ("1", "train"), "008.jpg": ("2.5", "val")}
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="Cannot read"):
        read(tmp_path, [], None)


@pytest.mark.parametrize(
    ("content", "changes", "labels"),
    [
        ("f,tags\na.jpg,z | x\nb.jpg,\n", {"label_separator": "|"}, [["x", "z"], []]),
        ("f,tags\na.jpg,\"['z', 'x']\"\nb.jpg,[]\n", {}, [["x", "z"], []]),
        ("f,tag\na.jpg,z\nb.jpg,z\na.jpg,x\n", {}, [["x", "z"], ["z"]]),
        ("f,x,y,age\na.jpg,1,1.0,30\nb.jpg,-1,-1,41\n", {}, [["x", "y"], []]),
        ("f,x,y\na.jpg,x,x\nb.jpg,,x\n", {}, [["x", "y"], ["y"]]),
        ("f,x,y\na.jpg,1,0\nb.jpg,N/A,1\n", {}, [["x"]]),
        ("f,x,y\na.jpg,1,0\nb.jpg,-1,\n", {"na_values": []}, [["x"], []]),
        ("f,x,y\na.jpg,1,\nb.jpg,-1,0\n", {"na_values": [-1]}, [["x"]]),
        ("f,x,y\na.jpg,1,1\nb.jpg,1,0\nTotal,2,1\n", {}, [["x", "y"], ["x"]]),
        ("f,x,y\na.jpg,1,1.0e+00\nb.jpg,1,0.00\n", {}, [["x", "y"], ["x"]]),
        ("f,tags\na.jpg,z\nb.jpg,\n", {"na_values": [""]}, [["z"]]),
        ("f,p,q\na.jpg,x,z\nb.jpg,z,\n", {"label_column": ["p", "q"]}, [["x", "z"], ["z"]]),
    ],
)
def test_several_labels(tmp_path, content, changes, labels):
    found, _ = read(tmp_path, AB, content, "multilabel", **changes)
    assert [json.loads(label) for label, _ in found.values()] == labels


def test_an_odd_cell_does_not_take_a_class_away(tmp_path):
    rows = "".join(f"{n}.jpg,{n % 2},1,{n % 3 % 2 if n else 'about 1'}\n" for n in range(12))
    with pytest.raises(ValueError, match=r"'z' of labels.csv holds 'about 1'"):
        read(tmp_path, [f"{n}.jpg" for n in range(12)], f"f,x,y,z\n{rows}", "multilabel")


@pytest.mark.parametrize("cell", ["", "-1"])
def test_a_flag_that_is_neither_0_nor_1_is_asked_about(tmp_path, cell):
    with pytest.raises(ValueError, match=r"means not known, add: .data.na_values"):
        read(tmp_path, AB, f"f,x,y\na.jpg,1,0\nb.jpg,{cell},1\n", "multilabel")


@pytest.mark.parametrize(
    ("rows", "values", "said"),
    [
        ("a.jpg;-1.5;2e3\nb.jpg;1.234;0", [[-1.5, 2000], [1.234, 0]], ""),
        ("a.jpg;1,234;1.234,5\nb.jpg;1 234,5;7", [[1.234, 1234.5], [1234.5, 7]], "decimal commas"),
        ("a.jpg;1,234;0.5\nb.jpg;1,234,567;7", [[1234, 0.5], [1234567, 7]], ""),
        ("a.jpg;NA;3\nb.jpg;;", [[None, 3]], "lack a target"),
    ],
)
def test_numbers(tmp_path, rows, values, said):
    found, warnings = read(tmp_path, AB, f"f;w;h\n{rows}", "regression", label_column=["w", "h"])
    assert [json.loads(label) for label, _ in found.values()] == values
    assert said in warnings


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("f;kg\na.jpg;7\nb.jpg;1,234", "line 3: '1,234' may have a decimal comma"),
        ("f;kg\na.jpg;7\nb.jpg;3 kg", "line 3: '3 kg' is not a number"),
        ("f;kg\na.jpg;7\nb.jpg;inf", "not a number"),
        ("f,kg\na.jpg,7\nb.jpg,1,5", "more cells than the header"),
    ],
)
def test_a_doubtful_number_is_refused(tmp_path, content, said):
    with pytest.raises(ValueError, match=said):
        read(tmp_path, AB, content, "regression", label_column="kg")


def test_a_remark_beside_a_sheets_numbers_is_named_and_not_refused(tmp_path):
    book = openpyxl.Workbook()
    for row in (["f", "kg"], ["a.jpg", 7], ["b.jpg", 1.5, "weighed twice"]):
        book.active.append(row)
    book.save(tmp_path / "labels.xlsx")
    found, warnings = read(tmp_path, AB, None, "regression", label_column="kg")
    assert [json.loads(label) for label, _ in found.values()] == [7, 1.5]
    assert "more cells than the header: b.jpg" in warnings


@pytest.mark.parametrize("setting", ["file_column", "label_column", "split_column", "group_column"])
def test_a_heading_that_is_not_there(tmp_path, setting):
    with pytest.raises(ValueError, match=f"data.{setting}: .* no column 'nope'. It has f, label"):
        read(tmp_path, AB, "f,label\na.jpg,x\n", **{setting: "nope"})


def test_a_long_table_whose_numbers_match_by_chance_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr("leanloop.vision.images.tables.table.SPARE_ROWS", 100)
    root = put_files(tmp_path / "d", *(f"{'ab'[n % 2]}/{n}.png" for n in range(24)))
    rows = (f"sensor{n},{n / 7},{n % 13}\n" for n in range(1000))
    (root / "readings.csv").write_text("".join(rows))
    assert build_data(load_config(f"data.root={root}")).classes == ["a", "b"]
