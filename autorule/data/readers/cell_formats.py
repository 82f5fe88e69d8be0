"""A spreadsheet cell's value, as its number format shows it in English."""

import datetime as dt
import re
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from autorule.data.numbers import Shown

_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_DATE_PARTS = re.compile(rf"{_LITERAL}|am/pm|y+|m+|d+|h+|s+|.", re.IGNORECASE)
_NUMBER_PARTS = re.compile(
    rf"{_LITERAL}|[#0][#0,]*(?:\.[#0]*)?(?:e[+-]0+)?|\.[#0]+|.", re.IGNORECASE
)
_SYSTEM_DATE = "mm-dd-yy"  # Each computer shows it in its own way, so ISO's is used.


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
