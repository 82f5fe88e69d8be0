"""Rule sets: their files and versions, their exact checks, and the differences between two."""

from autorule.rules.ruleset import (
    DEFAULT_THRESHOLD,
    DroppedRule,
    Provenance,
    Rule,
    RuleSet,
    SelectionRecord,
    rule_id,
)

__all__ = [
    "DEFAULT_THRESHOLD",
    "DroppedRule",
    "Provenance",
    "Rule",
    "RuleSet",
    "SelectionRecord",
    "rule_id",
]
