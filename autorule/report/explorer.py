"""The pairs and replies that the page's explorer holds, with every verdict on them."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from autorule.core.files import digest, read_jsonl
from autorule.report.view import Row, RunView
from autorule.rules import Rule, RuleSet

_MOST_ITEMS = 20_000  # Beyond this a browser struggles to open the page.

_Side = tuple[str, list[Row], str, Row]  # Its name, its prompt, its text and its verdicts.


def collections(views: Sequence[RunView]) -> list[Row]:
    return [
        each | {"title": f"{view.name}: {each['title']}" if len(views) > 1 else each["title"]}
        for view in views
        for each in _of(view)
    ]


def _of(view: RunView) -> Iterator[Row]:
    if view.replies:
        replies = [
            (
                rows[0]["prompt"],
                [(row["policy"], row["prompt"], row["response"], row) for row in rows],
            )
            for rows in view.replies
        ]
        yield _collection(view, "The policies' replies", view.evaluated_rules, replies)
    if view.audit:
        pairs = [
            (row["prompt"], [_side(name, row) for name in ("chosen", "rejected")])
            for row in read_jsonl(view.run.audit_verdicts)
        ]
        yield _collection(view, "Held-out pairs", view.run.audited_rules, pairs)


def _side(name: str, pair: Row) -> _Side:
    *earlier, reply = pair[name]["messages"]
    return name, pair["prompt"] + earlier, reply["content"], pair[name]


def _collection(
    view: RunView,
    title: str,
    rule_file: Path | None,
    items: Sequence[tuple[list[Row], list[_Side]]],
) -> Row:
    rules = RuleSet.load(rule_file).rules if rule_file else ()
    flags = [
        "--config",
        str(view.run.config),
        "--rules",
        str(rule_file),
        "--labels",
        "labels.jsonl",
    ]
    return {
        "title": title,
        "total": len(items),
        "command": shlex.join(["autorule", "judge", "check", *flags]),
        "rules": [
            {
                "id": rule.id,
                "key": digest(rule.text),  # A mark holds for one wording.
                "text": rule.text,
                "label": rule.label,
                "fault": rule.is_fault,
                "exact": rule.check is not None,
                "threshold": rule.passes_above,
            }
            for rule in rules
        ],
        "items": [
            {"prompt": prompt, "sides": [_reply(prompt, side, rules) for side in sides]}
            for prompt, sides in items[:_MOST_ITEMS]
        ],
    }


def _reply(shared: list[Row], side: _Side, rules: Sequence[Rule]) -> Row:
    name, prompt, text, row = side
    verdicts, probabilities = row.get("verdicts", {}), row.get("probabilities", {})
    found = (probabilities.get(rule.id) for rule in rules)
    return {
        "name": name,
        "key": digest([prompt, text]),
        **({"prompt": prompt} if prompt != shared else {}),
        "text": text,
        "score": row.get("score"),
        # null where it is missing, and -1 where the rule does not apply.
        "verdicts": [verdicts.get(rule.id, -1) for rule in rules],
        "probabilities": [each and float(f"{each:.6g}") for each in found],
    }
