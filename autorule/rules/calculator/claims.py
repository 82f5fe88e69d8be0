"""Find what a reply asserts to be equal, where both sides can be read whole."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from autorule.rules.calculator.tokens import Token, plain_text, tokens

_LONGEST_SIDE = 120
_SENTENCE_END = re.compile(r"(?<=[a-z\d)][.!?]) +(?=[A-Z])|\n")
# A sentence with one of these denies its sum, or does not mean ordinary arithmetic by it.
_NOT_ASSERTED = re.compile(
    r"\b(incorrect(ly)?|false(ly)?|wrong(ly)?|mistak\w+|erro\w+|(not|n't) (true|correct|right)"
    r"|mod|modulo|modul(us|ar)|binary|base[- ](\d+|two)|hex\w*|octal|xor|bitwise|remainder"
    r"|integer division|floor|synerg\w+)\b|\d ?R ?\d|\b(print|assert|return)\b.{0,80}[(;]|//",
    re.IGNORECASE,
)
# Words that make the arithmetic beside them part of something larger.
_OPERATION = re.compile(
    r"of|by|from|over|half|twice|double|triple|negative|squared|cubed|factorial|power|root|sqrt|pi"
    r"|(arc)?(sin|cos|tan)|log\d*|ln|exp|than|choose|subtract(ed)?|out|off|st|nd|rd|th"
    r"|halves|thirds?|quarters?|fifths?|am|pm",
    re.IGNORECASE,
)
_RANGE = re.compile(r"to|and|or|by|between")
_TOTAL = re.compile(r"total|sum|product|result|value|cost|price|profit|area|volume|distance")

Side = Sequence[Token]


@dataclass(frozen=True)
class Claim:
    sentence: str
    left: Side
    right: Side
    is_rough: bool
    earlier: tuple[Side, ...] = ()  # What a chain of equalities began with.
    is_aside: bool = False  # As in "5 miles (8 km)".

    def text(self, side: Side) -> str:
        """Without the prose that may follow the result."""
        last = side[-1]
        if last is not self.right[-1] or not last.has_other_words:
            return self.sentence[side[0].start : last.end]
        return f"{self.sentence[side[0].start : last.start]}{last.text} {last.unit_text}".strip()


def sentences(reply: str) -> Iterator[str]:
    """Those that hold a number."""
    return (each for each in _SENTENCE_END.split(plain_text(reply)) if re.search(r"\d", each))


def claims(sentence: str) -> Iterator[Claim]:
    if not _NOT_ASSERTED.search(sentence):
        found = _with_implied_products(tokens(sentence))
        yield from _equalities(sentence, found)
        yield from _asides(sentence, found)


def is_lone(side: Side) -> bool:
    """One amount, with no more than a sign."""
    return [token.text for token in side if token.kind != "amount"] in ([], ["-"]) and (
        sum(token.kind == "amount" for token in side) == 1
    )


def is_fraction(side: Side) -> bool:
    """As in 3/4, which is as often a number as a calculation."""
    bare = [token for token in side if token.kind not in ("open", "close")]
    return (
        len(bare) == 3 and bare[1].text == "/" and bare[0].end == bare[1].start == bare[2].start - 1
    )


def _with_implied_products(found: list[Token]) -> list[Token]:
    """2(3 + 4), with no space, is a product."""
    result = found[:1]
    for before, token in pairwise(found):
        is_bare = before.kind == "close" or (before.kind == "amount" and not before.label)
        if is_bare and token.text == "(" and before.end == token.start:
            result.append(Token("operator", "*", token.start, token.start))
        result.append(token)
    return result


def _equalities(sentence: str, found: list[Token]) -> Iterator[Claim]:
    chain: tuple[Side, ...] = ()
    last: Side = ()
    for at, relation in enumerate(found):
        if relation.kind != "relation":
            continue
        before = found[max(0, at - _LONGEST_SIDE) : at]
        after = found[at + 1 : at + 1 + _LONGEST_SIDE]
        is_rough = relation.text == "≈" or (bool(after) and after[0].kind == "roughly")
        left = _left_side(before)
        right = _right_side(after[1:] if after and after[0].kind == "roughly" else after)
        chain = chain[-3:] if left and left == last else ()
        if left and right and not _is_range(left, right):
            claim = Claim(sentence, left, right, is_rough, chain)
            if relation.text.lower() != "is":
                yield claim
            elif _is_plain_speech(left, right):
                yield replace(claim, is_rough=is_rough or is_lone(left))
        chain, last = (*chain, left) if left else (), right


def _asides(sentence: str, found: list[Token]) -> Iterator[Claim]:
    for at, amount in enumerate(found):
        if amount.kind != "amount" or [t.kind for t in found[at + 1 : at + 2]] != ["open"]:
            continue
        inside = [t for t in found[at + 2 : at + 7] if t.kind != "roughly" and t.text != "or"]
        left, right = _left_side(found[max(0, at - 8) : at + 1]), _right_side(inside)
        is_closed = [token.kind for token in inside[len(right) : len(right) + 1]] == ["close"]
        if is_lone(right) and is_closed and (is_lone(left) or is_fraction(left)):
            yield Claim(sentence, left, right, is_rough=True, is_aside=True)


def _run(found: Sequence[Token], opening: str) -> int:
    """How many tokens, from the first, can belong to one expression."""
    depth, wants_operand, end = 0, True, 0
    for at, token in enumerate(found):
        if token.kind == "operator":
            wants_operand = True
        elif token.kind in ("amount", opening) and wants_operand:
            depth += token.kind == opening
            wants_operand = token.kind == opening
        elif token.kind in {"open", "close"} - {opening} and depth:
            depth, wants_operand = depth - 1, False
        else:
            break
        end = at + 1
    return 0 if depth or end == _LONGEST_SIDE else end


def _left_side(before: list[Token]) -> Side:
    length = _run(before[::-1], "close")
    rest, side = before[: len(before) - length], before[len(before) - length :]
    if not side or any(_has_operation(token) for token in side):
        return ()
    if not rest:
        return side
    neighbour, is_touching = rest[-1], rest[-1].end == side[0].start
    if neighbour.kind == "word":
        is_subtracted = side[0].kind == "operator" and side[0].end != side[1 % len(side)].start
        return () if is_touching or is_subtracted or _leads_into_more(rest, side) else side
    if neighbour.kind == "amount":  # "Step 2 adds 3 + 4", but not "2 hours 30 minutes + ...".
        return side if neighbour.has_other_words and not _has_operation(neighbour) else ()
    if neighbour.text == "," and len(rest) > 1 and rest[-2].units:
        return ()
    return side if neighbour.kind in ("stop", "relation", "open", "roughly") else ()


def _leads_into_more(before: list[Token], side: Side) -> bool:
    """Does the last word make what follows a part of something larger?"""
    word, earlier = before[-1].text, before[-2:-1]
    if earlier and len(earlier[0].label) > 3:  # By now its label has run on into prose.
        earlier = [replace(earlier[0], kind="word", text=earlier[0].label[-1])]
    if word == "of" and earlier and earlier[0].kind == "word":  # "A total of", or "half of"?
        noun = earlier[0].text
        return bool(_OPERATION.fullmatch(noun)) if is_lone(side) else not _TOTAL.fullmatch(noun)
    ends_a_range = _RANGE.fullmatch(word) and earlier and earlier[0].kind == "amount"
    if ends_a_range and (is_lone(side) or earlier[0].units):
        return True
    is_variable = len(word) == 1 and not (word in "aA" and is_lone(side))
    return is_variable or bool(_OPERATION.fullmatch(word))


def _right_side(after: list[Token]) -> Side:
    length = _run(after, "open")
    side, rest = after[:length], after[length:]
    if not side or any(_has_operation(token, is_last=token is side[-1]) for token in side):
        return ()
    kinds = [token.kind for token in rest[:2]]
    is_prose = side[-1].has_other_words and not {"than", "of"} & set(side[-1].label[:3])
    if kinds[:1] in (["amount"], ["other"], ["unreadable"]) and not is_prose:
        return ()
    if rest and _OPERATION.fullmatch(rest[0].text) and kinds[1:] != ["word"]:
        return ()
    if kinds[1:] == ["amount"]:
        goes_on = _RANGE.fullmatch(rest[0].text) or (rest[0].text == "," and side[-1].units)
        is_next_claim = any(token.kind == "relation" for token in rest[:12])
        is_factor = kinds[0] == "open" and not side[-1].label and side[-1].text[0].isdigit()
        if (goes_on and not is_next_claim) or is_factor:
            return ()
    return side


def _has_operation(token: Token, is_last: bool = False) -> bool:
    """Is there more to this amount than its number: a variable, or an operation in words?"""
    if not token.label:
        return False
    first = token.label[0]
    ends = {first} if is_last else {first, token.label[-1]}
    is_letter = any(len(word) == 1 and word not in "a/()" for word in ends)
    is_symbol = (token.is_glued or is_letter) and not token.unit_text
    # After a result, prose may follow. Further into a label, "of" is innocent: "3 cups of milk".
    later = [] if is_last else [word for word in token.label[1:] if word != "of"]
    return is_symbol or any(_OPERATION.fullmatch(word) for word in (first, *later))


def _is_range(left: Side, right: Side) -> bool:
    """As in the scale "1-3 = 10 points"."""
    if [token.text for token in left[1::2]] != ["-"] or len(left) != 3:
        return False
    is_tight = left[0].end == left[1].start and left[1].end == left[2].start
    return is_tight and left[0].value < left[2].value and right[0].text != "-"


def _is_plain_speech(left: Side, right: Side) -> bool:
    """Whether "is" means "equals", as it does not in "a 4 x 6 print is $2"."""
    if not is_lone(right) or left[-1].has_other_words or right[-1].has_other_words:
        return False
    is_cramped = all(a.end == b.start for a, b in pairwise(left))
    return is_lone(left) or not is_cramped
