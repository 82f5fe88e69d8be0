"""Rows from CSV, TSV and XLSX. Every cell stays text, so "NA" and "007" mean what they say."""

import ast
import csv
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any

from autorule.core.errors import UsageError, first_line
from autorule.core.files import is_damaged
from autorule.data.readers.rows import MAX_ROW_CHARACTERS, HeaderTest, Rows, damaged

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50  # How far down the header may stand.
_HOLDS_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value|messages)["']\s*:""")

_Line = tuple[str, list[str] | UsageError]


def read_csv(text: IO[str], name: str, rank_header: HeaderTest) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = [line for _ in range(_TITLE_ROWS) if (line := text.readline(MAX_ROW_CHARACTERS))]

    def best_header(separator: str) -> tuple[int, int]:
        lines = _split(top, name, separator, skip_spaces=True)
        return max((_rank(cells, rank_header) for _, cells in lines), default=(0, 0))

    separator = max(_SEPARATORS, key=best_header)
    # Typed by hand as "a, b, c": those spaces are then no part of any cell.
    plain = _split(top, name, separator, skip_spaces=False)
    header = max((cells for _, cells in plain), key=lambda c: _rank(c, rank_header), default=[])
    spaced = isinstance(header, list) and all(cell.startswith(" ") for cell in header[1:] or [""])
    rest = iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")
    return _rows(_split(chain(top, rest), name, separator, skip_spaces=spaced), rank_header)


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
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=skip_spaces)
    while True:
        where = f"{name}, line {reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fix = "Close its quotes, and double those inside a cell."
            yield where, UsageError(f"{where} is not a valid row ({error}). {fix}")
        else:
            yield where, damaged(where) if any(map(is_damaged, cells)) else cells


def _cells(views: tuple[Any, ...], name: str) -> Iterator[_Line]:
    from openpyxl.utils.escape import unescape

    def text(value: Any, formula: Any) -> str:
        # A reply that starts with "=" is stored as a formula, with no result or a failed one.
        value = formula if value in (None, "#NAME?") else value
        return "" if value is None else re.sub(r"\r\n?", "\n", unescape(str(value)))

    values, formulas = views
    for sheet in views:
        sheet.reset_dimensions()  # Some writers state a wrong size.
    for number, row in enumerate(zip(values.values, formulas.values, strict=True), 1):
        yield f"{name}, sheet {values.title}, row {number}", list(map(text, *row))


def _rank(cells: list[str] | UsageError, rank_header: HeaderTest) -> tuple[int, int]:
    """Where no header is known, the first row of several short cells is the one to complain of."""
    if isinstance(cells, UsageError):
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
                yield where, {name: _decoded(cell) for name, cell in named if name}


def _decoded(cell: str) -> Any:
    """Messages reach a sheet as JSON, or as Python prints them."""
    if _HOLDS_MESSAGES.match(cell):
        # NumPy prints an array of messages without commas.
        for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(cell.strip())
                first = value[0] if isinstance(value, list) else value
                if first.keys() & {"role", "from", "messages"}:
                    return value
    return cell
