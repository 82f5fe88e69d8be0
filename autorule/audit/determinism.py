"""How often a judge would give the same verdict again, sampling at temperature 1."""

import numpy as np

from autorule import stats
from autorule.audit.evidence import Evidence
from autorule.console import progress
from autorule.judge import RuleJudge
from autorule.judge.chat import ChatJudge

_SAMPLED_PAIRS, _REPEATS = 16, 9


def determinism(judge: RuleJudge, evidence: Evidence) -> stats.Estimate | None:
    """None where nothing is sampled: for an entailment model, and for exact checks."""
    rules = [rule for rule in evidence.verdicts.rules if rule.check is None]
    if not rules or not judge.is_generative:
        return None
    # A verdict is one token, so its probability is the share of Yes in endless repeats.
    yes_share, prompts = (
        evidence.verdicts.for_rules(rules).probabilities,
        evidence.prompts.repeat(2),
    )
    only_words = np.isin(yes_share[~np.isnan(yes_share)], (0, 1)).all()
    if only_words and isinstance(judge.back_end, ChatJudge):
        responses = evidence.responses[0::2][:_SAMPLED_PAIRS]
        repeats = [
            judge.back_end.judge(responses, rules, temperature=1).probabilities
            for _ in progress(range(_REPEATS), "determinism", _REPEATS)
        ]
        yes_share = np.ma.masked_invalid(repeats).mean(axis=0).filled(np.nan)
        prompts = evidence.prompts[:_SAMPLED_PAIRS]
    majority = np.ma.masked_invalid(np.maximum(yes_share, 1 - yes_share))
    return stats.over_prompts(majority.mean(axis=1).filled(np.nan), prompts, lowest=0.5)
