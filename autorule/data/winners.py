"""Read who won, from a winner column or a ranked list. A swapped winner trains the model
backwards, so nothing is guessed.
"""

import re
import reprlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from string import ascii_lowercase
from typing import Any

from autorule.core.errors import UsageError
from autorule.core.readers.cells import Shown, leads, literal, number, plain
from autorule.data.columns import Row, by_plain_names
from autorule.data.pairs import Dropped

_TIE = r"(?:tie|draw|both|equal|same|neither)\w*|no_preference"
_SIDE = re.compile(
    r"(?:(?:model|response|output|text|answer|option|reply|completion|assistant)_?)?"
    r"(?:(?P<a>a|1|left|first)|(?P<b>b|2|right|second))(?:_(?:is_)?(?:better|wins|won))?|"
    rf"(?P<tie>{_TIE})"
)
# As in A>B, B>>A or A=B.
_COMPARISON = re.compile(r"\s*(\w[\w ]*?)\s*(>+|<+|=+|~=?|\u2248)\s*(\w[\w ]*?)\s*")
_MARKS = ("status", "winner", "label", "preference", "verdict", "result", "outcome", "decision")
_FLAGS = ("tie", "tied", "is_tie", "is_tied", "draw", "is_draw")
_NO_LABEL = re.compile(
    r"n_?a|nan|none|null|skip(ped)?|unsure|not_sure|unknown|unclear|tbd|todo|pending|not_applicable|"
)
_OPPOSITES: dict[Any, Any] = {0: 1, 1: 0, "negative": "positive", "positive": "negative"}

_MOST_COMPARED = 32

LISTS = (
    "answers", "responses", "completions", "candidates", "outputs", "generations", "replies",
    "choices",
)  # fmt: skip
_BEST_FIRST = tuple(f"ranked_{name}" for name in LISTS)
TEXTS = ("answer", "response", "completion", "text", "content", "output", "reply", "message")
_RANKS = ("rank", "ranks", "ranking", "rankings", "order")  # The lowest is the best.
_SCORES = (
    "score", "scores", "rating", "ratings", "reward", "rewards", "overall_score", "pm_score",
    "votes", "vote_counts", "upvotes", "wins",
)  # fmt: skip


class AmbiguousError(UsageError):
    """The whole column is in doubt, so skipping this row would not help."""


def by_margin(margin: float | None) -> bool:
    """Did the first side win? `margin` is how far it is ahead."""
    if not margin:
        raise Dropped("with no label" if margin is None else "tied")
    return margin > 0


def two_readings(where: str, column: str, value: Any) -> AmbiguousError:
    return AmbiguousError(
        f"{where}: {column} is {value}, which could mean that either reply won. Say what it holds "
        "when the first wins and when the second does, as in --map a_wins=0 --map b_wins=1. "
        "For a signed strength, pass --map a_wins=negative or a_wins=positive."
    )


def by_scores(first: Any, second: Any, where: str) -> bool:
    if len(found := leads(first, second)) > 1:
        raise AmbiguousError(
            f"{where}: the scores {first} and {second} can be read so that either is higher. "
            "Write both as plain numbers on one scale, with no mark between thousands."
        )
    return by_margin(next(iter(found), None))


