"""Turn bytes into text, whichever way an editor or a spreadsheet saved them."""

import codecs
import io
import re
from typing import IO

from autorule.console import say

_MARKS = {
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_CHUNK_BYTES = 1 << 20


def as_text(file: IO[bytes], name: str) -> IO[str]:
    """Every line end becomes a newline. Bytes that make no character show in `is_damaged`."""
    encoding = _encoding(file)
    if encoding == "cp1252":
        say(f"{name} is not UTF-8, so it is read as Windows-1252.")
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
