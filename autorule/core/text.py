"""From the bytes of a user's file to text."""

import codecs
import io
import re
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from autorule.core.errors import UsageError
from autorule.core.logs import logger

MAX_SETTINGS_BYTES = 4 << 20

# `--encoding`, which holds for a whole command.
stated_encoding: ContextVar[str | None] = ContextVar("encoding", default=None)

# Among all that it knows, chardet takes Windows-1252 for one of its neighbours.
_LIKELY = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "cp1251", "gb18030", "cp932"]
_UNDECODED = re.compile("[\udc80-\udcff]")
_CHUNK_BYTES = 1 << 20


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