class WinnerColumn:
    """Where a cell could be a label or a reply's own text, the other rows say which it is."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        stated = {"a_wins": "a", "b_wins": "b", "tie": "tie"}
        self._stated = {_key(mapping[key]): side for key, side in stated.items() if key in mapping}
        for value, side in list(self._stated.items()):
            if len(self._stated) == 1 and value in _OPPOSITES and side != "tie":
                self._stated[_OPPOSITES[value]] = "b" if side == "a" else "a"
        self._unsettled: AmbiguousError | None = None
        self._counts_to_two = False
        self._kinds: set[str] = set()  # What the cells that leave no doubt have been.
        self._doubt: AmbiguousError | None = None
        self._holds_text: bool | None = None

    def first_won(
        self, row: dict[str, Any], column: str, sides: tuple[str, str], where: str
    ) -> bool:
        value = row[column]
        if isinstance(value, dict) and "selected" in value:  # Label Studio's short export.
            value = value["selected"]
        if value is None or not str(value).strip() or str(value) == "nan":
            raise Dropped("with no label")
        side = self._as_stated(value) or self._side(value, row, column, sides, where)
        return by_margin({"a": 1, "b": -1, "tie": 0}[side])

    def settle(self) -> bool:
        """After the last row. True if the rows must be read again, now that their kind is known."""
        if self._doubt and self._holds_text is None:
            if len(self._kinds) != 1:
                raise self._doubt
            self._holds_text = "text" in self._kinds
            return True
        # A 1 is the first reply only where the column also holds a 2.
        if self._unsettled and not self._counts_to_two:
            raise self._unsettled
        return False

    def _as_stated(self, value: Any) -> str | None:
        key = _key(value)
        if isinstance(key, float) and self._stated.keys() & {"negative", "positive"}:
            return self._stated.get("negative" if key < 0 else "positive") if key else "tie"
        return self._stated.get(key)

    def _side(
        self, value: Any, row: dict[str, Any], column: str, sides: tuple[str, str], where: str
    ) -> str:
        named = dict(zip("ab", sides, strict=True))
        quoted = _only([side for side, name in named.items() if _same_text(value, row[name])])
        labelled = self._label(_key(value), named)
        if quoted and not labelled:
            self._kinds.add("text")
        elif quoted and quoted != labelled and self._holds_text is None:
            self._doubt = self._doubt or AmbiguousError(
                f"{where}: {column} is {reprlib.repr(value)}, which names one reply and is the "
                "other's text. Write A or B there, or pass --map a_wins=VALUE,b_wins=VALUE."
            )
        if quoted and (not labelled or quoted == labelled or self._holds_text is not False):
            return quoted
        if labelled:
            self._kinds.add("label")
            if isinstance(_key(value), float) and not sides[0][-1].isdigit():
                self._counts_to_two |= _key(value) == 2
                self._unsettled = self._unsettled or two_readings(where, column, value)
            return labelled
        if isinstance(_key(value), float):
            raise two_readings(where, column, value)
        if by_model := _only([side for side in named if value == row.get(f"model_{side}")]):
            return by_model
        if _NO_LABEL.fullmatch(plain(value)):
            raise Dropped("with no label")
        raise UsageError(
            f"{where}: {column} is {reprlib.repr(value)}, which names neither reply. Fix it, or "
            "say what it means with --map a_wins=VALUE, b_wins=VALUE or tie=VALUE."
        )

    def _label(self, label: Any, named: dict[str, str]) -> str | None:
        if not {"a", "b"} & set(self._stated.values()):
            for side, name in named.items():
                if label == name or (name[-1].isdigit() and label == int(name[-1])):
                    return side
            if label in (1, 2) and not named["a"][-1].isdigit():
                return "a" if label == 1 else "b"
        won, _, lost = str(label).partition(">")
        if lost:
            sides = [self._label(_read_label(each), named) for each in (won, lost)]
            return sides[0] if {*sides} == {"a", "b"} else None
        match = _SIDE.fullmatch(str(label))
        is_sure = match and (match["tie"] or not named["a"].endswith("0"))
        return str(match.lastgroup) if match and is_sure else None


def _same_text(first: Any, second: Any) -> bool:
    return first == second or str(first).strip() == str(second).strip()


def _only(sides: list[str]) -> str | None:
    return "tie" if len(sides) > 1 else next(iter(sides), None)


def _key(value: Any) -> Any:
    return number(value) if isinstance(value, Shown) else _read_label(str(value))


@lru_cache(maxsize=256)
def _read_label(text: str) -> Any:
    """A sign stays, since it may be all that tells two labels apart."""
    if (found := number(text)) is not None:
        return found
    if compared := _COMPARISON.fullmatch(text.strip("[] ")):
        first, sign, second = plain(compared[1]), compared[2][0], plain(compared[3])
        return {">": f"{first}>{second}", "<": f"{second}>{first}"}.get(sign, "tie")
    signs = re.sub(r"[^<>=~+\u2248]", "", text)
    return "tie" if text.strip() == "=" else plain(text) + signs


def is_marked_tied(row: Row) -> bool:
    """Some sets put a tie's two replies under chosen and rejected, and say so in another column."""
    if not any("chosen" in name or "preferred" in name for name in row):
        return False
    marks = (str(_key(dict.get(row, name))) for name in _MARKS if name in row)
    is_flagged = any(number(dict.get(row, name)) == 1 for name in _FLAGS if name in row)
    return is_flagged or any(
        re.fullmatch(r"(tied?|draw)(_\w+)?|equal|same|both_\w+", m) for m in marks
    )


