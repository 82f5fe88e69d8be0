"""Strip a reply of its markup, and split a line into amounts, units, operators and words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import Any

# A list, not pint's own parser, to which "a", "at" and "pct" are all units. Where a word has
# several meanings, a claim that holds in any of them is right.
_SPELLINGS = {
    "millimeter": "mm|millimet(er|re)s?",
    "centimeter": "cm|centimet(er|re)s?",
    "meter": "m|met(er|re)s?",
    "kilometer": "kms?|kilomet(er|re)s?",
    "inch": "inch(es)?",
    "foot": "ft|feet|foot",
    "yard": "yds?|yards?",
    "mile": "mi|miles?",
    "nautical_mile": "nautical miles?",
    "acre": "acres?",
    "hectare": "ha|hectares?",
    "milligram": "mg|milligrams?",
    "gram": "g|grams?",
    "kilogram": "kgs?|kilograms?",
    "ounce troy_ounce": "oz|ounces?",
    "pound": "lbs?|pounds?",
    "tonne": "tonnes?|metric tons?",
    "ton long_ton tonne": "(us )?tons?",
    "milliliter": "ml|millilit(er|re)s?",
    "liter": "l|lit(er|re)s?",
    "teaspoon": "tsp|teaspoons?",
    "tablespoon": "tbsp|tablespoons?",
    "fluid_ounce imperial_fluid_ounce": "fl oz|fluid ounces?",
    "cup metric_cup imperial_cup": "cups?",
    "pint imperial_pint": "pints?",
    "quart imperial_quart": "quarts?",
    "gallon imperial_gallon": "gal|gallons?",
    "millisecond": "ms|milliseconds?",
    "second": "s|secs?|seconds?",
    "minute": "mins?|minutes?",
    "hour": "h|hrs?|hours?",
    "day": "days?",
    "week": "weeks?",
    "month month_of_28 month_of_30 month_of_31": "months?",
    "year common_year leap_year year_of_weeks": "years?",
    "mile/hour": "mph",
    "kilometer/hour": "kph|kmh",
    "knot": "knots?",
    "watt": "w|watts?",
    "kilowatt": "kw|kilowatts?",
    "kilowatt_hour": "kwh",
    "joule": "j|joules?",
    "kilojoule": "kj|kilojoules?",
    "byte": "bytes?",
    "kilobyte kibibyte": "kb|kilobytes?",
    "megabyte mebibyte": "mb|megabytes?",
    "gigabyte gibibyte": "gb|gigabytes?",
    "terabyte tebibyte": "tb|terabytes?",
    "kilobit/second": "kbps",
    "megabit/second": "mbps",
    "degC": "° ?c|degrees? c|(degrees? )?celsius",
    "degF": "° ?f|degrees? f|(degrees? )?fahrenheit",
    "kelvin": "kelvins?",
}
_UNIT_PATTERNS = {names: re.compile(words) for names, words in _SPELLINGS.items()}
_POWERS = {"square ": 2, "sq ": 2, "cubic ": 3, "²": 2, "³": 3}
_LONGEST_NAME = 4

_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,12}|\d{1,40})(?:\.\d{1,40})?|(?<![\w.])\.\d{1,40}"
_ROUGHLY = r"approximately|approx\b\.?|about|around|roughly|nearly|almost"
_PATTERNS = {
    "other": r"\d{4}-\d\d-\d\d|\d\d?/\d\d?/(?:19|20)\d\d|\d{1,9}(?:[.:]\d{1,9}){2,}|\d{1,9}:\d+"
    r"|[<>!=+*/-]=+|=>|->",
    "amount": rf"(?:[$€£¥₹] ?)?(?P<digits>\d{{1,9}} \d/[1-9]\d?(?![\d.])|{_DECIMAL})"
    r"(?:e(?P<exponent>[-+]?\d\d?))?(?![.,]?\d)(?P<percent> ?%| percent\b)?(?P<more>\.\.\.|…)?",
    "relation": r"[=≈]|(?:is )?equals? to\b|equals\b|is equivalent to\b|is\b",
    "roughly": rf"~|(?:{_ROUGHLY})(?![a-z])",
    "operator": r"\*\*|[-+*/^]|(?:plus|minus|times|multiplied by|divided by)\b"
    r"|(?<=\d)x(?=\d)|(?<= )x(?= [$€£¥₹(\d])",
    "open": r"[(\[]",
    "close": r"[)\]]",
    "word": r"°? ?(?<=°)[CF]\b|[^\W\d_][^\W_]*(?:['\u2019-][^\W\d_]{2,}|['\u2019]s)*",
    "stop": r"[.,;:!?|\"“”'$]",
    "unreadable": r"\d[\d.,]*\d|\S",
}
_TOKEN = re.compile("|".join(f"(?P<{k}>{p})" for k, p in _PATTERNS.items()), re.IGNORECASE)
_OPERATORS = {"plus": "+", "minus": "-", "divided by": "/", "**": "^"} | dict.fromkeys(
    ("times", "multiplied by", "x"), "*"
)
_SCALES: dict[str, int | Fraction] = {
    "dozen": 12,
    "hundred": 100,
    "cent": Fraction(1, 100),
    "cents": Fraction(1, 100),
}
_SCALES |= {"thousand": 10**3, "k": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# These end a label, since what follows them is about something else.
_CONNECTIVES = re.compile(r"and|or|so|which|that|then|but|to|if|because|when|from|by|as|with|are")
_LONGEST_LABEL = 6
HIDDEN = "\ufffc"  # Stands for something that cannot be read, so that nothing beside it is.

_ARGUMENT = r"\{([^{}\n]{0,80})\}"
_REWRITES = [
    (r"(?s)(```|~~~).*?(\1|\Z)|<code>.{0,2000}?</code>", "\n"),
    (r"<<[^<>\n]{1,200}>>", ""),  # GSM8K's notes repeat the calculation beside them.
    (r"`[^`\n]{1,500}`|https?://\S+", HIDDEN),
    (r"(?m)^[ \t]{0,12}(?:[-*•>]|#{1,6}|\d{1,3}[.)])[ \t]+", ""),
    (r"(?<![\d)])(?<![\d)] )\*\*|\*\*(?! ?[\d(])|(?<== )\*\*", ""),
    (r"\\[()\[\]]|\$\$|\\(?:left|right|displaystyle)\b|\\[,!]|&(?=\s?(?:=|\\approx))", ""),
    (r"\\(?:begin|end)\{[a-z*]+\}|\\\\", "\n"),
    (r"(?<!\\)\$(?! ?[\d.])", ""),
    (r"\\([%$*])", r"\1"),
    (r"\{,\}", ","),
    (r"\\(?:times|cdot)(?![a-z])|[\u00d7\u00b7\u2217\u22c5]", "*"),
    (r"\\div(?![a-z])|÷", "/"),
    (r"\\approx(?![a-z])", "≈"),
    (r"\^\{?\\circ\}?", "°"),
    (r"\\[ ;:]|\\q?quad\b|[\u00a0\u2009\u202f]", " "),
    ("\u2212", "-"),
    (r"(?<=\d)-(?=(?:inch|foot|mile|ounce|pound|gallon|lit(?:er|re)|met(?:er|re))\b)", " "),
    # Innermost first, so each of these runs once for each level of nesting.
    *[
        (rf"\\(?:text|textbf|mathrm|mathbf|boxed){_ARGUMENT}", r"\1"),
        (rf"\^{_ARGUMENT}", r"^(\1)"),
        (r"(?<=\d) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2"),
        (rf"\\[dt]?frac{_ARGUMENT}{_ARGUMENT}", r"((\1)/(\2))"),
    ]
    * 3,
    (r"\(\(\s?(\d+)\s?\)/\(\s?(\d+)\s?\)\)", r"(\1/\2)"),
    (r"\n\s{0,40}(?=[=≈])", " "),
]
_COMPILED = [(re.compile(pattern), plain) for pattern, plain in _REWRITES]


@dataclass(frozen=True)
class Unit:
    """An amount in base units is `offset + factor * amount`."""

    dimension: frozenset[tuple[str, Fraction]]
    factor: Fraction
    offset: Fraction


def named_at_start(words: list[str]) -> tuple[tuple[str, ...], int]:
    """pint's names for the unit that these words start with, and how many words it takes."""
    if words and words[0] in ("/", "per"):
        below, used = named_at_start(words[1:2])
        return tuple(f"1/({name})" for name in below), used and used + 1
    for count in range(min(len(words), _LONGEST_NAME), 0, -1):
        if names := _names(" ".join(words[:count]).lower()):
            below, used = named_at_start(words[count:]) if _divides(words[count:]) else ((), 0)
            return tuple(f"{a}*{b}" for a in names for b in below) or names, count + used
    return (), 0


