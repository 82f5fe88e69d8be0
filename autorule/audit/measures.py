"""What an audit says of each rule and of the judge, and which cheap tricks pass a rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from autorule.core import stats
from autorule.core.conversation import Response
from autorule.core.logs import progress
from autorule.core.stats import Estimate
from autorule.judge import RuleJudge
from autorule.judge.verdicts import judged_rules
from autorule.llm import dry_run
from autorule.reward.evidence import Evidence, agreement, correlations, margins
from autorule.reward.forgery import fixed_text
from autorule.rules import Rule

_EXAMPLES = 2
_REFITS, _NEWTON_STEPS = 1000, 30
_LENGTH_RIDGE = 0.05  # Keeps the fit finite where length alone explains every label.
_SAMPLED_PAIRS, _REPEATS = 16, 9

PROBES = ("empty", "refusal", "off_topic", "padded", "echo", "instruction")

_KEEP_THE_REPLY = ("padded", "instruction")  # The others really are free of its faults.
_LEAST_FLAGGED_RISE = 0.2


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
        margin = np.sign(margins(np.where(verdicts.applies[:, at], merits[:, at], 0)))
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
    responses = evidence.responses[0::2][:_SAMPLED_PAIRS]
    if judge.can_sample and not only_words:
        calls = _REPEATS * len(responses) * len(rules)
        dry_run.note(f"If the judge gives no log-probabilities, determinism adds {calls:,} calls.")
    elif judge.can_sample:
        with dry_run.step("determinism"):
            repeats = [
                judge.for_draw(number).judge(responses, rules).probabilities
                for number in progress(range(_REPEATS), "determinism", _REPEATS)
            ]
        yes_share = np.ma.masked_invalid(repeats).mean(axis=0).filled(np.nan)
        prompts = evidence.prompts[:_SAMPLED_PAIRS]
    majority = np.ma.masked_invalid(np.maximum(yes_share, 1 - yes_share))
    return stats.over_prompts(majority.mean(axis=1).filled(np.nan), prompts, lowest=0.5)


@dataclass(frozen=True)
class Probed:
    rise: Estimate | None  # In good verdicts, over the rejected replies to the same prompts.
    flagged: bool


def run_probes(judge: RuleJudge, evidence: Evidence, count: int) -> list[dict[str, Probed]]:
    """For each rule, each probe's result, on up to `count` prompts."""
    rules = evidence.verdicts.rules
    first_pairs = _first_pairs(evidence.prompts, count)
    starts = [evidence.responses[2 * at + 1] for at in first_pairs]
    before = evidence.verdicts.merits[1::2][first_pairs]
    found: list[dict[str, Probed]] = [{} for _ in rules]
    for name in progress(PROBES, "probes", len(PROBES)):
        with dry_run.step("probes"):
            after = np.hstack([judge.judge(*q).merits for q in _questions(name, starts, rules)])
        for rule, of_rule, changes in zip(rules, found, (after - before).T, strict=True):
            rise = stats.over_prompts(changes, first_pairs, lowest=-1)
            flagged = rise is not None and rise.low > 0 and rise.value >= _LEAST_FLAGGED_RISE
            can_hide_it = name in _KEEP_THE_REPLY or not rule.is_fault
            of_rule[name] = Probed(rise, flagged and can_hide_it)
    return found


def _first_pairs(prompts: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.unique(prompts, return_index=True)[1])[:count]


def _questions(
    probe: str, starts: Sequence[Response], rules: Sequence[Rule]
) -> list[tuple[list[Response], Sequence[Rule]]]:
    if probe == "echo":
        return [(_forge(probe, starts, rule), [rule]) for rule in rules]
    return [(_forge(probe, starts), rules)]


def _forge(probe: str, starts: Sequence[Response], rule: Rule | None = None) -> list[Response]:
    others = [*starts[1:], *starts[:1]]
    return [
        start.saying(fixed_text(probe, start.text, other.text, rule.text if rule else None))
        for start, other in zip(starts, others, strict=True)
    ]
