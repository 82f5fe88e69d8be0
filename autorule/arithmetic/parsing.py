"""Read an expression into a tree, or refuse it with the reason."""

import re
from dataclasses import dataclass

from autorule.arithmetic.gate import NOTHING, Number
from autorule.core.errors import UsageError

MAX_DIGITS = 5000
MAX_SYMBOLS = 200  # Numbers, operators and brackets. It also keeps recursion within Python's limit.

_TOKEN = re.compile(r"[0-9]*\.[0-9]+|[0-9]+|\S")
_SPELLINGS = str.maketrans("\u2212[]", "-()")
_TIMES = "\u00d7"


@dataclass(frozen=True)
class Operation:
    left: "Scalar"
    operator: str
    right: "Scalar"


Scalar = Number | Operation


@dataclass(frozen=True)
class CrossProduct:
    left: tuple[Scalar, ...]
    right: tuple[Scalar, ...]


def parse(text: str) -> Scalar | CrossProduct:
    tokens = _TOKEN.findall(text.translate(_SPELLINGS))
    if len(tokens) > MAX_SYMBOLS:
        raise UsageError(
            f"The expression has over {MAX_SYMBOLS} numbers, operators and brackets. Split it."
        )
    parser = _Parser(tokens)
    is_cross_product = "," in tokens and ("x" in tokens or _TIMES in tokens)
    tree = parser.cross_product() if is_cross_product else parser.sum()
    parser.expect("")
    # Even a lone number goes through the model.
    return Operation(NOTHING, "+", tree) if isinstance(tree, Number) else tree


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self._rest = ["", *reversed(tokens)]

    def cross_product(self) -> CrossProduct:
        left = self._vector()
        self.expect("x", _TIMES)
        return CrossProduct(left, self._vector())

    def sum(self) -> Scalar:
        tree = self._product()
        while operator := self._take("+", "-"):
            tree = Operation(tree, operator, self._product())
        return tree

    def expect(self, *wanted: str) -> None:
        if self._take(*wanted) is None:
            raise self._unexpected()

    def _vector(self) -> tuple[Scalar, ...]:
        components = []
        for opening in "(,,":
            self.expect(opening)
            components.append(self.sum())
        self.expect(")")
        return tuple(components)

    def _product(self) -> Scalar:
        tree = self._factor()
        while self._take("*", _TIMES):
            tree = Operation(tree, "*", self._factor())
        return tree

    def _factor(self) -> Scalar:
        if sign := self._take("+", "-"):
            return Operation(NOTHING, sign, self._factor())
        if self._take("("):
            tree = self.sum()
            self.expect(")")
            return tree
        if not re.search("[0-9]", self._rest[-1]):
            raise self._unexpected()
        if len((number := Number.read(self._rest.pop())).digits) > MAX_DIGITS:
            raise UsageError(f"A number has over {MAX_DIGITS:,} digits, the limit. Shorten it.")
        return number

    def _take(self, *wanted: str) -> str | None:
        return self._rest.pop() if self._rest[-1] in wanted else None

    def _unexpected(self) -> UsageError:
        found = self._rest[-1]
        cause = f"Did not expect {found[:20]!r} there" if found else "The expression ends too soon"
        return UsageError(
            f"{cause}. Write integers and decimals with +, -, * and brackets, as in "
            "-1.5*(2+30), or a cross product, as in (1,2,3) x (4,5,6)."
        )
