"""Read text and JSON, and write them: clear errors going in, nothing half-written going out."""

import codecs
import hashlib
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from pydantic_core import to_jsonable_python

from autorule.core.errors import UsageError
from autorule.core.logs import logger

_CANONICAL = json.JSONEncoder(sort_keys=True, check_circular=False)  # Every row is hashed.

MAX_SETTINGS_BYTES = 4 << 20

# `--encoding`, which holds for a whole command.
stated_encoding: ContextVar[str | None] = ContextVar("encoding", default=None)

# Among all that it knows, chardet takes Windows-1252 for one of its neighbours.
_LIKELY = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "cp1251", "gb18030", "cp932"]
_UNDECODED = re.compile("[\udc80-\udcff]")
_CHUNK_BYTES = 1 << 20


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(_CANONICAL.encode(value).encode()).hexdigest()[:16]


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autorule"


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


def known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"unknown encoding {name!r}. Try utf-8, cp1252 or gb18030.") from None
    return codecs.lookup(name).name


def read_text(path: Path) -> str:
    """A config, rule file or prompt. One in UTF-8 is read so, whatever is stated for the data."""
    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise UsageError(
            f"{path} is over {MAX_SETTINGS_BYTES >> 20} MB, the limit for a config, rule file or "
            "prompt. Check that it is the file you meant."
        )
    with path.open("rb") as file:
        is_utf8 = not is_damaged(file.read().decode(errors="surrogateescape"))
        text = as_text(file, str(path), None if is_utf8 else stated_encoding.get()).read()
    if is_damaged(text) or "\0" in text:
        raise UsageError(f"{path} holds bytes that are not text. Save it again as UTF-8.")
    return text


def as_text(file: IO[bytes], name: str, encoding: str | None) -> IO[str]:
    """Every line end becomes a newline. Bytes that make no character show in `is_damaged`."""
    encoding = known_encoding(encoding or _detected(_telling_part(file), name))
    file.seek(0)
    return io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding, _MARK_DAMAGE)


def is_damaged(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def _telling_part(file: IO[bytes]) -> bytes:
    """A large file's first accent may come late."""
    file.seek(0)
    chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
    return next((chunk for chunk in chunks if not chunk.isascii() or b"\0" in chunk), b"")


def _is_utf8(data: bytes) -> bool:
    """A broken byte among good ones is damage, and no sign of another encoding."""
    text = data.decode(errors="surrogateescape")
    accents = len(text) - len(text.encode("ascii", "ignore"))
    is_wide = 0 in data[:2] or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return not is_wide and 2 * len(_UNDECODED.findall(text)) <= accents


def _detected(data: bytes, name: str) -> str:
    if _is_utf8(data):
        return "utf-8"
    import chardet

    # A lone à is also a Russian word, but Russian has longer ones too.
    likely = [each for each in _LIKELY if each != "cp1251" or re.search(rb"[\xc0-\xff]{2}", data)]
    found = chardet.detect(data, max_bytes=len(data), include_encodings=likely)["encoding"]
    if found and not found.lower().startswith("utf"):
        logger.info(f"{name} is not UTF-8, so it is read as {found}. --encoding names another.")
    return found or "utf-8"


_MARK_DAMAGE = "autorule-damage"  # As surrogateescape, which UTF-16 and double-byte sets defeat.
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", error.end))
