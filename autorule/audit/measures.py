"""What an audit says of each rule, of the set and of the judge. `docs/audit.md` has the terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit

from autorule.audit.evidence import Evidence, margins
from autorule.core import stats
from autorule.core.chat import Response
from autorule.core.logs import progress
from autorule.judge import RuleJudge
from autorule.judge.backends.chat import ChatJudge
from autorule.judge.conditions import judged_rules
from autorule.judge.forecast import JudgeForecast
from autorule.reward import RuleReward
from autorule.rules import Rule

_EXAMPLES = 2
_REFITS, _NEWTON_STEPS = 1000, 30
_LENGTH_RIDGE = 0.05  # Keeps the fit finite where length alone explains every label.
_SAMPLED_PAIRS, _REPEATS = 16, 9


@dataclass(frozen=True)
class Neighbour:
    id: str
    correlation: float


def measure_rules(evidence: Evidence) -> list[dict[str, Any]]:
    verdicts, prompts = evidence.verdicts, evidence.prompts
    passed, merits, leanings = verdicts.passed, verdicts.merits, margins(verdicts.probabilities)
    related = correlations(merits)
    measured = []
    for at, rule in enumerate(verdicts.rules):
        # A rule that does not apply leaves the pair tied.
        margin = margins(np.where(verdicts.applies[:, at], merits[:, at], 0))
        rate = stats.over_prompts(passed[:, at], prompts.repeat(2))
        nearest = int(np.abs(related[at]).argmax())
        neighbour = Neighbour(verdicts.rules[nearest].id, float(related[at, nearest]))
        clearest = np.argsort(-np.abs(leanings[:, at]), kind="stable")
        measured.append(
            {
                "id": rule.id,
                "text": rule.text,
                "kind": rule.kind,
                "label": rule.label,
                "agreement": agreement(margin, prompts),
                "coverage": stats.over_prompts(np.abs(margin), prompts),
                "length_controlled": length_controlled(margin, evidence.length_margins, prompts),
                "pass_rate": rate,
                "saturation": rate and max(rate.value, 1 - rate.value),
                "most_correlated": neighbour if neighbour.correlation else None,
                "examples": {
                    side: [evidence.pairs[n].id for n in clearest if margin[n] == sign][:_EXAMPLES]
                    for side, sign in (("for", 1), ("against", -1))
                },
            }
        )
    return measured


def agreement(margin: np.ndarray, prompts: np.ndarray) -> stats.Estimate | None:
    """Among pairs where a rule's verdicts differ, the share where it favours the chosen reply."""
    return stats.over_prompts(np.where(margin == 0, np.nan, stats.wins(margin)), prompts)


def length_controlled(
    margin: np.ndarray, length_margins: np.ndarray, prompts: np.ndarray
) -> stats.Estimate | None:
    """The agreement to expect between replies of equal length, by logistic regression."""
    known = ~np.isnan(margin)
    margin, lengths, prompts = margin[known], length_margins[known], prompts[known]
    if not margin.any():
        return None
    # By how much, and also just which is longer: a labeller may follow either.
    scaled = np.tanh(lengths / (np.sqrt(np.mean(lengths**2)) or 1))
    features = np.column_stack([margin, scaled, np.sign(lengths)])
    features = np.vstack([features, [[-1, 0, 0], [1, 0, 0]]])  # The bootstrap's two half prompts.
    plain = np.append(np.ones(len(margin)), [0.5, 0.5])
    weights = np.vstack([plain, np.hstack(stats.prompt_weights(prompts, _REFITS))])
    value, *draws = expit(_fit_each(features, weights)[:, 0])
    return stats.from_draws(float(value), np.array(draws), int(np.abs(margin).sum()))


def _fit_each(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """One logistic fit for each row of weights, all at once. Every label is 1: the chosen won."""
    width = features.shape[1]
    ridge = np.array([1e-3, _LENGTH_RIDGE, _LENGTH_RIDGE])
    products = (features[:, :, None] * features[:, None, :]).reshape(-1, width**2)
    fitted = np.zeros((len(weights), width))
    for _ in range(_NEWTON_STEPS):
        misses = expit(-fitted @ features.T)
        gradient = (weights * misses) @ features - ridge * fitted
        curvature = ((weights * misses * (1 - misses)) @ products).reshape(-1, width, width)
        step = np.linalg.solve(curvature + np.diag(ridge), gradient[..., None])[..., 0]
        fitted += step
        if np.abs(step).max() < 1e-3:
            break
    return fitted


def correlations(passed: np.ndarray) -> np.ndarray:
    """Rules x rules, over responses. 0 on the diagonal, and for a rule that never varies."""
    known = ~np.isnan(passed)
    means = np.nansum(passed, axis=0) / np.maximum(known.sum(axis=0), 1)
    centred = np.where(known, passed - means, 0)
    units = centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-12)
    related = (units.T @ units).round(9)
    np.fill_diagonal(related, 0)
    return related


def pair_outcomes(reward: RuleReward, evidence: Evidence) -> dict[str, np.ndarray]:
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


def determinism(judge: RuleJudge, evidence: Evidence) -> stats.Estimate | None:
    """None where nothing is sampled: for an entailment model, and for exact checks."""
    rules = judged_rules(evidence.verdicts.rules)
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
        sampling = replace(judge, back_end=judge.back_end.sampling())
        repeats = [
            sampling.for_draw(number).judge(responses, rules).probabilities
            for number in progress(range(_REPEATS), "determinism", _REPEATS)
        ]
        yes_share = np.ma.masked_invalid(repeats).mean(axis=0).filled(np.nan)
        prompts = evidence.prompts[:_SAMPLED_PAIRS]
    majority = np.ma.masked_invalid(np.maximum(yes_share, 1 - yes_share))
    return stats.over_prompts(majority.mean(axis=1).filled(np.nan), prompts, lowest=0.5)


def foresee_determinism(
    judge: JudgeForecast, chosen: Sequence[Response], rules: Sequence[Rule]
) -> None:
    judged = judged_rules(rules)
    judge.add_draws("determinism", chosen[:_SAMPLED_PAIRS], judged, _REPEATS)
