"""Test whether rules predict the labels, allowing for every rule and threshold that was tried.

Were the labels noise, swapping the sides of all of one prompt's pairs would change nothing. So the
best score among all candidates under random swaps shows how good luck alone can look (Westfall
and Young's maximum statistic).
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

_SWAPS = 1999
_RIDGE = 1.0


@dataclass(frozen=True)
class Scored:
    scores: np.ndarray  # Rules x thresholds, in standard deviations.
    p_among_all: np.ndarray  # For each rule's best threshold, among all rules and thresholds.
    p_alone: np.ndarray  # The same, among its own thresholds.


def score_candidates(
    margins: np.ndarray, kept: np.ndarray, prompts: np.ndarray, seed: int
) -> Scored:
    """Does each candidate add to the kept rules? A score test in a logistic model of the labels.

    `margins` is pairs x rules x thresholds, and `kept` is pairs x kept rules.
    """
    flat = margins.reshape(len(margins), -1)
    misses = expit(-kept @ fit_weights(kept))
    if kept.shape[1]:  # Leave only what the kept rules do not already say.
        root = np.sqrt(misses * (1 - misses))[:, None]
        flat = flat - kept @ np.linalg.lstsq(kept * root, flat * root, rcond=None)[0]
    by_prompt = np.zeros((prompts.max() + 1, flat.shape[1]))
    np.add.at(by_prompt, prompts, flat.round(9) * misses[:, None])
    by_prompt /= np.maximum(np.linalg.norm(by_prompt, axis=0), 1e-12)

    scores = by_prompt.sum(axis=0).reshape(margins.shape[1:])
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (_SWAPS, len(by_prompt)))
    lucky = (signs @ by_prompt).reshape(_SWAPS, *scores.shape).max(axis=2)

    def p_value(by_luck: np.ndarray) -> np.ndarray:
        return (1 + (by_luck >= scores.max(axis=1) - 1e-9).sum(axis=0)) / (1 + _SWAPS)

    return Scored(scores, p_value(lucky.max(axis=1, keepdims=True)), p_value(lucky))


def fit_weights(margins: np.ndarray) -> np.ndarray:
    """Non-negative logistic weights for pairs x rules, where the chosen reply always won."""
    if not (count := margins.shape[1]):
        return np.zeros(0)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = margins @ weights
        value = np.logaddexp(0, -logits).sum() + _RIDGE * weights @ weights / 2
        return value, _RIDGE * weights - expit(-logits) @ margins

    return minimize(loss, np.zeros(count), jac=True, bounds=[(0, None)] * count).x