def _divides(words: list[str]) -> bool:
    return words[:1] in (["/"], ["per"])


def _names(phrase: str) -> tuple[str, ...]:
    for mark, power in _POWERS.items():
        if (bare := phrase.removeprefix(mark).removesuffix(mark)) != phrase:
            return tuple(f"({name})**{power}" for name in _plain_names(bare))
    return _plain_names(phrase)


def _plain_names(phrase: str) -> tuple[str, ...]:
    found = (names for names, pattern in _UNIT_PATTERNS.items() if pattern.fullmatch(phrase))
    return tuple(next(found, "").split())


@cache
def unit(name: str) -> Unit:
    # Inside a product, pint reads a temperature as a difference, which is what it is there.
    zero, one = (_registry().Quantity(Fraction(n), name).to_base_units() for n in (0, 1))
    dimension = frozenset(one.dimensionality.items())
    return Unit(dimension, Fraction(one.magnitude - zero.magnitude), Fraction(zero.magnitude))


@cache
def _registry() -> Any:
    import pint  # It takes a second to load, and most replies name no unit.

    registry: Any = pint.UnitRegistry(non_int_type=Fraction)
    registry.define("metric_cup = 250 * milliliter")
    registry.define("year_of_weeks = 52 * week")
    for days in (28, 30, 31):
        registry.define(f"month_of_{days} = {days} * day")
    return registry


