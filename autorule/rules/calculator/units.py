"""The units that replies convert between, as pint knows them."""

import re
from dataclasses import dataclass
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
_PATTERNS = {names: re.compile(words) for names, words in _SPELLINGS.items()}
_POWERS = {"square ": 2, "sq ": 2, "cubic ": 3, "²": 2, "³": 3}
_LONGEST_NAME = 4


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
    found = (names for names, pattern in _PATTERNS.items() if pattern.fullmatch(phrase))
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
