"""Raw rows from a file of any kind, one at a time. The kind is told by the content first."""

import gzip
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any

from autorule.core.errors import UsageError, first_line
from autorule.core.files import as_text, stated_encoding
from autorule.core.readers import json_rows, sheets
from autorule.core.readers.cells import HeaderTest, Rows, numbered, plain

__all__ = [
    "STDIN", "SUFFIXES", "HeaderTest", "Record", "Rows", "Source",
    "name_of", "numbered", "read_file", "read_fitting", "read_records",
]  # fmt: skip

Source = Path | Iterable[Any]  # A file, or rows in memory.

STDIN = "-"
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".gz")

_CHARACTERS_A_STRAY_NUL = 100  # With more, it is no text, or in a wide encoding.
_GZIP, _PARQUET, _ZIP, _OLD_EXCEL = b"\x1f\x8b", b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def read_file(path: Path, rank_header: HeaderTest, encoding: str | None = None) -> Rows:
    name = "standard input" if str(path) == STDIN else str(path)
    if str(path) == STDIN or not path.is_file():
        path = Path(_spooled(str(path), sys.stdin).name)
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if _start(raw).startswith(_GZIP) else raw
        try:
            yield from _read(file, name, rank_header, encoding or stated_encoding.get())
        except UnicodeError as error:
            raise UsageError(f"Cannot read {name} ({error}). Check --encoding.") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UsageError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None


class Record(dict[str, Any]):
    """A row by its columns' plain names."""

    def __init__(self, written: dict[str, Any]) -> None:
        super().__init__((plain(name), value) for name, value in written.items())
        self._written = written

    def own_columns(self, *used: str) -> dict[str, Any]:
        """The rest of it, as it was written."""
        return {name: value for name, value in self._written.items() if plain(name) not in used}


def name_of(source: Source | str) -> str:
    return str(source) if isinstance(source, Path | str) else "the data"


def read_records(path: Source, *columns: str) -> Iterator[tuple[str, Record]]:
    """Rows that must each have these columns."""
    needed = " and ".join(f"`{name}`" for name in columns)
    return read_fitting(path, lambda names: set(names) >= set(columns), needed)


def read_fitting(
    path: Source, fits: Callable[[Collection[str]], object], needed: str
) -> Iterator[tuple[str, Record]]:
    """Rows whose plain names must pass a test. `needed` says what it looks for."""
    if not isinstance(path, Path):
        rows = numbered(path, name_of(path))
    elif str(path) == STDIN or path.is_file() or path.is_fifo():
        rows = read_file(path, lambda names: bool(fits([*map(plain, names)])))
    else:
        raise UsageError(f"No file named {path}. Check the path.")
    count = 0
    for where, raw in rows:
        if isinstance(raw, UsageError):
            raise raw
        if not fits(row := Record(raw if isinstance(raw, dict) else {})):
            raise UsageError(f"{where}: each row needs {needed}.")
        count += 1
        yield where, row
    if not count:
        raise UsageError(f"{name_of(path)} has no rows. Add one with {needed}.")


def _read(file: IO[bytes], name: str, rank_header: HeaderTest, encoding: str | None) -> Rows:
    start = _start(file)
    if start == _PARQUET:
        return numbered(_parquet_rows(file, name), name)
    if start == _ZIP:
        return sheets.read_xlsx(file, name, rank_header)
    if start == _OLD_EXCEL:
        raise UsageError(f"{name} is an old or locked Excel file. Save it as plain XLSX or CSV.")
    text = as_text(file, name, encoding)
    opening = text.read(4096).lstrip()
    text.seek(0)
    if opening.count("\0") > max(1, len(opening) // _CHARACTERS_A_STRAY_NUL):
        raise UsageError(
            f"Cannot read {name}. Check --encoding, or save it as one of: {', '.join(SUFFIXES)}."
        )
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix not in (".csv", ".tsv") and ("json" in suffix or opening[:1] in "[{"):
        return json_rows.read(text, name, opening)
    return sheets.read_csv(text, name, rank_header)


def _start(file: IO[bytes]) -> bytes:
    start = file.read(4)
    file.seek(0)
    return start


@cache
def _spooled(pipe: str, stdin: Any) -> IO[bytes]:
    """A pipe can be read once, and its rows are needed again. The copy goes when we exit."""
    copy = tempfile.NamedTemporaryFile(prefix="autorule-input-")  # noqa: SIM115
    if pipe == STDIN:
        shutil.copyfileobj(stdin.buffer, copy)
    else:
        with open(pipe, "rb") as source:
            shutil.copyfileobj(source, copy)
    copy.flush()
    return copy


def _parquet_rows(file: IO[bytes], name: str) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for batch in table.iter_batches(batch_size=256, use_threads=False):
            yield from batch.to_pylist()
    except (ArrowException, OSError) as error:
        raise UsageError(
            f"{name} is not valid Parquet ({first_line(error)}). Export it again."
        ) from None
