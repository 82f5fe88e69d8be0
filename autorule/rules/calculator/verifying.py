"""Is a claim right? It is if it holds in any fair reading, to the precision that it shows."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from fractions import Fraction
from itertools import product

from autorule.rules.calculator.claims import Claim, Side, is_fraction, is_lone
from autorule.rules.calculator.tokens import Token, Unit, unit

# How far off a fair conversion can be, as a share of the right value.
_SHORT_FACTOR = Fraction(3, 1000)  # 150 lb = 68.2 kg, by 2.2.
_ROUNDED_SOURCE = Fraction(2, 100)  # 26 miles (42.2 km).
_TO_FIVES = Fraction(5, 100)  # 325°F (170°C).
_TO_ZEROS = Fraction(11, 100)  # 1 lb (500 g).

_MAX_BITS = 4096
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


@dataclass(frozen=True)
class _Reading:
    percents: bool  # Is 25% a quarter, or 25?
    scales: bool  # Is "3 million" three, or 3,000,000?
    units: bool
    markups: bool = False

    def weight(self, amount: Token) -> Fraction:
        weight = Fraction(1, 100) if self.percents and amount.is_percent else Fraction(1)
        if self.units and amount.units:
            weight *= unit(amount.units[0]).factor
        return weight * (amount.scale if self.scales else 1)

    def value(self, side: Side) -> Fraction:
        return evaluate(side, lambda amount: amount.value * self.weight(amount), self.markups)


def mistake(claim: Claim) -> str | None:
    with suppress(Unsure):
        is_quantity = is_lone(claim.left) or (is_fraction(claim.left) and claim.left[-1].label)
        if is_quantity and (is_lone(claim.right) or is_fraction(claim.right)):
            return _wrong_conversion(claim)
        if not claim.is_aside:
            return _wrong_calculation(claim)
    return None


def _wrong_calculation(claim: Claim) -> str | None:
    work, result = claim.left, claim.right
    if is_lone(work):
        if work[-1].label or work[-1].is_percent or _amounts(result)[-1].label:
            return None  # A definition, as in "1 tray = 4 x 6".
        work, result = result, work
    if is_fraction(work) and _amounts(result)[-1].label:
        return None  # A share of something, as in "1/4 = 25 people".
    amounts = _amounts([*work, *result])
    has_letter = any(t.is_glued and len(t.unit_text) == 1 for t in amounts)
    if has_letter and not all(t.units for t in amounts):
        return None  # In 2m + 3 = 7, m is no metre.
    if len({t.units for t in amounts if t.units and unit(t.units[0]).offset}) > 1:
        return None  # A temperature in a sum may be a level or a difference.
    readings = list(_readings(amounts))
    # "2 + 3 = 5 * 2 = 10" is a running total. "... = 3.33 * 2 = 6.67" carries unrounded values.
    results = [result, result[:1]] if result[0].kind == "amount" else [result]
    for side, shown, reading in product([work, *claim.earlier], results, readings):
        with suppress(Unsure):
            if _agrees(reading.value(side), shown, reading, claim.is_rough):
                return None
    made_percent = result[-1].is_percent and [token.text for token in work[-2:]] == ["*", "100"]
    usual = replace(readings[0], percents=not made_percent)
    usual.value(result)  # Raises if that side is no arithmetic.
    right, last = usual.value(work), _amounts(result)[-1]
    if not is_lone(result):
        return _sentence(claim, work, _shown(right, Fraction(1)))
    value = _shown(right / usual.weight(last), last.step)
    return _sentence(claim, work, f"{value}{'%' * last.is_percent} {last.unit_text}")


def _readings(both_sides: Side) -> Iterator[_Reading]:
    """The likeliest first, which is the one that a failure quotes."""
    has_percent = any(token.is_percent for token in both_sides)
    has_scale = any(token.scale != 1 for token in both_sides)
    named = {token.units[0] for token in both_sides if token.units}
    mixes_units = len(named) > 1 and len({unit(name).dimension for name in named}) == 1
    with_units = (mixes_units, not mixes_units) if named else (False,)
    either = {True: (True, False), False: (True,)}
    for choice in product(either[has_percent], either[has_scale], with_units):
        yield _Reading(*choice)
        if has_percent:
            yield _Reading(*choice, markups=True)


def _agrees(value: Fraction, shown: Side, reading: _Reading, is_rough: bool) -> bool:
    stated, amounts = reading.value(shown), _amounts(shown)
    if is_lone(shown):
        slack = _rounding(amounts[0], is_rough) * reading.weight(amounts[0])
    else:  # A restatement, in which each decimal may be a rounded result.
        rounded = [each for each in amounts if each.value and (each.step != 1 or is_rough)]
        slack = abs(stated) * sum(each.step / 2 / each.value for each in rounded)
    return abs(value - stated) <= slack


def _rounding(amount: Token, is_rough: bool) -> Fraction:
    """How far the true value can be from this one. In "about 3,500", the zeros are not digits."""
    step = amount.step
    while is_rough and step >= 1 and amount.value and amount.value % (step * 10) == 0:
        step *= 10
    return step if amount.is_cut else step / 2


def _wrong_conversion(claim: Claim) -> str | None:
    source, target = claim.left[-1], claim.right[-1]
    if source.has_other_words or (target.has_other_words and claim.is_rough):
        return None
    pairs = [
        (first, second)
        for first, second in product(_meanings(source, target), _meanings(target, source))
        if first.dimension == second.dimension and first != second
    ]
    # "5 days (40 hours)" counts working time.
    if not pairs or (claim.is_aside and pairs[0][0].dimension == unit("second").dimension):
        return None
    scaled = _Reading(percents=False, scales=True, units=False)
    given, stated = scaled.value(claim.left), scaled.value(claim.right)
    for first, second in pairs:
        right = _converted(given, first, second)
        slack = _rounding(target, False) * target.scale if is_lone(claim.right) else Fraction(0)
        if claim.is_rough:
            slack = max(slack, _casual_slack(target, abs(right)))
            back = abs(_converted(stated, second, first) - given)
            if back <= min(_rounding(source, False) * source.scale, abs(given) * _ROUNDED_SOURCE):
                return None
        elif not _is_round(first.factor / second.factor) and not first.offset:
            slack += abs(right) * _SHORT_FACTOR
        if abs(right - stated) <= slack:
            return None
    right = _converted(given, *pairs[0]) / target.scale
    return _sentence(claim, claim.left, f"{_shown(right, target.step)} {target.unit_text}")


def _casual_slack(amount: Token, right: Fraction) -> Fraction:
    """Recipes and guides drop a last digit, or pick a round figure nearby."""
    to_fives = Fraction(0) if amount.value % (5 * amount.step) else right * _TO_FIVES
    to_zeros = min(_rounding(amount, True) * amount.scale, right * _TO_ZEROS)
    return max(min(amount.step * amount.scale, right * _TO_FIVES), to_fives, to_zeros)


def _meanings(amount: Token, other: Token) -> list[Unit]:
    """Beside litres an ounce is a fluid one. Beside cups it may be a weight."""
    is_fluid = "ounce" in amount.units and {"milliliter", "liter"} & set(other.units)
    return list(map(unit, ("fluid_ounce", "imperial_fluid_ounce") if is_fluid else amount.units))


def _is_round(ratio: Fraction) -> bool:
    return 1 in (ratio.numerator, ratio.denominator)


def _converted(amount: Fraction, source: Unit, target: Unit) -> Fraction:
    return (source.offset + source.factor * amount - target.offset) / target.factor


def _amounts(side: Side) -> list[Token]:
    if not (found := [token for token in side if token.kind == "amount"]):
        raise Unsure
    return found


def _shown(value: Fraction, step: Fraction) -> str:
    """Whole if it ends soon enough, or else to two more places than the claim gave."""
    steps = abs(value) // step
    digits = max(6, len(str(steps)) + 2) if steps < 10**60 else 6
    rounded = Context(prec=digits).divide(Decimal(value.numerator), Decimal(value.denominator))
    text = f"{rounded:,f}" if abs(rounded.adjusted()) < 60 else f"{rounded:e}"
    return text if Fraction(rounded) == value else f"about {text}"


def _sentence(claim: Claim, work: Side, right: str) -> str:
    stated = claim.text([*claim.left, *claim.right]) + ")" * claim.is_aside
    return f'"{stated}" is wrong: {claim.text(work)} is {right.strip()}.'


class Unsure(Exception):
    """It is not plain arithmetic, or it is too large to work out."""


def evaluate(
    tokens: Sequence[Token], value_of: Callable[[Token], Fraction], markups: bool = False
) -> Fraction:
    """With `markups`, 80 + 10% is 88, as it is in a shop."""
    parser = _Parser(tokens, value_of, markups)
    try:
        value = parser.sum()
    except ZeroDivisionError:
        raise Unsure from None
    if parser.rest:
        raise Unsure
    return value


class _Parser:
    def __init__(
        self, tokens: Sequence[Token], value_of: Callable[[Token], Fraction], markups: bool
    ) -> None:
        self.rest, self._value_of, self._markups = list(reversed(tokens)), value_of, markups

    def sum(self) -> Fraction:
        value = self._product()
        while sign := self._take("+", "-"):
            is_markup = self._markups and self.rest and self.rest[-1].is_percent
            value = _OPERATIONS[sign](value, self._product() * (value if is_markup else 1))
        return value

    def _product(self) -> Fraction:
        value = self._factor()
        while sign := self._take("*", "/"):
            value = _OPERATIONS[sign](value, self._factor())
        return value

    def _factor(self) -> Fraction:
        if self._take("-"):
            return -self._factor()
        base = self._atom()
        if not self._take("^"):
            return base
        exponent = self._factor()
        bits = max(base.numerator.bit_length(), base.denominator.bit_length())
        if exponent.denominator != 1 or bits * abs(exponent) > _MAX_BITS:
            raise Unsure
        return base ** int(exponent)

    def _atom(self) -> Fraction:
        if self._take("(", "["):
            value = self.sum()
            if self._take(")", "]"):
                return value
        elif self.rest and self.rest[-1].kind == "amount":
            return self._value_of(self.rest.pop())
        raise Unsure

    def _take(self, *wanted: str) -> str | None:
        return self.rest.pop().text if self.rest and self.rest[-1].text in wanted else None
