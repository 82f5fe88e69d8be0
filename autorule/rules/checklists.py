"""A row's own rules, from the ways that data sets write them."""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from autorule.core.errors import UsageError
from autorule.core.files import parse_json
from autorule.core.readers.cells import number, plain
from autorule.core.schema import parse_yaml
from autorule.rules.rule import LIST_MARKER, Rule

Checklist = tuple[Rule, ...]

MAX_RULES = 200

_KEYS = {name: name for name in Rule.model_fields} | {
    **dict.fromkeys(["criterion", "rule", "rule_text", "requirement", "statement"], "text"),
    **dict.fromkeys(["rules", "criteria", "guideline", "guidelines", "description"], "text"),
    **dict.fromkeys(["points", "importance"], "weight"),
    "rule_id": "id",
    "condition": "when",
}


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
        return [LIST_MARKER.sub("", line) for line in value.splitlines()]
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, Mapping):
        raise UsageError(f"{where}: expected a list of rules, not {value!r:.60}.")
    if not any(map(names_the_text, value)):
        return list(value.items())  # From text to weight.
    if all(isinstance(column, list) for column in value.values()):  # Arrow's mapping of lists.
        if len(set(map(len, value.values()))) > 1:
            raise UsageError(f"{where}: its lists differ in length. Give each rule one of each.")
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [value]


def names_the_text(name: Any) -> bool:
    return _KEYS.get(plain(name)) == "text"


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
    """Other keys, such as tags, are the data set's own. One that looks mistyped is refused."""
    if item is None or isinstance(item, str):
        return {"text": item} if item and item.strip() else {}
    if isinstance(item, list | tuple) and len(item) == 2:
        return {"text": item[0], "weight": item[1]}
    if not isinstance(item, Mapping):
        raise UsageError(f"{where}: a rule is text, or has `text` and `weight`, not {item!r:.60}.")
    given = {plain(key): _without_nulls(v) for key, v in item.items() if v not in (None, "")}
    for key in given.keys() - _KEYS.keys():
        if near := difflib.get_close_matches(key, _KEYS, n=1, cutoff=0.8):
            raise UsageError(f"{where}: unknown key {key!r}. Did you mean {near[0]!r}?")
    # In reverse, so that `text` wins over `description`.
    fields = {name: given[key] for key, name in reversed(_KEYS.items()) if key in given}
    for name in fields.keys() & {"id", "text"}:
        fields[name] = LIST_MARKER.sub("", str(fields[name]))
    for name in fields.keys() & {"threshold", "pass_rate"}:
        fields[name] = fields[name] if (found := number(fields[name])) is None else found
    for name in fields.keys() & {"check", "when", "pairs"}:  # A sheet holds them as text.
        if isinstance(cell := fields[name], str) and cell.lstrip().startswith(("{", "[")):
            fields[name] = parse_yaml(cell, where)
    return {"text": None, **fields}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every row every key."""
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value
