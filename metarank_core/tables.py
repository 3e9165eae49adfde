"""The one reader for tables: delimited text as people and spreadsheets save it, and Excel workbooks."""

import codecs
import csv
import io
import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from metarank_core.errors import InputError
from metarank_core.spreadsheets import from_text

GAPS = frozenset({"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none"})

_SEPARATORS = "\t;,|"
_ROWS_SEARCHED_FOR_HEADER = 50
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?=\r|\n)', re.IGNORECASE)
# Spreadsheets put a row of units under the header, and one of totals at the end.
_UNIT = re.compile(r"[%-]|\(.*\)|\[.*\]")
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)
# For each decimal mark, the numbers that can be written with it.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} '\u2019]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    """Rows of text, each with one cell for each of `columns`. `header` holds their names as written."""

    name: str
    columns: tuple[str, ...]
    header: Row
    rows: tuple[Row, ...]
    separator: str
    # What the numbers of the rows count.
    unit: str = "line"

    def texts(self, column: str) -> list[str]:
        count = self.columns.count(column_name(column))
        if count != 1:
            fault = "more than one column" if count else "no column"
            raise InputError(f"{self.name} has {fault} {column!r}. Its columns: {', '.join(self.columns)}.")
        position = self.columns.index(column_name(column))
        return [row.cells[position] for row in self.rows]

    def has_percent_signs(self, column: str) -> bool:
        return any("%" in text for text in self.texts(column))

    def numbers(self, column: str) -> list[float | None]:
        """The column under one notation, with None for gaps. `93,1 %` is 93.1."""
        written = {
            row.line: text
            for row, text in zip(self.rows, self.texts(column), strict=True)
            if text.casefold() not in GAPS
        }
        readings = {mark: {line: _number(text, mark) for line, text in written.items()} for mark in ".,"}

        def cell(line: int) -> str:
            return f"{self.name}, line {line}: {written[line]!r} in column {column!r}"

        point_fails, comma_fails = ([line for line, value in readings[mark].items() if value is None] for mark in ".,")
        if neither := set(point_fails) & set(comma_fails):
            raise InputError(f"{cell(min(neither))} is not a number. Correct it or leave it empty.")
        if point_fails and comma_fails:
            raise InputError(
                f"{cell(point_fails[0])} has a decimal comma, but line {comma_fails[0]} has "
                f"{written[comma_fails[0]]!r}. Use one notation in the whole column."
            )
        values = readings["," if point_fails else "."]
        if not point_fails and not comma_fails:
            for line, text in written.items():
                # Only spreadsheets that write decimal commas group by points, and they separate by ";".
                if values[line] != readings[","][line] and ("," in text or self.separator == ";"):
                    raise InputError(
                        f"{cell(line)} could be {values[line]:g} or {readings[','][line]:g}. "
                        "Remove the thousands separators, or write one more decimal."
                    )
        if self.has_percent_signs(column):
            for line, text in written.items():
                if "%" not in text and 0 < abs(values[line] or 0) <= 1:
                    raise InputError(
                        f"{cell(line)} could be a share or a percentage, since other rows have a "
                        "percent sign. Use one notation in the whole column."
                    )
        return [values.get(row.line) for row in self.rows]


def column_name(text: str) -> str:
    """`Train Size` and `train-size` are both `train_size`."""
    return re.sub(r"[\s_-]+", "_", text.strip().casefold())


@lru_cache(maxsize=64)
def flag_in(text: str) -> bool | None:
    """Whether a cell says yes. A gap says no, and anything else gives None."""
    word = text.casefold()
    if word in GAPS or word in ("true", "yes", "false", "no"):
        return word in ("true", "yes")
    try:
        return {0.0: False, 1.0: True}.get(float(word.replace(",", ".")))
    except ValueError:
        return None


def number_in(text: str) -> float | None:
    """With a decimal point or, failing that, a decimal comma. None if it is no number."""
    return next((number for mark in ".," if (number := _number(text, mark)) is not None), None)


def read_table(data: bytes, name: str, *, expected: Collection[str] = ()) -> Table:
    """Read a table. Its header is the first row with most of the `expected` names, else the first full row.

    An expected column that is absent is an error only when it is asked for. Of a workbook, the first sheet with
    most of those names is read.
    """
    wanted = set(map(column_name, expected))
    return max(read_sheets(data, name, expected=expected), key=lambda table: len(wanted & set(table.columns)))


def read_sheets(data: bytes, name: str, *, expected: Collection[str] = ()) -> list[Table]:
    """As `read_table`, with a table for each visible sheet that is not empty."""
    if not name.lower().endswith(".xlsx"):
        return [_read_text(_decode(data, name), name, expected)]
    sheets = {title: text for title, text in _sheets_as_text(data, name) if text.strip()} or {"": ""}
    return [
        _read_text(text, f"{name}, sheet {title}" if len(sheets) > 1 else name, expected, "\t")
        for title, text in sheets.items()
    ]


