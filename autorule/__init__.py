"""AutoRule: readable rules from preference pairs, used as a reward for GRPO.

The names listed here are the whole public Python surface, and `docs/python.md` describes them.
Every other module may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autorule.core.errors import AutoRuleError, UsageError
    from autorule.integrations.verl import compute_score
    from autorule.reward import Reward
    from autorule.rules import Rule, RuleSet

__all__ = ["AutoRuleError", "Reward", "Rule", "RuleSet", "UsageError", "compute_score"]

_MODULES = {
    "AutoRuleError": "core.errors",
    "UsageError": "core.errors",
    "Reward": "reward",
    "Rule": "rules",
    "RuleSet": "rules",
    "compute_score": "verl",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `autorule --help` stays quick."""
    if name not in _MODULES:
        raise AttributeError(f"module 'autorule' has no attribute {name!r}")
    return getattr(import_module(f"autorule.{_MODULES[name]}"), name)
