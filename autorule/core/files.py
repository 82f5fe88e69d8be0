"""Read and write text files: clear errors going in, nothing half-written going out."""

import codecs
import hashlib
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from autorule.core.errors import UsageError
from autorule.core.logs import logger

MAX_SETTINGS_BYTES = 4 << 20
_MARKS = {
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_CHUNK_BYTES = 1 << 20


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def safe_name(name: str) -> str:
    """A name that can only ever be one folder, whoever wrote it."""
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:100] or "unnamed"


def read_text(path: Path) -> str:
    """A config, rule file or prompt."""
    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise UsageError(
            f"{path} is over {MAX_SETTINGS_BYTES >> 20} MB, the limit for a config, rule file or "
            "prompt. Check that it is the file you meant."
        )
    with path.open("rb") as file:
        text = as_text(file, str(path)).read()
    if is_damaged(text) or "\0" in text:
        raise UsageError(f"{path} holds bytes that are not text. Save it again as UTF-8.")
    return text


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
    if found != supported:
        raise UsageError(
            f"{where} has format {found!r}, and this AutoRule reads format {supported}. "
            "If a newer release wrote it, upgrade AutoRule."
        )


def read_versioned(path: Path, supported: int) -> dict[str, Any]:
    record = read_json(path)
    check_format(record.get("format") if isinstance(record, dict) else None, supported, path)
    return record


def as_text(file: IO[bytes], name: str) -> IO[str]:
    """Every line end becomes a newline. Bytes that make no character show in `is_damaged`."""
    encoding = _encoding(file)
    if encoding == "cp1252":
        logger.info(f"{name} is not UTF-8, so it is read as Windows-1252.")
    file.seek(0)
    errors = "replace" if encoding.startswith("utf-16") else "surrogateescape"
    return io.TextIOWrapper(file, encoding, errors)


def is_damaged(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def _encoding(file: IO[bytes]) -> str:
    """Statistical detectors confuse Windows-1252 with its neighbours, so the choice is by rule."""
    start = file.read(4)
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if start[:2].count(0) == 1:
        return "utf-16-le" if start[0] else "utf-16-be"
    file.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    while chunk := file.read(_CHUNK_BYTES):
        if not chunk.isascii() and not (text := decoder.decode(chunk)).isascii():
            # One broken byte among good UTF-8 is damage, and no sign of another encoding.
            undecoded = len(_UNDECODED.findall(text))
            decoded = len(text) - len(text.encode("ascii", "ignore")) - undecoded
            return "cp1252" if undecoded > decoded else "utf-8"
    return "utf-8"