@dataclass(frozen=True)
class Token:
    kind: str
    text: str
    start: int
    end: int
    value: Fraction = Fraction(0)
    step: Fraction = Fraction(1)  # The value of its last digit.
    is_percent: bool = False
    is_cut: bool = False  # As in 0.666...
    label: tuple[str, ...] = ()  # The words after it, as in "5 red apples".
    is_glued: bool = False  # To its first word, as in "2x" and "5kg".

    @property
    def scale(self) -> Fraction:
        return Fraction(_SCALES.get(self.label[0].lower(), 1) if self.label else 1)

    @property
    def units(self) -> tuple[str, ...]:
        return self._unit[0]

    @property
    def unit_text(self) -> str:
        """Its unit and scale, as written."""
        return " ".join(self.label[: self._unit[1]]).replace(" / ", "/")

    @property
    def has_other_words(self) -> bool:
        return len(self.label) > self._unit[1]

    @property
    def _unit(self) -> tuple[tuple[str, ...], int]:
        skipped = int(self.scale != 1)
        names, used = named_at_start(list(self.label[skipped:]))
        return names, skipped + used


def tokens(line: str) -> list[Token]:
    found = list(_lexed(line))
    folded: list[Token] = []
    at = 0
    while at < len(found):
        token, at = found[at], at + 1
        if token.kind == "amount":
            touching = [each.kind for each in found[at : at + 1] if each.start == token.end]
            token = replace(token, is_glued=touching == ["word"])
            while words := _label_words(token, found[at : at + _LONGEST_LABEL + 2]):
                label = (*token.label, *(word.text for word in words))
                token, at = replace(token, label=label, end=words[-1].end), at + len(words)
        elif token.text == "of" and folded and _is_share(folded):
            token = replace(token, kind="operator", text="*")
        folded.append(token)
    return folded


def _lexed(line: str) -> Iterator[Token]:
    for match in _TOKEN.finditer(line):
        kind, text = str(match.lastgroup), match[0]
        if kind == "amount":
            yield _amount(match)
        else:
            text = _OPERATORS.get(text.lower(), text) if kind == "operator" else text
            yield Token(kind, text, *match.span())


def _amount(match: re.Match[str]) -> Token:
    digits, power = match["digits"].replace(",", ""), Fraction(10) ** int(match["exponent"] or 0)
    step = Fraction(1, 10 ** len(digits.partition(".")[2]))
    return Token(
        "amount",
        match[0],
        *match.span(),
        value=sum(map(Fraction, digits.split())) * power,
        step=Fraction(1, int(digits.partition("/")[2])) if "/" in digits else step * power,
        is_percent=bool(match["percent"]),
        is_cut=bool(match["more"]),
    )


def _label_words(amount: Token, following: list[Token]) -> list[Token]:
    """The next piece of its label: a word, a "/word", or a remark in brackets."""
    kinds = [token.kind for token in following]
    if len(amount.label) >= _LONGEST_LABEL or not following:
        return []
    if kinds[0] == "word":
        word = following[0].text
        is_operator = word == "of" and kinds[1:2] in (["amount"], ["open"])
        return [] if is_operator or _CONNECTIVES.fullmatch(word) else following[:1]
    if (
        following[0].text == "/"
        and kinds[1:2] == ["word"]
        and following[0].end == following[1].start
    ):
        is_rate = amount.label or not amount.text[0].isdigit()  # 6/x is algebra.
        return following[:2] if is_rate else []
    if kinds[0] == "open" and "close" in kinds:
        inside = following[1 : kinds.index("close")]
        if {t.kind for t in inside} == {"word"} and max(len(t.text) for t in inside) > 2:
            return following[: len(inside) + 2]
    return []


def _is_share(before: list[Token]) -> bool:
    """As in "15% of" and "3/4 of"."""
    is_fraction = len(before) > 2 and before[-2].text == "/" and before[-1].kind == "amount"
    return (before[-1].is_percent or is_fraction) and not before[-1].label


def plain_text(reply: str) -> str:
    for pattern, plain in _COMPILED:
        reply = pattern.sub(plain, reply)
    return reply
