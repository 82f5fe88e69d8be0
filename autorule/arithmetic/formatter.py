"""The RefeedFormatter: it moves symbols between passes. It computes nothing and adds no digit."""

from dataclasses import dataclass

from autorule.arithmetic.gate import BLANK


@dataclass(frozen=True)
class Number:
    sign: str
    digits: str
    decimals: int = 0  # How many of the digits follow the point.

    @classmethod
    def read(cls, text: str) -> "Number":
        whole, _, fraction = text.partition(".")
        return cls("+", (whole or BLANK) + fraction, len(fraction))

    def trimmed(self) -> "Number":
        """Without the zeros at either end that say nothing."""
        point = len(self.digits) - self.decimals
        whole, fraction = self.digits[:point], self.digits[point:].rstrip("0")
        return Number(self.sign, (whole.lstrip("0") or whole[-1:]) + fraction, len(fraction))

    def __str__(self) -> str:
        point = len(self.digits) - self.decimals
        sign = "-" if self.sign == "-" and self.digits.strip("0") else ""
        return f"{sign}{self.digits[:point]}.{self.digits[point:]}".removesuffix(".")


NOTHING = Number("+", BLANK)


def to_same_point(first: Number, second: Number) -> tuple[str, str, int]:
    decimals = max(first.decimals, second.decimals)
    upper, lower = (each.digits + BLANK * (decimals - each.decimals) for each in (first, second))
    return upper, lower, decimals


def columns(upper: str, lower: str) -> list[str]:
    """From the units upward, with a spare column for a carry."""
    width = max(len(upper), len(lower)) + 1
    pairs = zip(upper.rjust(width, BLANK), lower.rjust(width, BLANK), strict=True)
    return [f"{a} {b}" for a, b in pairs][::-1]


def filled_in(shape: str, column: str) -> str:
    """A column's digits, in place of their symbols."""
    return shape.replace("a", column[0]).replace("b", column[-1])


def product_rows(products: list[str], width: int) -> list[str]:
    """Two rows to add for each digit of a multiplier: its products' units, and their tens."""
    rows = []
    for shift, start in enumerate(range(0, len(products), width)):
        of_digit = products[start : start + width]
        rows.append("".join(each[1:] for each in of_digit) + BLANK * shift)
        rows.append("".join(each[:1] for each in of_digit) + BLANK * (shift + 1))
    return rows
