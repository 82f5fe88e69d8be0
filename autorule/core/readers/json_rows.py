"""Rows from JSONL, from a JSON list, or from objects one after another, without loading it all."""

import json
import re
from typing import IO, Any

from autorule.core.errors import UsageError
from autorule.core.files import STRICT_JSON, is_damaged, json_problem, parse_json
from autorule.core.readers.cells import (
    MAX_ROW_CHARACTERS,
    Rows,
    damaged,
    numbered,
    too_long,
    within_depth,
)

_WRAPPERS = ("data", "rows", "pairs", "examples", "records", "items", "train")
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_CHUNK = 1 << 20


def read(text: IO[str], name: str, opening: str) -> Rows:
    spans_lines = opening.startswith("[") or re.match(r'\{\s*\n|\{[^\n]*[,\[{] *\n\s+["{]', opening)
    rows = _stream(text, name, opening.startswith("[")) if spans_lines else _lines(text, name)
    for where, row in rows:
        wrapped = _wrapped_rows(row)
        yield from numbered(wrapped, name) if wrapped else [(where, within_depth(row, where))]


def _wrapped_rows(row: Any) -> list[Any] | None:
    """Some tools export `{"data": [...]}`, and pandas a whole table in one object."""
    if not (isinstance(row, dict) and row):
        return None
    if isinstance(next(iter(row.values())), dict | list) and (table := _table(row)):
        return table
    if row.keys() & {"prompt", "chosen"}:
        return None
    lists = (row[key] for key in _WRAPPERS if isinstance(row.get(key), list))
    return next((each for each in lists if each and isinstance(each[0], dict)), None)


def _table(table: dict[str, Any]) -> list[Any] | None:
    """By columns, by index, split, or as a list of texts for each column."""
    cells = list(table.values())
    if all(isinstance(each, dict) and each for each in cells):
        if all(map(str.isdigit, table)):
            return cells
        if all(each.keys() == cells[0].keys() for each in cells) and all(
            map(str.isdigit, cells[0])
        ):
            return [{name: table[name][at] for name in table} for at in cells[0]]
    elif all(isinstance(each, list) and each for each in cells) and len(cells) > 1:
        if table.keys() - {"index"} == {"columns", "data"}:
            names = list(map(str, table["columns"]))
            return [
                dict(zip(names, r, strict=False)) if type(r) is list else r for r in table["data"]
            ]
        is_flat = not any(isinstance(cell, dict | list) for each in cells for cell in each)
        if is_flat and len(set(map(len, cells))) == 1 and not table.keys() & {"turns"}:
            return [dict(zip(table, row, strict=True)) for row in zip(*cells, strict=True)]
    return None


def _lines(text: IO[str], name: str) -> Rows:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        where = f"{name}, line {number}"
        if len(line) > MAX_ROW_CHARACTERS:
            yield where, too_long(where)
            while line and not line.endswith("\n"):
                line = text.readline(_CHUNK)
        elif is_damaged(line):
            yield where, damaged(where)
        elif line := line.strip().lstrip("\ufeff"):  # Joined files keep their byte-order marks.
            try:
                row = parse_json(line, where)
            except UsageError as error:
                row = error
            yield where, row


def _stream(text: IO[str], name: str, is_list: bool) -> Rows:
    """After a syntax error the next row cannot be found, so that stops the reading."""
    buffer, line = text.read(_CHUNK), 1
    counted, at = 0, buffer.index("[") + 1 if is_list else 0
    while True:
        at = _BETWEEN_ROWS.match(buffer, at).end()  # type: ignore[union-attr]
        line, counted = line + buffer.count("\n", counted, at), at
        where = f"{name}, line {line}"
        if is_list and buffer.startswith("]", at):
            if (buffer[at + 1 :] + text.read(_CHUNK)).strip():
                raise UsageError(
                    f"{where}: more follows the list's end. Give each row as an object."
                )
            return
        try:
            row, end = STRICT_JSON.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            cut_off = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            if cut_off and len(buffer) - at > MAX_ROW_CHARACTERS:
                raise too_long(where) from None
            if cut_off and (more := text.read(max(_CHUNK, len(buffer) - at))):
                buffer, counted, at = buffer[at:] + more, 0, 0
                continue
            if at == len(buffer) and not is_list:
                return
            line += buffer.count("\n", at, error.pos)
            raise json_problem(ValueError(error.msg), f"{name}, line {line}") from None
        except (ValueError, RecursionError) as error:
            raise json_problem(error, where) from None
        yield where, damaged(where) if is_damaged(buffer[at:end]) else row
        at = end
