"""AutoRule: readable rules from preference pairs, used as a reward for GRPO.

The names listed here are the whole public Python surface, and `docs/python.md` describes them.
Every other module may change between releases.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autorule.api.arguments import estimate_calls
    from autorule.api.replies import (
        Reward,
        calibrate_judge,
        check_judge,
        compare_layouts,
        distill_judge,
        export_pairs,
        inspect_pairs,
        rank_replies,
        review_pairs,
        score_replies,
    )
    from autorule.api.stages import (
        audit_rules,
        compare_audits,
        evaluate_policy,
        explain_pairs,
        extract_rules,
        pack_reward,
        plan_training,
        probe_reward,
        run_pipeline,
        select_rules,
        train_policy,
        win_rate,
        write_report,
    )
    from autorule.audit.stage import AuditResult
    from autorule.core.errors import AutoRuleError, UsageError
    from autorule.rules import Rule, RuleSet
    from autorule.verl import compute_score

__all__ = [
    "AuditResult", "AutoRuleError", "Reward", "Rule", "RuleSet", "UsageError", "audit_rules",
    "calibrate_judge", "check_judge", "compare_audits", "compare_layouts", "compute_score",
    "distill_judge", "estimate_calls", "evaluate_policy", "explain_pairs", "export_pairs",
    "extract_rules", "inspect_pairs", "pack_reward", "plan_training", "probe_reward",
    "rank_replies", "review_pairs", "run_pipeline", "score_replies", "select_rules", "train_policy",
    "win_rate", "write_report",
]  # fmt: skip

# TRL's trainers report each run to the Hub, unless this is set. A user's own setting stands.
if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if _hub := sys.modules.get("huggingface_hub.constants"):  # It reads the variable only once.
        _hub.HF_HUB_DISABLE_TELEMETRY = True  # type: ignore[attr-defined]

_MODULES = ("core.errors", "rules", "api.arguments", "api.replies", "api.stages", "verl")


def __getattr__(name: str) -> Any:
    """Import on first use, lightest first, so that `autorule --help` stays quick."""
    for module in _MODULES if name in __all__ else ():
        if hasattr(found := import_module(f"autorule.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module 'autorule' has no attribute {name!r}")
