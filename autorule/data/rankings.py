"""Rows that rank or score a list of replies. Each gives one pair: its best over its worst."""

from collections.abc import Mapping, Sequence
from typing import Any

from autorule.core.errors import UsageError
from autorule.data.columns import Row, by_plain_names
from autorule.data.messages import literal
from autorule.data.numbers import number
from autorule.data.pairs import Dropped
from autorule.data.winners import AmbiguousError

LISTS = (
    "answers", "responses", "completions", "candidates", "outputs", "generations", "replies",
    "choices",
)  # fmt: skip
_BEST_FIRST = tuple(f"ranked_{name}" for name in LISTS)
TEXTS = ("answer", "response", "completion", "text", "content", "output", "reply", "message")
_RANKS = ("rank", "ranks", "ranking", "rankings", "order")  # The lowest is the best.
_SCORES = (
    "score", "scores", "rating", "ratings", "reward", "rewards", "overall_score", "pm_score",
)  # fmt: skip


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
