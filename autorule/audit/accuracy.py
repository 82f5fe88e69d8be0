"""How often a rule set picks the chosen reply, beside simpler ways of picking."""

from collections.abc import Mapping

import numpy as np

from autorule import stats
from autorule.audit.evidence import Evidence, margins
from autorule.reward import Reward


def pair_outcomes(reward: Reward, evidence: Evidence) -> dict[str, np.ndarray]:
    """For each way of picking, 1, a half or 0 on each pair."""
    scores = reward.combine(evidence.verdicts, evidence.model_scores)
    found = {"rules": margins(scores.rule_mean), "longer": evidence.length_margins}
    if scores.model_score is not None:
        found["reward_model"] = margins(scores.model_score)
        found["reward_model_and_rules"] = margins(scores.reward)
    return {name: stats.wins(margin) for name, margin in found.items()}


def compare(
    outcomes: Mapping[str, np.ndarray], prompts: np.ndarray, **differences: tuple[str, str]
) -> dict[str, stats.Estimate | None]:
    """Each accuracy, and the named paired differences, all on the pairs that every way scored."""
    scored = ~np.isnan(list(outcomes.values())).any(axis=0)
    kept, prompts = {name: wins[scored] for name, wins in outcomes.items()}, prompts[scored]
    return {name: stats.over_prompts(wins, prompts) for name, wins in kept.items()} | {
        name: stats.over_prompts(kept[better] - kept[baseline], prompts, lowest=-1)
        for name, (better, baseline) in differences.items()
        if better in kept
    }