def table_of(name: str, records: Iterable[Mapping[str, str | None]]) -> Table:
    """A row for each record. A key whose value is always None gives no column."""
    rows = [{key: cell for key, cell in record.items() if cell is not None} for record in records]
    keys = tuple(dict.fromkeys(key for row in rows for key in row))
    cells = (Row(number, tuple(row.get(key, "") for key in keys)) for number, row in enumerate(rows, start=1))
    return Table(name, tuple(map(column_name, keys)), Row(0, keys), tuple(cells), "\t", "row")


def _sheets_as_text(data: bytes, name: str) -> Iterator[tuple[str, str]]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # Some programs state them wrongly.
                    csv.writer(text := io.StringIO(), delimiter="\t").writerows(sheet.iter_rows(values_only=True))
                    yield sheet.title, text.getvalue()
    except Exception as error:  # openpyxl raises many types on damaged files.
        raise InputError(f"{name} is damaged, locked with a password, or no Excel workbook: {error}.") from error


def _read_text(text: str, name: str, expected: Collection[str], separators: str = _SEPARATORS) -> Table:
    if declared := _SEPARATOR_LINE.match(text):
        separators, text = declared[1], text[declared.end() :]
    wanted = {column_name(column) for column in expected}
    found = {separator: _find_header(text, separator, name, wanted) for separator in separators}
    separator = max(separators, key=lambda candidate: found[candidate][0])
    header = found[separator][1]
    if header is None:
        raise InputError(f"{name} is empty. A table needs a header and at least one row.")

    width = len(header.cells)
    rows = []
    for line, cells in _parse(text, separator, name):
        if line <= header.line or cells == header.cells or cells[0].startswith("```"):
            continue
        if any(cells[width:]):
            raise InputError(
                f"{name}, line {line} has more cells than the header on line {header.line}. "
                f"Put quotes around values that contain {separator!r}."
            )
        rows.append(Row(line, cells + ("",) * (width - len(cells))))
    if rows and all(_UNIT.fullmatch(cell) for cell in rows[0].cells if cell):
        del rows[0]
    if rows and _ends_in_totals(rows):
        del rows[-1]

    used = [i for i in range(width) if header.cells[i] or any(row.cells[i] for row in rows)]
    header, *rows = (Row(line, tuple(cells[i] for i in used)) for line, cells in (header, *rows))
    columns = tuple(column_name(cell) or f"column_{i}" for i, cell in enumerate(header.cells, start=1))
    return Table(name, columns, header, tuple(rows), separator)


def _ends_in_totals(rows: list[Row]) -> bool:
    """A full row may be one of data with such a name, unless it counts the ones above it."""
    last = rows[-1].cells
    counts = (str(sum(row.cells[column] == "1" for row in rows[:-1])) for column in range(1, len(last)))
    return bool(_TOTAL.fullmatch(next(filter(None, last)))) and (not all(last) or last[1:] == tuple(counts) != ())


def _decode(data: bytes, name: str) -> str:
    remedy = 'Save it as "CSV UTF-8".'
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line} is not UTF-8 text. {remedy}") from error
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text. {remedy}")
    return text


def _parse(text: str, separator: str, name: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line, odd_quotes = 1, text.count('"') % 2
    try:
        for cells in reader:
            stripped = tuple(map(from_text, map(str.strip, cells)))
            if reader.line_num > line and odd_quotes:
                raise csv.Error("a quote is never closed")
            if any(stripped):
                yield Row(line, stripped)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line} cannot be read: {error}. Check its quotes.") from error


def _find_header(text: str, separator: str, name: str, wanted: set[str]) -> tuple[tuple[int, int], Row | None]:
    """How well the separator fits (names found, rows as wide as the header), and the header under it."""
    rows = list(islice(_parse(text, separator, name), _ROWS_SEARCHED_FOR_HEADER))
    if not rows:
        return (-1, 0), None

    def filled(row: Row) -> int:
        return sum(map(bool, row.cells))

    def names_found(row: Row) -> int:
        return len(wanted.intersection(map(column_name, row.cells)))

    usual = Counter(map(filled, reversed(rows))).most_common(1)[0][0]
    # pandas leaves the header of its row numbers empty.
    first_full = next(row for row in rows if filled(row) + (filled(row) > 1 and not row.cells[0]) >= usual)
    # One name alone may be a title ("Labels") or a value, so it must stand in a row of a table's shape.
    named = [row for row in rows if names_found(row) > 1 or (filled(row) > 1 and row.line <= first_full.line)]
    header = max(named, key=names_found, default=first_full)
    if not names_found(header):
        header = first_full
    alike = sum(len(row.cells) == len(header.cells) > 1 for row in rows)
    return (names_found(header) if alike else 0, alike), header


def _number(text: str, decimal_mark: str) -> float | None:
    text = re.sub(r"\s", " ", text).replace("\u2212", "-").strip(" %")
    if not _NUMBER[decimal_mark].fullmatch(text):
        return None
    value = float(re.sub(rf"[^\deE+{decimal_mark}-]", "", text).replace(",", "."))
    return value if math.isfinite(value) else None
