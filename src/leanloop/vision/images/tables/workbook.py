"""The sheets of an xlsx file, read a row at a time.

openpyxl's `load_workbook` parses all the shared text, and often every sheet, before it gives a
row. So the XML is fed from here, and openpyxl turns each row of it into values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import Element, XMLPullParser
from zipfile import ZipFile

from leanloop.data import storage
from leanloop.memory.sizes import format_size
from leanloop.vision.images.tables import limits
from leanloop.vision.images.tables.text import Records

_TAG = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_SHARED_TEXT = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"


def sheets(path: Path) -> dict[str, str]:
    """By each one's title, its file in the zip."""
    with _reader(path) as reader:
        return {
            sheet.name: link.target
            for sheet, link in reader.parser.find_sheets()
            if link.target in reader.valid_files and "chartsheet" not in link.Type
        }


def sheet_records(path: Path, part: str) -> Records:
    with _reader(path) as reader:
        book, archive = reader.wb, reader.archive
        import_module("openpyxl.styles.stylesheet").apply_stylesheet(archive, book)
        parser = import_module("openpyxl.worksheet._reader").WorkSheetParser(
            None,
            _SharedText(reader),
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )
        for row in archive.elements(part, "sheetData", "row", limits.MOST_SHEET_BYTES):
            line, cells = parser.parse_row(row)
            parser.row_dimensions.clear()  # it would keep the height of every row
            values = {cell["column"]: cell["value"] for cell in cells if cell["value"] is not None}
            yield line, [*map(values.get, range(1, max(values, default=0) + 1))]


@contextmanager
def _reader(path: Path) -> Iterator[Any]:
    with storage.open_seekable(path) as file, _Parts(file, path) as archive:
        reader = import_module("openpyxl.reader.excel").ExcelReader(file, True, keep_links=False)
        reader.archive = archive
        reader.read_manifest()
        reader.read_workbook()
        yield reader


class _Parts(ZipFile):
    """A zip whose files cannot inflate past their limits."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._path = path

    def read(self, name: Any, pwd: bytes | None = None) -> bytes:
        with self._open_within(name, limits.MOST_OTHER_PART_BYTES) as file:
            return file.read(limits.MOST_OTHER_PART_BYTES)

    def elements(self, name: str, outer: str, inner: str, most_bytes: int) -> Iterator[Element]:
        """Each `inner` element of the `outer` one. It is dropped once the next is asked for."""
        parser: Any = XMLPullParser(("start", "end"))
        outer, inner, parent, unfinished = _TAG + outer, _TAG + inner, Element(""), 0
        with self._open_within(name, most_bytes) as file:
            while block := file.read(2**14):
                if (unfinished := unfinished + len(block)) > limits.MOST_SHEET_ROW_BYTES:
                    raise self._inflates(f"a row of {name}", limits.MOST_SHEET_ROW_BYTES)
                parser.feed(block)
                for event, element in parser.read_events():
                    if element.tag == inner and event == "end":
                        yield element
                        parent.clear()
                        unfinished = 0
                    elif element.tag == outer:
                        if event == "end":
                            return
                        parent = element
        parser.close()  # which raises if the XML is cut short

    def _open_within(self, name: str, most_bytes: int) -> IO[bytes]:
        if self.getinfo(name).file_size > most_bytes:
            raise self._inflates(name, most_bytes)
        return self.open(name)

    def _inflates(self, what: str, most_bytes: int) -> limits.PastLimit:
        what = f"{what} unpacks to over {format_size(most_bytes)}"
        return limits.past_limit(self._path, what, "Save it as CSV")


class _SharedText:
    """The texts that cells refer to by number, parsed only as far as they are asked for."""

    def __init__(self, reader: Any) -> None:
        self._texts: list[str] = []
        self._unread: Iterator[Element] = iter(())
        if part := reader.package.find(_SHARED_TEXT):
            name = part.PartName[1:]
            self._unread = reader.archive.elements(name, "sst", "si", limits.MOST_SHARED_TEXT_BYTES)

    def __getitem__(self, number: int) -> str:
        while number >= len(self._texts) and (item := next(self._unread, None)) is not None:
            runs = (item, *item.findall(f"{_TAG}r"))  # a text in several fonts has a run for each
            text = "".join(run.findtext(f"{_TAG}t", "") for run in runs)
            self._texts.append(text.replace("x005F_", ""))
        return self._texts[number]
