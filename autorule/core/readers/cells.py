"""Rows and their cells: names, numbers as people type them, and what a spreadsheet shows."""

import ast
import datetime as dt
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import ROUND_HALF_UP, Decimal
from functools import lru_cache
from typing import Any, Self

from autorule.core.errors import UsageError
from autorule.core.messages import CONTENT_KEYS, KNOWN_KEYS, ROLES

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 100

# Each row comes after a description of where it stands, for errors. In place of a broken row
# stands its `UsageError`, so that the reader can go on if it is asked to.
Rows = Iterator[tuple[str, Any]]

# How much some column names look like a header: 0 for not at all.
HeaderTest = Callable[[Sequence[str]], int]

_HOLDS_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["']\w+["']\s*:""")
_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_SCORE = re.compile(
    r"[$€£]?\s*(?P<amount>[-+]?[\d.,' ]*\d)\s*"
    r"(?:(?P<percent>%)|(?:/|(?:out )?of)\s*(?P<scale>[1-9]\d*))?\s*(?:stars?|points?|pts)?"
)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[.,' ])\d{3}(?:(?P=mark)\d{3})*")
_LARGE = 100  # Beside a score like this, 1,200 is no fraction.

_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_DATE_PARTS = re.compile(rf"{_LITERAL}|am/pm|y+|m+|d+|h+|s+|.", re.IGNORECASE)
_NUMBER_PARTS = re.compile(
    rf"{_LITERAL}|[#0][#0,]*(?:\.[#0]*)?(?:e[+-]0+)?|\.[#0]+|.", re.IGNORECASE
)
_SYSTEM_DATE = "mm-dd-yy"  # Each computer shows it in its own way, so ISO's is used.


def numbered(rows: Iterable[Any], source: str) -> Rows:
    for number, row in enumerate(rows, 1):
        yield (where := f"{source}, row {number}"), within_depth(row, where)


def within_depth(row: Any, where: str) -> Any:
    """The row, or an error in its place: whatever walks it later would overflow the stack."""
    level = [row]
    for _ in range(MAX_DEPTH):
        inner = (e.values() if type(e) is dict else e for e in level if type(e) in (dict, list))
        if not (level := [each for cells in inner for each in cells if type(each) is not str]):
            return row
    return UsageError(f"{where} is nested over {MAX_DEPTH} deep. Flatten or remove that column.")


def too_long(where: str) -> UsageError:
    return UsageError(
        f"{where} is over {MAX_ROW_CHARACTERS:,} characters, the limit for a row. "
        "Check that each row ends with a line break, or save the rows as JSONL."
    )


def damaged(where: str) -> UsageError:
    return UsageError(
        f"{where} holds bytes that are not text. Fix it, or pass the right --encoding."
    )


class Shown(str):
    """A cell's text, which remembers the number that it may have rounded."""

    value: float

    def __new__(cls, text: str, value: float = math.nan) -> Self:
        shown = super().__new__(cls, text)
        shown.value = value
        return shown


def number(value: Any) -> float | None:
    """Sheets give numbers as text, perhaps with a decimal comma."""
    text = str(value.value if isinstance(value, Shown) else value)
    text = _usual(text).replace(",", ".")
    try:
        found = float(_WORDS.get(text, text))
    except ValueError:
        return None
    return found if math.isfinite(found) else None


def leads(first: Any, second: Any) -> set[int]:
    """1 if the first score is higher, -1 or 0, by each way to read the two. Empty for no score."""
    if type(first) in (int, float) and type(second) in (int, float):  # As most are.
        return {(first > second) - (first < second)} if math.isfinite(first - second) else set()
    a, b = _readings(first), _readings(second)
    if a.keys() & b.keys() >= {"share"}:
        pairs = [(a["share"], b["share"])]
    elif "grouped" in a and "grouped" in b:
        pairs = [(a["grouped"], b["grouped"])]
    else:
        pairs = [(x, y) for x in _beside(a, b, first) for y in _beside(b, a, second)]
    return {(x > y) - (x < y) for x, y in pairs}


def _usual(text: str) -> str:
    """With the usual digits, spaces and minus sign."""
    return unicodedata.normalize("NFKC", text).strip().lower().replace("\u2212", "-")


def _beside(own: dict[str, float], other: dict[str, float], written: Any) -> list[float]:
    """Those of a score's readings that are on the other score's scale."""
    size = abs(other.get("plain", _LARGE))
    if "grouped" in own:
        if size >= _LARGE and "," in str(written):
            return [own["grouped"]]
        is_decimal = size < _LARGE and "." in str(written)
        return [own["plain"]] if is_decimal else [*own.values()]
    return [own["plain"]] if "share" in own and size > 1 else [*own.values()]


def _readings(value: Any) -> dict[str, float]:
    """As it stands, as a share of its scale, and with its one mark read as dividing thousands."""
    found = _SCORE.fullmatch(_usual(str(value)))
    if isinstance(value, Shown) and found and found["percent"]:
        return {"plain": 100 * value.value, "share": value.value}
    if not (found and type(value) is str):
        return {} if (plain := number(value)) is None else {"plain": plain}
    amount = found["amount"]
    grouped = _GROUPED.match(amount)
    whole = grouped and number(amount.replace(grouped["mark"], ""))
    if (plain := number(amount)) is None:
        plain, whole = whole, None
    if plain is None:
        return {}
    if scale := 100 if found["percent"] else found["scale"]:
        return {"plain": plain, "share": plain / float(scale)}
    return {"plain": plain, "grouped": whole} if whole else {"plain": plain}


@lru_cache(maxsize=4096)  # Every row has the same names.
def _plain(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[AB]$)", "_", name)
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")


def plain(name: Any) -> str:
    """A column name or a label without its case, spacing and punctuation."""
    return _plain(str(name))


def is_nan(value: Any) -> bool:
    """What pandas has for an empty cell."""
    return isinstance(value, float) and value != value


def shown(value: Any, code: str | None) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, dt.date | dt.time):
        return _date(value, "yyyy-mm-dd" if code in (None, _SYSTEM_DATE) else str(code))
    if isinstance(value, dt.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * ("s" in str(code))
    if isinstance(value, int | float):
        return Shown(_number(value, code or "General"), value)
    return str(value)


def _number(value: float, code: str) -> str:
    plain = str(value) if isinstance(value, int) else f"{value:.15g}"
    first, *others = code.split(";")
    has_own_sign = value < 0 and bool(others)
    parts = _NUMBER_PARTS.findall(others[0] if has_own_sign else first)
    digits = [at for at, part in enumerate(parts) if re.match(r"[#0]|\.[#0]", part)]
    if len(digits) != 1 or "?" in code:  # General, a fraction, or a telephone number.
        return plain
    whole, _, places = parts[digits[0]].lower().partition("e")[0].partition(".")
    amount = abs(Decimal(plain)) * (100 if "%" in parts else 1)
    if "e" in parts[digits[0]].lower():
        text = f"{float(amount):.{len(places)}E}"
    else:
        rounded = amount.scaleb(len(places)).to_integral(ROUND_HALF_UP).scaleb(-len(places))
        units, _, rest = f"{rounded:{',' * (',' in whole)}.{len(places)}f}".partition(".")
        rest = rest.rstrip("0").ljust(places.count("0"), "0")
        text = units.zfill(whole.count("0")) + f".{rest}" * bool(rest)
    body = "".join(text if at in digits else _literal(part) for at, part in enumerate(parts))
    return "-" * (value < 0 and not has_own_sign) + body.strip()


def _date(value: dt.date | dt.time, code: str) -> str:
    parts = _DATE_PARTS.findall(code.split(";")[0])
    fields = [(at, part.lower()) for at, part in enumerate(parts) if part[0].lower() in "ymdhs"]
    hour = "%I" if "am/pm" in code.lower() else "%H"
    directives = {"y": ["%y", "%y", "%Y"], "m": ["%m", "%m", "%b", "%B"], "h": [hour]}
    directives |= {"d": ["%d", "%d", "%a", "%A"], "s": ["%S"], "minute": ["%M"]}
    text = [value.strftime("%p") if part.lower() == "am/pm" else _literal(part) for part in parts]
    for number, (at, part) in enumerate(fields):
        before, after = fields[max(0, number - 1)][1], fields[min(number + 1, len(fields) - 1)][1]
        is_minute = part in ("m", "mm") and (before[0] == "h" or after[0] == "s")
        written = value.strftime(directives["minute" if is_minute else part[0]][: len(part)][-1])
        text[at] = written.removeprefix("0") if len(part) == 1 else written
    return "".join(text)


def _literal(part: str) -> str:
    if part.startswith("["):  # A colour, or a currency with its locale.
        return part[2:-1].partition("-")[0] if part[1:2] == "$" else ""
    if len(part) > 1 and part[0] in "_*":  # Padding.
        return ""
    return part.strip('"').removeprefix("\\")


def decoded(cell: Any) -> Any:
    """Messages reach a text column as JSON, or as Python prints them. Other JSON stays text."""
    if isinstance(cell, str) and _HOLDS_MESSAGES.match(cell):
        value = literal(cell)
        inner = value.get("messages", [value]) if isinstance(value, dict) else value
        if isinstance(inner, list) and inner and all(map(_is_message, inner)):
            return value
    return cell


def literal(cell: str) -> Any:
    """The list or mapping that some text spells, or else None."""
    # NumPy prints an array of messages without commas.
    for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = within_depth(parse(cell.strip()), "")
            return value if isinstance(value, list | dict) else None
    return None


def _is_message(item: Any) -> bool:
    """A reply may be JSON that only looks like one. To unwrap it would lose its other keys."""
    if not isinstance(item, dict):
        return False
    if not (speaker := item.get("role") or item.get("from")):
        return str(item.get("type")).startswith(("reasoning", "function_call"))
    has_more = any(
        key not in KNOWN_KEYS and isinstance(v, str | list | dict) and v for key, v in item.items()
    )
    is_reply = ROLES.get(str(speaker).lower()) == "assistant"
    has_content = item.keys() & {*CONTENT_KEYS, "tool_calls"}
    return str(speaker).lower() in ROLES and bool(has_content) and not (is_reply and has_more)
