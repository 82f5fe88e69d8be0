"""Shares and means with their 95% intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    n: int

    def __str__(self) -> str:
        return f"{self.value:.0%} ({self.low:.0%} to {self.high:.0%})"


def share(outcomes: Sequence[float]) -> Estimate:
    """The mean of independent 0s and 1s, with Wilson's interval. A tie may count a half."""
    n, value = len(outcomes), float(np.mean(outcomes))
    # By hand, since scipy's takes whole counts only.
    z = 1.959964
    centre = (value + z**2 / (2 * n)) / (1 + z**2 / n)
    margin = z * (value * (1 - value) / n + z**2 / (4 * n**2)) ** 0.5 / (1 + z**2 / n)
    return Estimate(value, max(0.0, centre - margin), min(1.0, centre + margin), n)


def mean(values: Sequence[float], seed: int = 0) -> Estimate:
    """The mean of independent values, with a percentile bootstrap interval."""
    sample = np.asarray(values, dtype=float)
    rng = np.random.default_rng(seed)
    means = [rng.choice(sample, len(sample)).mean() for _ in range(2000)]
    low, high = np.quantile(means, [0.025, 0.975])
    return Estimate(float(sample.mean()), float(low), float(high), len(sample))
