"""Read an expression into a tree, and work it out in a loop: the model rewrites a batch of
windows, the gate checks them, and the formatter lays out more.

The loop never turns a digit into a value. Digits are only moved.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from autorule.arithmetic import gate
from autorule.arithmetic.gate import NOTHING, Number, OpenGate, Window
from autorule.core.errors import UsageError

MAX_DIGITS = 5000
MAX_SYMBOLS = 200  # Numbers, operators and brackets. It also keeps recursion within Python's limit.

_TOKEN = re.compile(r"[0-9]*\.[0-9]+|[0-9]+|\S")
_SPELLINGS = str.maketrans("\u2212[]", "-()")
_TIMES = "\u00d7"

MAX_FACTOR_DIGITS = 200  # A product's work grows with the square of its length.

Trace = Callable[[list[Window], list[str]], None]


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


class Solver:
    def __init__(self, gate: OpenGate, trace: Trace | None = None) -> None:
        self._gate, self._trace = gate, trace

    def solve(self, problem: Scalar | CrossProduct) -> str:
        if isinstance(problem, CrossProduct):
            return f"({', '.join(map(str, self._cross_product(problem)))})"
        return str(self._evaluate(problem))

    def _apply(self, rule: str, symbols: Iterable[str]) -> list[str]:
        """One pass."""
        if not (windows := [Window(rule, each) for each in symbols]):
            return []
        answers = self._gate.rewrite(windows)
        if self._trace:
            self._trace(windows, answers)
        return answers

    def _cross_product(self, problem: CrossProduct) -> list[Number]:
        named = dict(zip("abcdef", map(self._evaluate, problem.left + problem.right), strict=True))

        def term(symbols: str) -> Operation:
            return Operation(named.get(symbols[:1], NOTHING), "*", named.get(symbols[2:], NOTHING))

        expansions = self._apply("cross", "xyz")
        return [self._evaluate(Operation(term(e[:3]), e[3:4], term(e[4:]))) for e in expansions]

    def _evaluate(self, tree: Scalar) -> Number:
        if isinstance(tree, Number):
            return tree
        a, b = self._evaluate(tree.left), self._evaluate(tree.right)
        signs = f"{a.sign}a{tree.operator}{b.sign}b"
        if tree.operator == "*":
            (plan,) = self._apply("sign", [signs])
            digits, decimals = self._multiply(a.digits, b.digits), a.decimals + b.decimals
        else:
            upper, lower, decimals = gate.to_same_point(a, b)
            columns = self._align(upper, lower)
            (plan,) = self._apply("sign", [f"{signs} {self._compare(columns)}"])
            if "(b" in plan:
                columns = [column[::-1] for column in columns]
            digits = self._add(columns) if "a+b" in plan else self._subtract(columns)
        self._gate.require(("*" in plan) == ("*" in signs), f"{signs} became {plan}")
        return Number(plan[:1], digits, decimals).trimmed()

    def _align(self, upper: str, lower: str) -> list[str]:
        columns = gate.columns(upper, lower)
        shapes = self._apply("align", self._apply("map", columns))
        aligned = list(map(gate.filled_in, shapes, columns))
        self._gate.require("_" not in "".join(aligned), "a blank place was taken for a digit")
        return aligned

    def _compare(self, columns: list[str]) -> str:
        orders = self._apply("cmp", reversed(columns))
        while len(orders) > 1:
            pairs, odd = _paired(orders)
            orders = self._apply("order", map(" ".join, pairs)) + odd
        return orders[0]

    def _add(self, columns: list[str]) -> str:
        digits: dict[int, str] = {}
        totals = dict(enumerate(self._apply("add", columns)))
        while totals:
            digits |= {place: total[1:] for place, total in totals.items()}
            totals = self._pass_up("carry", digits, [p for p in totals if totals[p][:1] == "1"])
        return "".join(reversed(digits.values()))

    def _subtract(self, columns: list[str]) -> str:
        digits: dict[int, str] = {}
        totals = dict(enumerate(self._apply("sub", columns)))
        while totals:
            short = {place: total for place, total in totals.items() if total[:1] == "-"}
            digits |= {place: total[1:] for place, total in totals.items()}
            digits |= zip(short, self._apply("borrow", short.values()), strict=True)
            totals = self._pass_up("lend", digits, list(short))
        return "".join(reversed(digits.values()))

    def _pass_up(self, rule: str, digits: dict[int, str], places: list[int]) -> dict[int, str]:
        """The new totals of the columns above these."""
        above = [place + 1 for place in places if place + 1 in digits]
        self._gate.require(len(above) == len(places), f"`{rule}` ran past the first column")
        return dict(zip(above, self._apply(rule, map(digits.__getitem__, above)), strict=True))

    def _multiply(self, upper: str, lower: str) -> str:
        if max(len(upper), len(lower)) > MAX_FACTOR_DIGITS:
            raise UsageError(
                f"A factor has over {MAX_FACTOR_DIGITS} digits, the limit. Shorten it."
            )
        # The blank before a bare point, as in .5, is a zero that only the model can write.
        upper, lower = (self._add(self._align(n, "")) if "_" in n else n for n in (upper, lower))
        products = self._apply("mul", (f"{a} {b}" for b in reversed(lower) for a in upper))
        rows = gate.product_rows(products, len(upper) or 1)
        while len(rows) > 1:
            pairs, odd = _paired(rows)
            rows = [self._add(self._align(*pair)) for pair in pairs] + odd
        return "".join(rows)


def _paired(items: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Neighbours in twos, and the odd one left over."""
    return list(zip(items[::2], items[1::2], strict=False)), items[len(items) // 2 * 2 :]
