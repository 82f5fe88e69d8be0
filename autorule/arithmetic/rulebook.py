"""Every rule that the model is taught. No window holds more than one digit of any number."""

from itertools import product

from autorule.arithmetic.gate import BLANK, WORDINGS, Window

Rulebook = dict[Window, str]

_DIGITS = range(10)
_ORDERS = "<=>"


def rulebook() -> Rulebook:
    return _columns() | _facts() | _regrouping() | _comparison() | _signs() | _cross_product()


def records(rules: Rulebook) -> list[tuple[str, str]]:
    """Prompts and their answers."""
    return [
        (window.prompt(wording), answer)
        for window, answer in rules.items()
        for wording in range(WORDINGS)
    ]


def _columns() -> Rulebook:
    """A column's digits become the symbols a and b, and a blank place becomes a zero."""
    rules = {}
    for upper, lower in product([*map(str, _DIGITS), BLANK], repeat=2):
        shape = f"{BLANK if upper == BLANK else 'a'} {BLANK if lower == BLANK else 'b'}"
        rules[Window("map", f"{upper} {lower}")] = shape
        rules[Window("align", shape)] = shape.replace(BLANK, "0")
    return rules


def _facts() -> Rulebook:
    rules = {}
    for a, b in product(_DIGITS, repeat=2):
        rules[Window("add", f"{a} {b}")] = f"{a + b:02}"
        rules[Window("sub", f"{a} {b}")] = f"{a - b:+}"
        rules[Window("mul", f"{a} {b}")] = f"{a * b:02}"
    return rules


def _regrouping() -> Rulebook:
    carry = {Window("carry", str(digit)): f"{digit + 1:02}" for digit in _DIGITS}
    borrow = {Window("borrow", f"-{short}"): str(10 - short) for short in _DIGITS[1:]}
    lend = {Window("lend", str(digit)): f"{digit - 1:+}" for digit in _DIGITS}
    return carry | borrow | lend


def _comparison() -> Rulebook:
    rules = {}
    for a, b in product(_DIGITS, repeat=2):
        rules[Window("cmp", f"{a} {b}")] = "<" if a < b else ">" if a > b else "="
    for higher, lower in product(_ORDERS, repeat=2):
        rules[Window("order", f"{higher} {lower}")] = lower if higher == "=" else higher
    return rules


def _signs() -> Rulebook:
    """From the signs, and which of a and b is larger, to one operation on their sizes."""
    rules = {}
    for first, second in product("+-", repeat=2):
        rules[Window("sign", f"{first}a*{second}b")] = f"{'+' if first == second else '-'}(a*b)"
        for operator, order in product("+-", _ORDERS):
            added = "+" if operator == second else "-"
            if first == added:
                plan = f"{first}(a+b)"
            else:
                plan = f"{added}(b-a)" if order == "<" else f"{first}(a-b)"
            rules[Window("sign", f"{first}a{operator}{second}b {order}")] = plan
    return rules


def _cross_product() -> Rulebook:
    """The components of (a, b, c) x (d, e, f)."""
    components = {"x": "b*f-c*e", "y": "c*d-a*f", "z": "a*e-b*d"}
    return {Window("cross", axis): expansion for axis, expansion in components.items()}
