"""What every reader yields."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from autorule.core.errors import UsageError

MAX_ROW_CHARACTERS = 16_000_000

# Each row comes after a description of where it stands, for errors. In place of a broken row
# stands its `UsageError`, so that the reader can go on if it is asked to.
Rows = Iterator[tuple[str, Any]]

# How much some column names look like a header: 0 for not at all.
HeaderTest = Callable[[Sequence[str]], int]


def numbered(rows: Iterable[Any], source: str) -> Rows:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def too_long(where: str) -> UsageError:
    return UsageError(
        f"{where} is over {MAX_ROW_CHARACTERS:,} characters, the limit for a row. "
        "Check that each row ends with a line break, or save the rows as JSONL."
    )


def damaged(where: str) -> UsageError:
    return UsageError(
        f"{where} holds bytes that are not text. Fix it, or pass the right --encoding."
    )
