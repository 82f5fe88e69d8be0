"""Read raw rows from a local file or from the Hub."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from autorule.errors import AutoRuleError, UsageError, first_line
from autorule.files import parse_json, read_jsonl, read_text

SUFFIXES = (".jsonl", ".json", ".parquet")

# Each row comes after a description of where it stands, for errors.
Rows = Iterable[tuple[str, Any]]


def read_file(path: Path) -> Rows:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"Cannot read {path}. Save it as one of: {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return _numbered(_parquet_rows(path), str(path))
    if suffix == ".json" and re.match(r"\s*\[", text := read_text(path)):
        return _numbered(parse_json(text, str(path)), str(path))
    return read_jsonl(path)


def read_hub(name: str, subset: str | None, revision: str | None) -> dict[str, Rows]:
    """Each of the data set's splits."""
    import datasets

    try:
        splits = datasets.load_dataset(name, subset, revision=revision)
    except Exception as error:  # `datasets` passes on errors from every layer below it.
        raise AutoRuleError(
            f"Could not load the data set {name}: {first_line(error)}\n"
            "Check the name and your connection, run `hf auth login` if it is gated, "
            "or give --dataset a local file."
        ) from None
    return {split: _numbered(rows, f"{name}, {split}") for split, rows in splits.items()}


def _numbered(rows: Iterable[Any], source: str) -> Rows:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _parquet_rows(path: Path) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    try:
        for batch in parquet.ParquetFile(path).iter_batches(batch_size=1024):
            yield from batch.to_pylist()
    except ArrowException as error:
        raise UsageError(f"{path} is not valid Parquet ({error}). Export it again.") from None
