"""Rows from CSV, TSV and XLSX. A cell is the text that it shows, so "NA" and "007" stay."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from autorule.core.errors import UsageError, first_line
from autorule.core.files import is_damaged
from autorule.core.readers.cells import (
    MAX_ROW_CHARACTERS,
    HeaderTest,
    Rows,
    damaged,
    decoded,
    shown,
    too_long,
)

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50  # How far down the header may stand.
_MAX_COLUMNS = 16_384  # As in Excel.
_SNIFFED_CHARACTERS = 1 << 20

_Line = tuple[str, list[str] | UsageError]


def read_csv(text: IO[str], name: str, rank_header: HeaderTest) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(islice(io.StringIO(text.read(_SNIFFED_CHARACTERS)), _TITLE_ROWS))
    text.seek(0)

    def best_header(separator: str) -> tuple[int, int]:
        lines = _split(top, name, separator, skip_spaces=True)
        return max((_rank(cells, rank_header) for _, cells in lines), default=(0, 0))

    separator = max(_SEPARATORS, key=best_header)
    # Typed by hand as "a, b, c": those spaces are then no part of any cell.
    plain = _split(top, name, separator, skip_spaces=False)
    header = max((cells for _, cells in plain), key=lambda c: _rank(c, rank_header), default=[])
    spaced = isinstance(header, list) and all(cell.startswith(" ") for cell in header[1:] or [""])
    return _rows(_split(_lines(text, name), name, separator, skip_spaces=spaced), rank_header)


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:  # Inside quotes, the next row cannot be found.
            raise too_long(f"{name}, line {number}")
        yield line


def read_xlsx(file: IO[bytes], name: str, rank_header: HeaderTest) -> Rows:
    """Every sheet that has a known header, or else the first."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # About styles, which are not read.
            books = [openpyxl.load_workbook(file, True, data_only=each) for each in (True, False)]
        sheets = list(zip(*(book.worksheets for book in books), strict=True))

        def is_known(sheet: Any) -> bool:
            top = islice(_cells(sheet, name), _TITLE_ROWS)
            return any(_rank(cells, rank_header)[0] for _, cells in top)

        for sheet in list(filter(is_known, sheets)) or sheets[:1]:
            yield from _rows(_cells(sheet, name), rank_header)
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError, ValueError) as error:
        raise UsageError(
            f"{name} is not an XLSX workbook ({first_line(error)}). "
            "If it is a zip archive, unpack it; otherwise save it again."
        ) from None


def _split(
    lines: Iterable[str], name: str, separator: str, *, skip_spaces: bool
) -> Iterator[_Line]:
    record: list[str] = []  # The lines of the row that is being read.

    def recorded() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    reader = csv.reader(recorded(), delimiter=separator, strict=True, skipinitialspace=skip_spaces)
    while True:
        record.clear()
        where = f"{name}, line {(first := reader.line_num + 1)}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if separator == "\t":  # Most programs write TSV with no quoting at all.
                for number, line in enumerate(record, first):
                    where, cells = f"{name}, line {number}", line.removesuffix("\n").split("\t")
                    yield where, _checked(cells, where)
                continue
            fix = "Close its quotes, and double those inside a cell."
            yield where, UsageError(f"{where} is not a valid row ({error}). {fix}")
        else:
            yield where, _checked(cells, where)


def _checked(cells: list[str], where: str) -> list[str] | UsageError:
    if any("\0" in cell for cell in cells):
        return UsageError(f"{where} holds a NUL character, which is no text. Delete it there.")
    return damaged(where) if any(map(is_damaged, cells)) else cells


def _cells(views: tuple[Any, ...], name: str) -> Iterator[_Line]:
    from openpyxl.utils.escape import unescape

    def text(cell: Any, formula: Any) -> str:
        # A reply that starts with "=" is stored as a formula, with no result or a failed one.
        value = formula if cell.value in (None, "#NAME?") else cell.value
        if isinstance(value, str | None):
            return re.sub(r"\r\n?", "\n", unescape(value or ""))
        return shown(value, cell.number_format)

    values, formulas = views
    for sheet in views:
        sheet.reset_dimensions()  # Some writers state a wrong size.
    for number, row in enumerate(zip(values.rows, formulas.values, strict=True), 1):
        yield f"{name}, sheet {values.title}, row {number}", list(map(text, *row))


def _rank(cells: list[str] | UsageError, rank_header: HeaderTest) -> tuple[int, int]:
    """Where no header is known, the first row of several short cells is the one to complain of."""
    if isinstance(cells, UsageError) or len(cells) > _MAX_COLUMNS:
        return 0, 0
    names = [cell for cell in cells if cell.strip()]
    return rank_header(names), min(len(names), 2) if all(len(each) < 60 for each in names) else 0


def _rows(lines: Iterator[_Line], rank_header: HeaderTest) -> Rows:
    top = list(islice(lines, _TITLE_ROWS))
    at = max(range(len(top)), key=lambda at: _rank(top[at][1], rank_header), default=None)
    if at is None:
        return
    place, header = top[at]
    if isinstance(header, UsageError):
        raise header
    if len(header) > _MAX_COLUMNS:
        raise UsageError(f"{place} has over {_MAX_COLUMNS:,} columns. Check that each row ends.")
    names = [name.strip() for name in header]
    rank = rank_header(names)
    for name in {name for name in names if name and names.count(name) > 1}:
        if rank_header([each for each in names if each != name]) < rank:
            raise UsageError(f"{place}: two columns are named {name}. Rename or remove one.")

    for where, cells in chain(top[at + 1 :], lines):
        if isinstance(cells, UsageError):
            yield where, cells
        elif cells != header and any(cell.strip() for cell in cells):
            missing = len(names) - len(cells)
            is_short = missing > 0 and ", line " in where and rank_header(names[:-missing]) < rank
            if is_short or any(cell.strip() for cell in cells[len(names) :]):
                problem = f"{where} has {len(cells)} cells under {len(names)} columns."
                yield where, UsageError(f"{problem} Quote cells that hold the separator.")
            else:
                named = zip(names, cells + [""] * missing, strict=False)
                yield where, {name: decoded(cell) for name, cell in named if name}
