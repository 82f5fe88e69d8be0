"""AutoRule: readable rules from preference pairs, used as a reward for GRPO.

The names listed here are the whole public Python surface, and `docs/python.md` describes them.
Every other module may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autorule.audit.result import AuditResult
    from autorule.core.errors import AutoRuleError, UsageError
    from autorule.pipeline.api import Reward, audit_rules, extract_rules, select_rules
    from autorule.rules import Rule, RuleSet
    from autorule.verl import compute_score

__all__ = [
    "AuditResult", "AutoRuleError", "Reward", "Rule", "RuleSet", "UsageError",
    "audit_rules", "compute_score", "extract_rules", "select_rules",
]  # fmt: skip

_MODULES = {
    "AuditResult": "audit.result",
    "AutoRuleError": "core.errors",
    "UsageError": "core.errors",
    "Rule": "rules",
    "RuleSet": "rules",
    "compute_score": "verl",
} | dict.fromkeys(["Reward", "audit_rules", "extract_rules", "select_rules"], "pipeline.api")


def __getattr__(name: str) -> Any:
    """Import on first use, so that `autorule --help` stays quick."""
    if name not in _MODULES:
        raise AttributeError(f"module 'autorule' has no attribute {name!r}")
    return getattr(import_module(f"autorule.{_MODULES[name]}"), name)
