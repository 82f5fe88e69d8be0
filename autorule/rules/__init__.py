"""Rule sets: their files and versions, their exact checks, and the differences between two."""

from autorule.rules.ruleset import Rule, RuleSet

__all__ = ["Rule", "RuleSet"]
