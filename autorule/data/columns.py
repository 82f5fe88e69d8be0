"""Find a row's columns by name or by path, and notice those that nothing reads."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from autorule.core import words
from autorule.core.readers.cells import decoded, is_nan, literal, plain

Row = dict[str, Any]

ABSENT = object()
WATCHED_ROWS = 200

_CONTENT_NAMES = re.compile(r"input|context|passage|document|article|post|history|system|question")
_CONTENT_WORDS = 8


def by_plain_names(raw: Mapping[Any, Any]) -> Row:
    return {plain(name): None if is_nan(cell) else decoded(cell) for name, cell in raw.items()}


def steps(path: str) -> list[str]:
    """Of `data.answers[0].text`, or `data.answers.0.text`."""
    return [step for step in re.split(r"[.\[\]]", path) if step]


def look_up(row: Row, path: str) -> Any:
    """A column's own name may hold dots, so that is tried first."""
    if (name := plain(path)) in row:
        return row[name]
    value: Any = row
    for step in steps(path):
        value = (literal(value) or value) if isinstance(value, str) else value
        if value is None:  # An empty cell, or a header's.
            return None
        if isinstance(value, list) and re.fullmatch(r"-?\d+", step):
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        elif isinstance(value, dict):
            keys = [key for key in value if plain(key) == plain(step)]
            if not keys:
                return ABSENT
            value = value[keys[0]]
        else:
            return ABSENT
    return value


def beside(own: Mapping[Any, Any], added: Row, reserved: Collection[str] = ()) -> Row:
    """A user's columns, then ours. One of theirs with a name of ours becomes `input_NAME`."""
    kept: Row = {}
    for written, cell in own.items():
        name = str(written)
        while name in added or name in reserved or (name != str(written) and name in own):
            name = f"input_{name}"
        kept[name] = cell
    return kept | added


class Watched(Row):
    """A row that knows which of its columns were read."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class Unused:
    """Among a source's first rows."""

    def __init__(self) -> None:
        self.rows = 0
        self._seen: dict[str, str] = {}  # From each plain name, as it is written.
        self._read: set[str] = set()
        self._content: Counter[str] = Counter()

    def note(self, raw: Mapping[Any, Any], read: set[str], kept: Sequence[str]) -> None:
        """`kept` is the text that was taken. A column that only repeats it loses nothing."""
        self.rows += 1
        self._read |= read
        whole = "\n".join(kept)
        for name, cell in raw.items():
            self._seen.setdefault(plain(name), str(name))
            if plain(name) not in read:
                fewest = 1 if _CONTENT_NAMES.fullmatch(plain(name)) else _CONTENT_WORDS
                lost = [text for text in _texts(decoded(cell)) if text.strip() not in whole]
                self._content[plain(name)] += any(words.count(each) >= fewest for each in lost)

    def of(self, raw: Mapping[Any, Any]) -> Row:
        return {name: cell for name, cell in raw.items() if plain(name) not in self._read}

    @property
    def names(self) -> list[str]:
        return [written for name, written in self._seen.items() if name not in self._read]

    @property
    def with_content(self) -> list[str]:
        return [name for name in self.names if self._content[plain(name)]]


def _texts(cell: Any, depth: int = 3) -> list[str]:
    if isinstance(cell, str):
        return [cell]
    if isinstance(cell, dict):
        cell = [value for key, value in cell.items() if key not in ("role", "from")]
    inner = cell if depth and isinstance(cell, list) else ()
    return [text for each in inner for text in _texts(each, depth - 1)]
