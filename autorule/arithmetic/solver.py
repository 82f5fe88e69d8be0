"""The loop: the model rewrites a batch of windows, the gate checks, the formatter lays out more.

Nothing here turns a digit into a value. Digits are only moved.
"""

from collections.abc import Callable, Iterable

from autorule.arithmetic import gate
from autorule.arithmetic.gate import NOTHING, Number, OpenGate, Window
from autorule.arithmetic.parsing import CrossProduct, Operation, Scalar
from autorule.core.errors import UsageError

MAX_FACTOR_DIGITS = 200  # A product's work grows with the square of its length.

Trace = Callable[[list[Window], list[str]], None]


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
