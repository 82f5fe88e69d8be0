"""Read a teacher's answers. An answer that cannot be read is a failure, never "no rules"."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from autorule.core import words as any_script
from autorule.llm.generation import UnreadableError
from autorule.rules.rule import LIST_MARKER

_COPIED_RUN_WORDS = 6
_COPIED_SENTENCE_WORDS = 3
_SUPPORT = re.compile(r"\(\d+ pairs?\)")  # Teachers copy it from the list that they were shown.
_ONLY_EMPTY = re.compile(r"\A\[\s*\]|\[\s*\][\s`*.}]*\Z")
_OPENS_A_FULL_LIST = re.compile(r"""\[\s*["'“{\[\d]""")
_LABEL_VERDICT = re.compile(r"[*\"]*\blabel\**:[ *]*(sound|mistaken)\b[*.\"]*", re.IGNORECASE)


def rule_list(answer: str) -> list[str]:
    """Rules from a JSON list of strings, or else from a bulleted or numbered list."""
    bullets = [LIST_MARKER.sub("", line) for line in answer.splitlines() if LIST_MARKER.match(line)]
    items = _last_json_list(answer, lambda item: isinstance(item, str))
    if items is None and not bullets:
        raise UnreadableError("the answer holds no list of rules")
    rules = [text for text in map(_tidy, items or bullets) if words(text)]
    if (items or bullets) and not rules:
        raise UnreadableError("the answer's list holds no words")
    return rules


def merged_groups(answer: str, count: int) -> list[dict[str, Any]]:
    """Each merged `rule`, with the numbers (1 to `count`) that it came `from`."""

    def is_group(item: Any) -> bool:
        return (
            isinstance(item, dict)
            and isinstance(item.get("rule"), str)
            and bool(words(item["rule"]))
            and isinstance(item.get("from"), list)
            and bool(item["from"])
            and all(type(number) is int and 1 <= number <= count for number in item["from"])
        )

    if not (groups := _last_json_list(answer, is_group)):
        raise UnreadableError("the answer holds no list of merged rules with valid numbers")
    return [
        {"rule": _tidy(_SUPPORT.sub("", each["rule"])), "from": each["from"]} for each in groups
    ]


def number_pairs(answer: str, count: int) -> list[list[int]]:
    def is_pair(item: Any) -> bool:
        are_numbers = isinstance(item, list) and all(type(n) is int for n in item)
        return are_numbers and len(item) == 2 and all(1 <= n <= count for n in item)

    if (pairs := _last_json_list(answer, is_pair)) is None:
        raise UnreadableError("the answer holds no list of pairs of valid numbers")
    return [list(pair) for pair in sorted({(min(p), max(p)) for p in pairs if p[0] != p[1]})]


def restatements(answer: str, count: int) -> list[dict[str, Any]]:
    """For some rules by `number`: the `fault` that each forbids, or `when` it applies."""

    def is_restatement(item: Any) -> bool:
        number = item.get("number") if isinstance(item, dict) else None
        return type(number) is int and 1 <= number <= count

    if (items := _last_json_list(answer, is_restatement)) is None:
        raise UnreadableError("the answer holds no list of rules with valid numbers")
    return [
        {"number": item["number"]}
        | {k: _tidy(v) for k in ("fault", "when") if isinstance(v := item.get(k), str) and words(v)}
        for item in items
    ]


def dispute(answer: str) -> tuple[str, bool]:
    """The explanation without its verdict on the label, and whether that disputes the label."""
    verdicts = _LABEL_VERDICT.findall(answer)
    is_disputed = bool(verdicts) and verdicts[-1].lower() == "mistaken"
    return _LABEL_VERDICT.sub("", answer).strip() or answer, is_disputed


def subject(answer: str) -> str:
    if not 1 <= len(found := words(answer)) <= 3:
        raise UnreadableError("the answer is not a short name")
    return " ".join(found)


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def is_copied(rule: str, texts: Iterable[str]) -> bool:
    """Does the rule hold a whole sentence of these texts, or a long run of their words?"""
    own = any_script.words(rule)
    whole_rule, runs = f" {' '.join(own)} ", any_script.runs(own, _COPIED_RUN_WORDS)
    shortest = min(_COPIED_SENTENCE_WORDS, any_script.size(own))
    for text in texts:
        whole_text = f" {' '.join(any_script.words(text))} "
        if any(f" {' '.join(run)} " in whole_text for run in runs):
            return True
        for sentence in map(any_script.words, any_script.sentences(text)):
            if f" {' '.join(sentence)} " in whole_rule and any_script.size(sentence) >= shortest:
                return True
    return False


def _tidy(text: str) -> str:
    return " ".join(text.encode(errors="replace").decode().split())


def _last_json_list(text: str, is_item: Callable[[Any], bool]) -> list[Any] | None:
    """Models put JSON in fences, after prose, or after a first draft."""
    found, position = None, 0
    while (start := text.find("[", position)) != -1:
        try:
            value, position = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            position = start + 1
            continue
        if all(map(is_item, value)) and (value or not found):
            found = value
    # An empty list inside a broken one, or in passing, is not an answer of "none".
    return None if found == [] and not _says_none(text) else found


def _says_none(text: str) -> bool:
    bare = re.sub(r"```\w*", "", text).strip()
    return bool(_ONLY_EMPTY.search(bare)) and not _OPENS_A_FULL_LIST.search(bare)
