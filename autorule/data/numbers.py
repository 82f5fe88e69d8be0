"""Numbers as people type them into sheets, and which of two scores is the higher."""

import math
import re
import unicodedata
from typing import Any, Self

_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_SCORE = re.compile(
    r"[$€£]?\s*(?P<amount>[-+]?[\d.,' ]*\d)\s*"
    r"(?:(?P<percent>%)|(?:/|(?:out )?of)\s*(?P<scale>[1-9]\d*))?\s*(?:stars?|points?|pts)?"
)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[.,' ])\d{3}(?:(?P=mark)\d{3})*")
_LARGE = 100  # Beside a score like this, 1,200 is no fraction.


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
