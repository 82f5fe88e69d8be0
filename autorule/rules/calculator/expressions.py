"""Work out a run of tokens, in fractions."""

import operator
from collections.abc import Callable, Sequence
from fractions import Fraction

from autorule.rules.calculator.tokens import Token

_MAX_BITS = 4096
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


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
