"""Rule sets: their files and versions, their exact checks, and the differences between two."""

from autorule.rules.rule import Rule
from autorule.rules.ruleset import RuleSet, named_rules, shared_rules

__all__ = ["Rule", "RuleSet", "named_rules", "shared_rules"]
