"""Shares and means with their 95% intervals.

Intervals come from a Bayesian bootstrap over prompts. The exception is `share`: its outcomes are
independent and can be millions, so it takes Wilson's closed form.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autorule.core.files import digest

_DRAWS = 2000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    n: int

    def __str__(self) -> str:
        return f"{self.value:z.0%} ({self.low:z.0%} to {self.high:z.0%})"

    def as_decimal(self) -> str:
        return f"{self.value:z.2f} ({self.low:z.2f} to {self.high:z.2f})"


def share(outcomes: Sequence[float]) -> Estimate:
    """The mean of independent 0s and 1s, with Wilson's interval. A tie may count a half."""
    n, value = len(outcomes), float(np.mean(outcomes))
    # By hand, since scipy's takes whole counts only.
    z = 1.959964
    centre = (value + z**2 / (2 * n)) / (1 + z**2 / n)
    margin = z * (value * (1 - value) / n + z**2 / (4 * n**2)) ** 0.5 / (1 + z**2 / n)
    return Estimate(value, max(0.0, centre - margin), min(1.0, centre + margin), n)


def mean(values: Sequence[float]) -> Estimate:
    """The mean of one value for each prompt, where values have no bounds."""
    weights, _ = prompt_weights(np.arange(len(values)))
    return from_draws(float(np.mean(values)), weights @ values / weights.sum(axis=1), len(values))


def over_prompts(values: np.ndarray, prompts: np.ndarray, lowest: float = 0.0) -> Estimate | None:
    """The mean of values from `lowest` to 1, leaving out NaN. `prompts` numbers each one's prompt.

    The interval is a Bayesian bootstrap that reweights whole prompts. Half a prompt is added at
    each end of the range, so that five agreeing pairs do not give "100% to 100%". For independent
    0s and 1s this is Jeffreys' interval.
    """
    known = ~np.isnan(values)
    if not known.any():
        return None
    values = values[known]
    weights, ends = prompt_weights(prompts[known])
    means = (weights @ values + ends @ [lowest, 1.0]) / (weights.sum(axis=1) + ends.sum(axis=1))
    return from_draws(float(values.mean()), means, len(values))


def auc(margins: np.ndarray, prompts: np.ndarray) -> Estimate:
    """Of a pair's margin, as a score for which side won. Each pair is shown in both orders."""
    value, *draws = _aucs(margins, prompts)
    return from_draws(float(value), np.array(draws), len(margins))


def auc_difference(first: np.ndarray, second: np.ndarray, prompts: np.ndarray) -> Estimate:
    value, *draws = _aucs(first, prompts) - _aucs(second, prompts)
    return from_draws(float(value), np.array(draws), len(first))


def _aucs(margins: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """The sample's own, then each draw's. It is the chance that two margins add up to over 0.

    As in `over_prompts`, half a sure win and half a sure loss are added to each draw.
    """
    drawn, ends = prompt_weights(prompts)
    weights = np.vstack([np.r_[np.ones(len(margins)), 0, 0], np.hstack([drawn, ends])])
    weights /= weights.sum(axis=1, keepdims=True)
    values = np.r_[margins.round(9), -np.inf, np.inf]
    order = np.argsort(values)
    below = np.pad(weights[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    beaten = sum(
        below[:, np.searchsorted(values[order], -values, side)] for side in ("left", "right")
    )
    return (weights * (1 - beaten / 2)).sum(axis=1)


def prompt_numbers(prompts: Sequence[object]) -> np.ndarray:
    """Equal for equal prompts, whose rows are not independent."""
    return np.unique([digest(each) for each in prompts], return_inverse=True)[1]


def prompt_weights(prompts: np.ndarray, draws: int = _DRAWS) -> tuple[np.ndarray, np.ndarray]:
    """For each bootstrap draw, a weight for every row, and for the two added half prompts."""
    distinct, index = np.unique(prompts, return_inverse=True)
    rng = np.random.default_rng(0)
    weights = rng.exponential(size=(draws, len(distinct)))[:, index]
    return weights, rng.gamma(0.5, size=(draws, 2)) * len(prompts) / len(distinct)


def from_draws(value: float, draws: np.ndarray, n: int) -> Estimate:
    low, high = np.quantile(draws, [0.025, 0.975])
    return Estimate(value, min(value, float(low)), max(value, float(high)), n)


def wins(margins: np.ndarray) -> np.ndarray:
    """1 for a positive margin, a half for a tie, 0 for a negative one. NaN stays NaN."""
    return (np.sign(margins.round(9)) + 1) / 2  # Sums of weights in another order can differ.
