"""What changed between two rule files."""

from dataclasses import dataclass

from autorule.rules import Rule, RuleSet


@dataclass(frozen=True)
class Change:
    kind: str
    id: str
    text: str
    detail: str = ""


def changes_between(old: RuleSet, new: RuleSet) -> list[Change]:
    """Rules are matched by id, and then by text."""
    unmatched = {rule.id: rule for rule in old.rules}
    matches = {rule.id: unmatched.pop(rule.id) for rule in new.rules if rule.id in unmatched}
    changes = []
    for rule in new.rules:
        same_text = next((each for each in unmatched.values() if each.text == rule.text), None)
        if before := matches.get(rule.id) or (same_text and unmatched.pop(same_text.id)):
            changes += _edits(before, rule)
        else:
            changes.append(Change("added", rule.id, rule.label))
    recorded = new.selection.dropped if new.selection else ()
    reasons = {each.id: f"{each.reason}: {each.detail}" for each in recorded}
    gone = unmatched.values()
    return changes + [Change("dropped", r.id, r.label, reasons.get(r.id, "")) for r in gone]


def _edits(before: Rule, after: Rule) -> list[Change]:
    fields = {
        "renamed": (before.id, after.id),
        "reworded": (before.text, after.text),
        "reweighted": (before.weight, after.weight),
        "new threshold": (before.passes_above, after.passes_above),
        "new check": (before.check, after.check),
        "new kind": (before.kind, after.kind),
        "new condition": (before.when or "always", after.when or "always"),
        "pinned" if after.pinned else "unpinned": (before.pinned, after.pinned),
    }
    return [
        Change(kind, after.id, after.label, f"was: {a}" if kind == "reworded" else f"{a} -> {b}")
        for kind, (a, b) in fields.items()
        if a != b
    ]
