"""A row's own rules, from the ways that data sets write them."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from autorule.core.errors import UsageError
from autorule.core.files import parse_json
from autorule.core.logs import warn_once
from autorule.core.readers.cells import is_nan, literal, number, plain
from autorule.core.schema import parse_yaml
from autorule.rules.rule import LIST_MARKER, Rule

Checklist = tuple[Rule, ...]

MAX_RULES = 200

_TEXTS = (
    "criterion", "rule", "rule_text", "requirement", "statement", "rubric", "rubric_item", "item",
    "rules", "criteria", "guideline", "guidelines", "description", "question", "target_question",
    "content", "title",
)  # fmt: skip
_WEIGHTS = (
    "points",
    "point",
    "score",
    "importance",
    "value",
    "weights",
    "scores",
    "max_points",
    "max_score",
    "marks",
    "pts",
    "reward",
)
_KEYS = {name: name for name in Rule.model_fields if name not in ("source", "scale")} | {
    **dict.fromkeys(_TEXTS, "text"),
    **dict.fromkeys(_WEIGHTS, "weight"),
    "rule_id": "id",
    "condition": "when",
}
# A file's header is found by these. The others are also what data sets call their own columns.
_HEADINGS = {"text", *_TEXTS[:5], *_TEXTS[8:13]}
_MISTYPED = (*(key for key, name in _KEYS.items() if key == name), "points", "condition")
_WRAPPERS = ("rubric", "rubrics", "criteria", "rules", "items", "checklist", "rubric_items")
_PASSING_ANSWERS = ("pass_criteria", "expected", "expected_answer", "passing_answer", "answer")
_POLARITIES = ("type", "polarity", "category", "sign", "direction")
_FAULTS = ("negative", "penalty", "pitfall", "fault")
_LABELS = re.compile(r"(\w+_)?(id|idx|index|number|no|n|position|order|version)|")
_NUMBERED_ITEM = re.compile(r"(?:^|\s)\(?(\d{1,3})[.)]\s+")
_DEEPEST = 4


def to_checklist(value: Any, where: str) -> Checklist:
    """A negative weight makes a penalty, and a weight of 0 leaves the rule out."""
    where = f"{where}, rules"
    if len(items := _items(value, where)) > MAX_RULES:
        raise UsageError(f"{where}: a row may have {MAX_RULES} rules at most. Prune them.")
    return joined((), tuple(rules_of(items, where)), where)


def joined(first: Checklist, second: Checklist, where: str) -> Checklist:
    by_id = {rule.id: rule for rule in first}
    for rule in second:
        if by_id.setdefault(rule.id, rule) != rule:
            raise UsageError(
                f"{where}: this prompt has the rule {rule.id!r} in two forms. Keep one."
            )
    return tuple(by_id.values())


def as_rows(checklist: Checklist) -> list[dict[str, Any]]:
    return [rule.changed() for rule in checklist]


def _items(value: Any, where: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(UsageError):
            return _items(parse_json(value, where), where)
        value = parse_yaml(value, where)  # pandas writes a list with single quotes.
    value = value.tolist() if hasattr(value, "tolist") else value  # From Parquet, under verl.
    if value is None or (
        isinstance(value, float) and value != value
    ):  # pandas has NaN for an empty cell.
        return []
    if isinstance(value, str):
        return [LIST_MARKER.sub("", line) for line in _lines(value)]
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, Mapping):
        raise UsageError(f"{where}: expected a list of rules, not {value!r:.60}.")
    value = {key: each.tolist() if hasattr(each, "tolist") else each for key, each in value.items()}
    lists = [key for key in value if plain(key) in _WRAPPERS and isinstance(value[key], list)]
    if len(lists) == 1 and not any(_KEYS.get(plain(key)) == "weight" for key in value):
        _note_unused({plain(key) for key in value} - {plain(lists[0])})
        return value[lists[0]]
    if not any(_KEYS.get(plain(key)) == "text" for key in value):  # From text, or from an id.
        return [
            {"text": k, **v} if _lacks_text(v) else v if isinstance(v, Mapping) else (k, v)
            for k, v in value.items()
        ]
    if all(isinstance(column, list) for column in value.values()):  # Arrow's mapping of lists.
        if len(set(map(len, value.values()))) > 1:
            raise UsageError(f"{where}: its lists differ in length. Give each rule one of each.")
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [value]


def _lines(text: str) -> list[str]:
    """A list may be numbered within one line."""
    numbers = [int(each) for each in _NUMBERED_ITEM.findall(text)]
    is_list = len(numbers) > 1 and numbers == [*range(1, len(numbers) + 1)]
    if is_list and "\n" not in text.strip() and _NUMBERED_ITEM.match(text):
        return _NUMBERED_ITEM.split(text)[2::2]
    return text.splitlines()


def _lacks_text(fields: Any) -> bool:
    return isinstance(fields, Mapping) and not any(_KEYS.get(plain(k)) == "text" for k in fields)


def names_the_text(name: Any) -> bool:
    return plain(name) in _HEADINGS


def rules_of(items: list[Any], where: str) -> Iterator[Rule]:
    """From texts, pairs of text and weight, or rows of a table."""
    for item in items:
        if isinstance(item, Rule):
            yield item
        elif fields := _fields(item, where):
            if (weight := number(fields.get("weight", 1))) is None:
                raise UsageError(f"{where}: the weight {fields['weight']!r:.40} is not a number.")
            kind = "penalty" if weight < 0 else "reward"
            if weight < 0 and plain(fields.get("kind", kind)) == "reward":
                raise UsageError(f"{where}: a negative weight makes a penalty. Remove `kind`.")
            if weight:
                yield Rule.parse({"kind": kind, **fields, "weight": abs(weight)}, where)


def _fields(item: Any, where: str) -> dict[str, Any]:
    """Other keys, such as tags, are named as unused. One that may be a weight is refused."""
    if isinstance(item, str) and item.lstrip().startswith("{"):
        item = literal(item) or item
    if item is None or isinstance(item, str):
        return {"text": item} if item and item.strip() else {}
    if isinstance(item, list | tuple) and len(item) == 2:
        item = {"text": item[0], "weight": item[1]}
    if not isinstance(item, Mapping):
        raise UsageError(f"{where}: a rule is text, or has `text` and `weight`, not {item!r:.60}.")
    given = _flat(item, where)
    weights = {key: given[key] for key in given if _KEYS.get(key) == "weight"}
    if len({number(each) for each in weights.values()}) > 1:
        raise UsageError(f"{where}: {' and '.join(weights)} could each be the weight. Keep one.")
    # In reverse, so that `text` wins over `description`.
    keys = {name: key for key, name in reversed(_KEYS.items()) if key in given}
    fields = {name: given[key] for name, key in keys.items()}
    unused = given.keys() - keys.values() - weights.keys()
    if marks := {key for key in unused if _marks_a_fault(key, given[key])}:
        fields = {"kind": "penalty", **fields}
    for key in sorted(k for k in unused - marks - _KEYS.keys() if not _LABELS.fullmatch(k)):
        if near := difflib.get_close_matches(key, _MISTYPED, n=1, cutoff=0.8):
            raise UsageError(f"{where}: unknown key {key!r}. Did you mean {near[0]!r}?")
        is_number = not isinstance(given[key], bool) and re.fullmatch(
            r"[-+]?[\d.]+", str(given[key])
        )
        if is_number and not weights:
            raise UsageError(
                f"{where}: {key!r} holds a number. If that is the rule's weight, name it `weight`. "
                "If not, give each rule a `weight` too."
            )
    _note_unused(unused - marks)
    if isinstance(fields.get("text"), list | dict):
        raise UsageError(f"{where}: a rule's text must be text, not {fields['text']!r:.60}.")
    for name in fields.keys() & {"id", "text"}:
        fields[name] = LIST_MARKER.sub("", str(fields[name]))
    for name in fields.keys() & {"threshold", "pass_rate"}:
        fields[name] = fields[name] if (found := number(fields[name])) is None else found
    for name in fields.keys() & {"check", "when", "pairs"}:  # A sheet holds them as text.
        if isinstance(cell := fields[name], str) and cell.lstrip().startswith(("{", "[")):
            fields[name] = parse_yaml(cell, where)
    return {"text": None, **fields}


def _flat(item: Mapping[Any, Any], where: str, depth: int = _DEEPEST) -> dict[str, Any]:
    """An item's text or weight may be wrapped in another mapping."""
    flat: dict[str, Any] = {}
    for written, value in item.items():
        if (key := plain(written)) in _TEXTS and isinstance(value, str) and value.startswith("{"):
            value = literal(value) or value
        is_wrapper = (
            isinstance(value, Mapping) and _KEYS.get(key) not in ("check", "when") and depth
        )
        inner = _flat(value, where, depth - 1) if is_wrapper else {key: _without_nulls(value)}
        for name, each in inner.items():
            if each is None or (isinstance(each, str) and not each) or is_nan(each):
                continue
            if flat.setdefault(name, each) is not each and name in _KEYS and flat[name] != each:
                raise UsageError(f"{where}: a rule has two values for {name!r}. Keep one.")
    return flat


def _marks_a_fault(key: str, value: Any) -> bool:
    if key in _PASSING_ANSWERS or key in ("is_positive", "positive"):
        return number(value) == 0
    if key in ("is_negative", "negative", "is_penalty", "penalty") and isinstance(value, bool):
        return value
    return key in _POLARITIES and plain(value) in _FAULTS


def _note_unused(keys: Collection[str]) -> None:
    if keys := set(keys) - {""}:
        warn_once(f"these keys of the rules are not used: {', '.join(sorted(keys))}.")


def _without_nulls(value: Any) -> Any:
    """Arrow gives every row every key."""
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value
