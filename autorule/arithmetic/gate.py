"""Between two passes. The VeriGate checks the form and the invariants of each rewrite, and knows
no answers. The RefeedFormatter moves symbols: it computes nothing and adds no digit.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autorule.core.errors import AutoRuleError

Ask = Callable[[Sequence[str]], list[str]]

_FORMS = {
    "map": r"[a_] [b_]",
    "align": r"[a0] [b0]",
    "add": r"0\d|1[0-8]",
    "sub": r"\+\d|-[1-9]",
    "mul": r"[0-8]\d",
    "carry": r"0[1-9]|10",
    "borrow": r"[1-9]",
    "lend": r"\+[0-8]|-1",
    "cmp": r"[<=>]",
    "order": r"[<=>]",
    "sign": r"[+-]\((a[-+*]b|b-a)\)",
    "cross": r"([abc])\*([def])-(?!\1)[abc]\*(?!\2)[def]",
}
# What swapping a window's two digits must do to the model's own answer.
_SWAPS = {
    "add": str.maketrans("", ""),
    "mul": str.maketrans("", ""),
    "sub": str.maketrans("+-", "-+"),
    "cmp": str.maketrans("<>", "><"),
}
BLANK = "_"  # A place where a number has no digit.
WORDINGS = 2


class Window(NamedTuple):
    """The few symbols that one application of a rule can see."""

    rule: str
    symbols: str

    def prompt(self, wording: int) -> str:
        """Each rule is taught in two wordings, so that asking again is not rolling dice."""
        return (f"{self.rule} {self.symbols}:", f"{self.symbols} {self.rule}:")[wording]

    def __str__(self) -> str:
        return f"{self.rule} {self.symbols}"


class Refusal(AutoRuleError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"No answer: {cause}. The model has not learnt its rules. "
            "Train another with `autorule arithmetic train --out DIR`, and pass --model DIR."
        )


class OpenGate:
    """Takes the model's first answer as it is. `eval` uses it to show what the gate adds."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def rewrite(self, windows: Sequence[Window]) -> list[str]:
        return self._ask([window.prompt(0) for window in windows])

    def require(self, holds: bool, otherwise: str) -> None:
        """An invariant of a whole number, which no one window shows."""


class VeriGate(OpenGate):
    def rewrite(self, windows: Sequence[Window]) -> list[str]:
        accepted: dict[Window, str] = {}
        pending = list(dict.fromkeys(windows))
        for wording in range(WORDINGS):
            asked = [*pending, *map(_swapped, pending)]
            answers = dict(zip(asked, self._ask([w.prompt(wording) for w in asked]), strict=True))
            faults = {window: fault for window in pending if (fault := _fault(window, answers))}
            accepted |= {window: answers[window] for window in pending if window not in faults}
            if not (pending := list(faults)):
                return [accepted[window] for window in windows]
        raise Refusal(f"the gate refused `{pending[0]}` in every wording ({faults[pending[0]]})")

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise Refusal(otherwise)


def _swapped(window: Window) -> Window:
    return Window(window.rule, window.symbols[::-1]) if window.rule in _SWAPS else window


def _fault(window: Window, answers: dict[Window, str]) -> str | None:
    answer, other = answers[window], _swapped(window)
    if not re.fullmatch(_FORMS[window.rule], answer, re.ASCII):
        return f"{answer!r} has the wrong form"
    if other != window and answers[other] != answer.translate(_SWAPS[window.rule]):
        return f"it gave {answer}, but {answers[other]!r} for `{other}`"
    return None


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
