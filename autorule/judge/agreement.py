"""How well a judge's verdicts agree with labels, and the thresholds at which they agree best.

Intervals come from a Bayesian bootstrap over prompts. As in Jeffreys' interval, half a reply is
added to each cell of the confusion matrix, so that ten right verdicts do not give "1.00 to 1.00".
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from autorule.core.conversation import Response
from autorule.core.files import digest
from autorule.core.stats import Estimate, from_draws, prompt_weights
from autorule.data import groups
from autorule.data.pairs import position
from autorule.judge.verdicts import log_odds

FOLDS = 5

_DRAWS, _FEWEST_DRAWS, _MOST_WEIGHTS = 1000, 200, 1_000_000
_ADDED_TRUTH, _ADDED_SCORES = [1, 1, 0, 0], [np.inf, -np.inf, np.inf, -np.inf]


@dataclass(frozen=True)
class Agreement:
    auc: Estimate
    balanced_accuracy: Estimate
    kappa: Estimate  # Cohen's.
    accuracy: Estimate


def prompts_of(responses: Sequence[Response], seed: int = 0) -> np.ndarray:
    """Numbers the prompts in a seeded order. Spellings of one, and turns of a dialogue, are one."""
    prompts = [each.prompt for each in responses]
    found = groups.dialogues(list(map(groups.opening_keys, prompts)))
    places: dict[str, float] = {}
    for key, prompt in sorted(zip(found, prompts, strict=True), key=lambda each: digest(each[1])):
        places.setdefault(key, position(prompt, seed))
    return np.unique([places[key] for key in found], return_inverse=True)[1]


def agreements(
    scores: np.ndarray, passed: np.ndarray, truth: np.ndarray, prompts: np.ndarray
) -> tuple[list[Agreement | None], Agreement | None]:
    """For each rule, and the mean over rules. None where one class is all that has a verdict."""
    draws = int(np.clip(_MOST_WEIGHTS / len(prompts), _FEWEST_DRAWS, _DRAWS))
    weights, _ = prompt_weights(prompts, draws)
    rng = np.random.default_rng(0)
    by_rule: list[Agreement | None] = []
    measured = []
    for score, verdict, label in zip(scores.T, passed.T, truth.T, strict=True):
        known = ~np.isnan(verdict) & ~np.isnan(label)
        if len(set(label[known])) < 2:
            by_rule.append(None)
            continue
        real = np.vstack([np.ones(known.sum()), weights[:, known]])
        added = np.vstack([np.zeros(4), rng.gamma(0.5, size=(draws, 4))])
        rows = (
            np.r_[score[known], _ADDED_SCORES],
            np.r_[verdict[known], np.greater(_ADDED_SCORES, 0)],
            np.r_[label[known], _ADDED_TRUTH],
        )
        by_rule.append(_estimates(_measures(*rows, np.hstack([real, added])), int(known.sum())))
        # In the mean, the rules share one set of added replies, which would otherwise pile up.
        measured.append(_measures(*rows, np.hstack([real, added / truth.shape[1]])))
    return by_rule, _estimates(np.mean(measured, axis=0), len(prompts)) if measured else None


def _estimates(found: np.ndarray, n: int) -> Agreement:
    """The first column is the sample as it is, and the others are the bootstrap's draws."""
    found = found.round(12)  # Or a perfect judge would get a little over 1.
    return Agreement(*(from_draws(float(row[0]), row[1:], n) for row in found))


def _measures(
    scores: np.ndarray, passed: np.ndarray, truth: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Measures x rows of `weights`. scikit-learn's take one row a call, and would take minutes."""
    weights = weights / weights.sum(axis=1, keepdims=True)
    true_rate, pass_rate = weights @ truth, weights @ passed
    hits, rejections = weights @ (truth * passed), weights @ ((1 - truth) * (1 - passed))
    chance = true_rate * pass_rate + (1 - true_rate) * (1 - pass_rate)

    order = np.argsort(scores)
    ties = np.unique(scores[order], return_index=True)[1]
    ones, zeros = (
        np.add.reduceat((weights * side)[:, order], ties, axis=1) for side in (truth, 1 - truth)
    )
    outranked = (ones * (zeros.cumsum(axis=1) - zeros / 2)).sum(axis=1)
    return np.array(
        [
            outranked / (true_rate * (1 - true_rate)),
            (hits / true_rate + rejections / (1 - true_rate)) / 2,
            (hits + rejections - chance) / (1 - chance),
            hits + rejections,
        ]
    )


def best_threshold(scores: np.ndarray, truth: np.ndarray) -> float | None:
    """The one with the best balanced accuracy (Youden's J). None if none beats chance."""
    from sklearn.metrics import roc_curve

    known = ~np.isnan(scores) & ~np.isnan(truth)
    if len(set(truth[known])) < 2:
        return None
    false_alarms, hits, cuts = roc_curve(truth[known], scores[known], drop_intermediate=False)
    if not (best := np.argmax((hits - false_alarms).round(9))):
        return None
    below, above = cuts[best + 1], cuts[best]
    middle = float(expit(log_odds([below, above]).mean()))
    # People read this number, so it gets no more digits than it needs.
    rounded = (float(f"{middle:.{digits}g}") for digits in range(2, 17))
    return next((each for each in rounded if below < each < above), middle)


def cross_validated(
    scores: np.ndarray, truth: np.ndarray, prompts: np.ndarray, otherwise: float
) -> np.ndarray:
    """One rule's verdicts, each at a threshold that was fitted without its prompt."""
    passed = np.full(len(scores), np.nan)
    for fold in range(FOLDS):
        held = prompts % FOLDS == fold
        passed[held] = scores[held] > (best_threshold(scores[~held], truth[~held]) or otherwise)
    return np.where(np.isnan(scores), np.nan, passed)
