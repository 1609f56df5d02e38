"""Tables are streamed, unrelated files are dropped early, and limits give a short error."""

import io
import json
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from leanloop import load_config
from leanloop.data import storage
from leanloop.system.errors import UserError
from leanloop.vision.images import pattern
from leanloop.vision.images.index import list_files
from leanloop.vision.images.notes import Notes
from leanloop.vision.images.tables import limits, table, text, workbook

DATA = load_config("data.val_fraction=0").data
MIB = 2**20
FLAT = {"a.jpg": "cat", "b.jpg": "dog"}
SORTED = {"cat/a.jpg": "cat", "dog/b.jpg": "dog"}
ROWS = "file,label\na.jpg,cat\nb.jpg,dog\n"


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that a file of a few MiB stands for a huge one."""
    monkeypatch.setattr(limits, "FIRST_BYTES", 2**17)
    monkeypatch.setattr(limits, "FIRST_LINES", 1000)
    monkeypatch.setattr(limits, "MOST_CHARACTERS", 200_000)
    monkeypatch.setattr(storage, "BLOCK_BYTES", 2**16)
    Path("data").mkdir()
    Path("any.csv").write_bytes(b"cr\xe8me")
    text.detect_encoding(Path("any.csv"), MIB)  # the detector loads its models on first use


def labels(images, root="data", kind="classification", **changes):
    for name in images:
        Path("data", name).parent.mkdir(exist_ok=True)
        Path("data", name).touch()
    data = DATA.model_copy(update={"root": str(Path(root).absolute()), **changes})
    return {path: label for path, label, *_ in list_files(data, kind, Notes()).files}


def with_peak(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def save_workbook(path, rows, texts="", after=""):
    """With these rows, shared texts and other elements as its XML."""
    openpyxl.Workbook().save(empty := io.BytesIO())
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    with zipfile.ZipFile(empty) as old:
        parts = {name: old.read(name).decode() for name in old.namelist()}
    parts["xl/worksheets/sheet1.xml"] = (
        f"<worksheet {space}><sheetData>{rows}</sheetData>{after}</worksheet>"
    )
    parts["xl/sharedStrings.xml"] = f"<sst {space}>{texts}</sst>"
    listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{workbook._SHARED_TEXT}"/>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace(
        "</Types>", f"{listed}</Types>"
    )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in parts.items():
            new.writestr(name, content)


def sheet_row(*numbers):
    return "<row>" + "".join(f'<c t="s"><v>{n}</v></c>' for n in numbers) + "</row>"


def shared(*texts):
    return "".join(f"<si><t>{each}</t></si>" for each in texts)


@pytest.mark.parametrize(
    ("name", "piece"),
    [
        ("sales.csv", "2024-01-01,some shop or other,12.5\n"),
        ("sales.csv", "no line break,"),
        ("sales.csv", "\n"),
        ("sales.csv", '"open\n","and again\n",'),
        ("test.txt", "a word "),
        ("log.jsonl", json.dumps({"text": "x" * 100_000}) + "\n"),
    ],
    ids=lambda each: each[:16],
)
@pytest.mark.parametrize("packing", [None, "zip", "tar"])
def test_an_unrelated_file_is_dropped_after_its_start(name, piece, packing, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", MIB)
    assert labels(SORTED) == SORTED
    Path("data", name).write_text(piece * (24 * MIB // len(piece)))
    root = f"data.{packing}" if packing else "data"
    if packing:
        pack(root)
    found, peak = with_peak(lambda: labels({}, root))
    assert found == SORTED
    assert peak < 16 * MIB


def pack(name, compression=zipfile.ZIP_DEFLATED):
    if name.endswith(".tar"):
        with tarfile.open(name, "w") as archive:
            archive.add("data", "")
        return
    with zipfile.ZipFile(name, "w", compression, compresslevel=1) as archive:
        for path in Path("data").rglob("*"):
            archive.write(path, path.relative_to("data"))


@pytest.mark.parametrize(
    "compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2]
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_table_of_many_blocks_is_read_from_a_zip(compression, suffix):
    columns = {"file": [*FLAT], "label": [*FLAT.values()], "note": ["x" * 90_000, "y" * 90_000]}
    if suffix == "csv":
        rows = [columns, *zip(*columns.values(), strict=True)]
        Path("data/labels.csv").write_text("\n".join(map(",".join, rows)))
    else:
        pyarrow.parquet.write_table(pyarrow.table(columns), "data/labels.parquet", compression=None)
    assert labels(FLAT) == FLAT
    pack("data.zip", compression)
    assert labels({}, "data.zip") == FLAT


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r"])
def test_a_late_accent_is_read_rightly_without_holding_the_table(encoding, newline):
    rows = ["file,label,note", *[f"a.jpg,cat,{'x' * 5000}"] * 2000, "b.jpg,crème,"]
    Path("data/labels.csv").write_bytes(newline.join(rows).encode(encoding))
    assert labels(FLAT) == {"a.jpg": "cat", "b.jpg": "crème"}
    _, peak = with_peak(lambda: text.detect_encoding(Path("data/labels.csv"), 2**30))
    assert peak < 4 * MIB


def test_masks_in_cells_are_neither_refused_nor_kept():
    mask = "123456 78 " * 15_000
    Path("data/labels.csv").write_text(
        "file,label,mask\n" + f"a.jpg,cat,{mask}\nb.jpg,dog,\n" * 150
    )
    found, peak = with_peak(lambda: labels(FLAT))
    assert found == FLAT
    assert peak < 12 * MIB


@pytest.mark.parametrize("images", [FLAT, SORTED])
@pytest.mark.parametrize(
    ("content", "changed", "said"),
    [
        ("file,label" + ",f" * 16_000 + "\na.jpg,cat" + ",0" * 16_000, {}, "10,000 columns"),
        (ROWS + "a.jpg," + "x" * 300_000, {}, "line 4 has over 200,000"),
        (ROWS * 200 + 'a.jpg,"cat\n' + ROWS * 9000, {}, "line 601 .* open quote"),
        (ROWS * 9000, {"MOST_BYTES": 2**18}, "it is over"),
        (ROWS * 200, {"MOST_ROWS": 500}, "500 rows"),
    ],
    ids=["columns", "cell", "quote", "bytes", "rows"],
)
def test_a_label_table_past_a_limit_is_refused(images, content, changed, said, monkeypatch):
    for name, value in changed.items():
        monkeypatch.setattr(limits, name, value)
    Path("data/labels.csv").write_text(content)
    with pytest.raises(UserError, match=f"labels.csv is past the limit.*{said}.*data.exclude"):
        labels(images)
    assert labels(SORTED, exclude=["labels.csv"]) == SORTED


def test_too_wide_a_file_that_is_unrelated_or_an_output_is_passed_over():
    Path("data/genes.csv").write_text(("0.5," * 16_000 + "\n") * 3)
    Path("data/predictions.csv").write_text("a.jpg" + ",0.5" * 16_000)
    assert labels(SORTED) == SORTED


def test_the_work_on_a_wide_table_grows_only_with_its_width(monkeypatch):
    width, calls, bare = 1000, [], table.bare
    monkeypatch.setattr(table, "bare", lambda each: calls.append(each) or bare(each))
    header = ",".join(f"c{n}" for n in range(width))
    Path("data/labels.csv").write_text(f"file,{header}\na.jpg,1{',0' * 999}\nb.jpg{',0' * 999},1")
    named = [f"C{n}" for n in range(width)]
    found = labels(FLAT, kind="multilabel", label_column=named)
    assert found == {"a.jpg": '["c0"]', "b.jpg": '["c999"]'}
    assert len(calls) < 20 * width


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        (sheet_row(0, 1) * 200_000, shared("some", "words")),
        (sheet_row(0, 1), shared("x" * 100) * 200_000),
        (sheet_row(0, 1), shared("x" * 20 * MIB)),
        ("<row><c><v>" + "1" * 20 * MIB + "</v></c></row>", ""),
    ],
    ids=["rows", "texts", "long text", "long cell"],
)
def test_an_unrelated_workbook_does_not_inflate(rows, texts):
    save_workbook("data/sales.xlsx", rows, texts)
    found, peak = with_peak(lambda: labels(SORTED))
    assert found == SORTED
    assert peak < 8 * MIB


@pytest.mark.parametrize("limit", ["SHEET", "SHARED_TEXT", "SHEET_ROW", "OTHER_PART"])
def test_a_workbook_of_labels_is_read_up_to_its_limits(limit, monkeypatch):
    rows = sheet_row(0, 1) + sheet_row(2, 3) + sheet_row(4, 5)
    in_two_fonts = "<si><r><t>d</t></r><r><t>og</t></r><rPh><t>reading</t></rPh></si>"
    texts = shared("file", "label", "a.jpg", "cat", "b.jpg") + in_two_fonts
    save_workbook("data/labels.xlsx", rows, texts, after="<hyperlink/>" * 100_000)
    assert labels(FLAT) == FLAT
    monkeypatch.setattr(limits, f"MOST_{limit}_BYTES", 100)
    with pytest.raises(UserError, match=r"labels.xlsx is past the limit.*Save it as CSV"):
        labels(FLAT)


@pytest.mark.parametrize("shape", ["one row group", "pictures", "a repeated cell"])
def test_parquet_is_read_a_little_at_a_time(shape, monkeypatch):
    monkeypatch.setattr(limits, "MOST_PAGE_BYTES", 4 * MIB)
    cells = {
        "one row group": lambda: [f"{n:0200}" for n in range(150_000)],
        "pictures": lambda: [bytes([n]) * 300_000 for n in range(100)],
        "a repeated cell": lambda: ["x" * 100_000] * 300,
    }[shape]()
    pyarrow.parquet.write_table(pyarrow.table({"x": cells}), "data/x.parquet", compression=None)
    found, peak = with_peak(lambda: labels(SORTED))  # pyarrow's reads pass through Python
    assert found == SORTED
    assert peak < 12 * MIB


def test_a_lack_of_memory_is_no_fault_of_the_table(monkeypatch):
    def fail(*_):
        raise OSError(12, "Cannot allocate memory")

    Path("data/labels.csv").write_text(ROWS)
    monkeypatch.setattr(storage, "open_stream", fail)
    with pytest.raises(MemoryError):
        labels(SORTED)


def test_a_pattern_that_backtracks_is_refused(monkeypatch):
    monkeypatch.setattr(pattern, "DEADLINE_SECONDS", 0.2)
    with pytest.raises(UserError, match=r"data.label_pattern=.*repeat inside a repeat"):
        labels(["a" * 60 + ".jpg"], label_pattern="(a+)+$")


def test_a_pattern_matches_as_in_re_however_many_paths_there_are(monkeypatch):
    monkeypatch.setattr(pattern, "PATHS_A_PROCESS", 2)
    paths = ["m²_1.jpg", "\udcff/dog_2.jpg", "3.jpg"]
    found = pattern.labels_in(iter(paths), r"(\w+)_\d")
    assert list(found) == list(zip(paths, ["m²", "dog", ""], strict=True))
