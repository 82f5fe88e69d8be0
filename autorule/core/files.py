"""Read and write JSON: clear errors going in, nothing half-written going out."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from autorule.core.errors import UsageError

_CANONICAL = json.JSONEncoder(sort_keys=True, check_circular=False)  # Every row is hashed.


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(_CANONICAL.encode(value).encode()).hexdigest()[:16]


def safe_name(name: str) -> str:
    """A name that can only ever be one folder, whoever wrote it."""
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:100] or "unnamed"


def _without_duplicates(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(items)) < len(items):
        (key, _), *_ = Counter(key for key, _ in items).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return mapping


STRICT_JSON = json.JSONDecoder(object_pairs_hook=_without_duplicates)


def json_problem(error: Exception, where: str) -> UsageError:
    cause = "it is nested too deep" if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        cause = f"{error.msg.removesuffix(' at')} at {line}column {error.colno}"
    return UsageError(f"{where} is not valid JSON ({cause}). Fix it there.")


def parse_json(text: str, where: str) -> Any:
    try:
        return STRICT_JSON.decode(text)
    except (ValueError, RecursionError) as error:
        raise json_problem(error, where) from None


def read_json(path: Path) -> Any:
    """A file that AutoRule wrote."""
    return parse_json(path.read_text(encoding="utf-8", errors="replace"), str(path))


def read_jsonl(path: Path) -> Iterator[Any]:
    """The rows of a file that AutoRule wrote, but for a last one that is still being written."""
    with path.open(encoding="utf-8", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip() and line.endswith("\n"):
                yield parse_json(line.strip(), f"{path}, line {number}")


def write_atomic(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(value, indent=2, default=asdict) + "\n")


def json_line(row: Any) -> str:
    """A user's cells may hold dates, bytes or NaN, which JSON lacks."""
    return json.dumps(
        to_jsonable_python(row, inf_nan_mode="null", bytes_mode="base64", serialize_unknown=True)
    )


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    write_atomic(path, "".join(json.dumps(row) + "\n" for row in rows))


def append_jsonl(path: Path, row: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def recover_jsonl(path: Path) -> list[Any]:
    """The rows appended so far. A last line that a kill cut short is removed from the file."""
    if not path.exists():
        return []
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    return list(read_jsonl(path))


def check_format(found: Any, supported: int, where: str | Path) -> None:
    if found != supported and str(found).strip() != str(supported):  # Editors may quote it.
        raise UsageError(
            f"{where} has format {found!r}, and this AutoRule reads format {supported}. "
            "If a newer release wrote it, upgrade AutoRule."
        )


def read_versioned(path: Path, supported: int) -> dict[str, Any]:
    record = read_json(path)
    check_format(record.get("format") if isinstance(record, dict) else None, supported, path)
    return record
