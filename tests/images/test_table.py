import csv
import io
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leanloop.images.layout import find_layout
from leanloop.images.table import read_table


def read(root, files, content):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    layout, warnings = find_layout(root), []
    rows = read_table(layout.table, layout.base, warnings)
    return {path: (label, split) for path, label, split in rows}, " ".join(warnings)


@settings(max_examples=150)
@given(
    labels=st.lists(
        st.sampled_from(["cat", "crème brûlée", "a,b", "x;y", "007", "1", "NA"]),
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
        assert read(Path(root), expected, text.getvalue().encode(encoding)) == (expected, "")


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
    found, warnings = read(tmp_path, ["images/test/a.jpg", "images/train/b.jpg"], "a,x\nb,y\n")
    assert list(found.values()) == [("x", "test"), ("y", "train")]
    assert "test, train" in warnings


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
        (["a.jpg"], "file,colour,shape\na.jpg,red,round\n", "Head it 'label'"),
        (["a.jpg"], "file,label,split\na.jpg,x,fold3\n", "line 2: 'fold3'"),
        (["a.jpg"], "file,label,Set\na.jpg,x,holdout\n", "'holdout'"),
        (["1.jpg", "2.jpg"], "p,q,label\n1,2,b\n2,1,a\n", "Two columns"),
        (["a.jpg", "a.png"], "id,label\na,x\n", "a.jpg, a.png"),
        (["a.jpg"], "p,q\nr,s\n", "No column"),
        (["a.jpg"], b"PK\3\4", "workbook"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, files, content, said):
    with pytest.raises(ValueError, match=said):
        read(tmp_path, files, content)