def one_of_each(chosen: Any, rejected: Any) -> tuple[Any, Any]:
    """A side may list several replies. The two nearest in length differ least in all else."""
    sides = [_alternatives(each) for each in (chosen, rejected)]
    if not any(sides):
        return chosen, rejected
    good, bad = sides[0] or [chosen], sides[1] or [rejected]
    pairs = ((a, b) for a in good[:_MOST_COMPARED] for b in bad[:_MOST_COMPARED])
    return min(
        pairs, key=lambda p: (p[0] == p[1], not all(p), abs(len(str(p[0])) - len(str(p[1]))))
    )


def _alternatives(side: Any) -> list[str]:
    is_texts = isinstance(side, list | tuple) and all(isinstance(each, str) for each in side)
    return list(side) if is_texts else []


def ranked_column(row: Row) -> str | None:
    """The list of replies, if the row says how they compare."""
    for name in (*_BEST_FIRST, *LISTS):
        if name not in row:
            continue
        first = next(iter(_listed(dict.get(row, name))), None)
        measures = {*row, *(by_plain_names(first) if isinstance(first, dict) else ())}
        is_empty = first is None and not dict.get(row, name)  # Or it is a header's.
        if name in _BEST_FIRST or is_empty or measures & {*_RANKS, *_SCORES}:
            return name
    return None


def best_and_worst(row: Row, name: str, where: str) -> tuple[Any, Any]:
    items = [by_plain_names(e) if isinstance(e, dict) else {"text": e} for e in _listed(row[name])]
    if len(items) < 2:
        raise Dropped("with fewer than two replies")
    measure = _first(items[0], (*_RANKS, *_SCORES))
    if measure:
        values = [item.get(measure) for item in items]
    elif measure := _first(row, (*_RANKS, *_SCORES)):
        values = _listed(row[measure])
        if measure == "votes":
            values = _tally(values, len(items), where)
    else:
        measure, values = "rank", list(range(len(items)))
    if len(values) != len(items):
        raise UsageError(f"{where}: {name} and {measure} differ in length. Give each reply one.")

    sign = -1 if measure in _RANKS else 1
    merits = {at: sign * n for at, each in enumerate(values) if (n := number(each)) is not None}
    if len({*merits.values()}) < 2:
        raise Dropped("tied" if len(merits) > 1 else "with no label")
    best, worst = max(merits, key=merits.__getitem__), min(merits, key=merits.__getitem__)
    if measure in ("ranking", "order") and measure not in items[0]:
        _require_one_reading([-merit for merit in merits.values()], best, worst, measure, where)
    if not (text := _first(items[best], TEXTS)):
        raise UsageError(f"{where}: each of the {name} needs its text under `text` or `answer`.")
    return items[best][text], items[worst].get(text)


def _tally(votes: list[Any], replies: int, where: str) -> list[Any]:
    """Each reply's count, from the counts themselves or from each voter's pick."""
    letters = [str(each).strip().lower() for each in votes]
    names = list(ascii_lowercase[:replies])
    if votes and {*letters} <= {*names}:
        return [letters.count(name) for name in names]
    picks = [number(each) for each in votes]
    first = 0 if 0 in picks else 1
    could_be_picks = bool(votes) and {*picks} <= {*range(first, first + replies)}
    if not could_be_picks:
        return votes
    if len(votes) == replies or not {0, replies} & {*picks}:
        raise AmbiguousError(
            f"{where}: votes is {reprlib.repr(votes)}, which can be read in more than one way. If "
            "it counts each reply's votes, pass --map scores=votes. Write voters' picks as A, B, C."
        )
    return [picks.count(first + at) for at in range(replies)]


def _require_one_reading(values: list[float], best: int, worst: int, name: str, where: str) -> None:
    """[2, 0, 1] may be each reply's rank, or the replies' numbers from best to worst."""
    places = [value - min(values) for value in values]
    if sorted(places) == list(range(len(places))) and (places[0], places[-1]) != (best, worst):
        raise AmbiguousError(
            f"{where}: {name} could hold each reply's rank, or list the replies from best to "
            f"worst. If it holds ranks, pass --map ranks={name}."
        )


def _first(row: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in row), None)


def _listed(cell: Any) -> list[Any]:
    cell = literal(cell) if isinstance(cell, str) else cell
    return cell if isinstance(cell, list) else []
