"""The reward's whole formula. Training, the server, the audit and `score` all call it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from autorule.judge import Verdicts


@dataclass(frozen=True)
class Coefficients:
    alpha: float
    beta: float
    max_missing: float  # The share of its verdicts that a reply may lack.
    mean: float  # Of the reward model's raw scores,
    std: float  # as is this,
    floor: float | None  # and this is one of them.
    free_tokens: int | None  # A longer reply pays the length penalty.
    probabilities: bool = False  # A rule counts by how likely it is met, not as 0 or 1.


def reward(
    verdicts: Verdicts, raw: np.ndarray | None, tokens: np.ndarray | None, c: Coefficients
) -> "Scores":
    """standardised model score + alpha * rule mean * [above the floor] + beta - length penalty

    `raw` is the reward model's score of each reply, and `tokens` its length to the policy. A term
    whose input is None is left out.
    """
    # A missing verdict takes its rule's stored pass rate. With none stored, it is left out.
    met = verdicts.probabilities if c.probabilities else verdicts.passed
    missing = np.isnan(met)
    rates = [np.nan if rule.pass_rate is None else rule.pass_rate for rule in verdicts.rules]
    passed = np.where(missing, rates, met)
    weights = np.array([rule.weight for rule in verdicts.rules]) * ~np.isnan(passed)
    scorable = (missing.mean(axis=1) <= c.max_missing) & ~missing.all(axis=1)
    rule_mean = np.nansum(passed * weights, axis=1) / np.where(
        scorable, weights.sum(axis=1), np.nan
    )

    standard = above_floor = None
    if raw is not None:
        standard = (np.where(np.isfinite(raw), raw, np.nan) - c.mean) / c.std
        above_floor = None if c.floor is None else raw > c.floor

    counted = rule_mean if above_floor is None else rule_mean * above_floor
    total = (0 if standard is None else standard) + c.alpha * counted + c.beta
    if tokens is not None and c.free_tokens:
        total -= np.maximum(0, tokens / c.free_tokens - 1) / 2
    return Scores(verdicts, rule_mean, total, standard, above_floor)


@dataclass(frozen=True)
class Scores:
    """One value for each response. NaN means that it could not be scored."""

    verdicts: Verdicts
    rule_mean: np.ndarray
    reward: np.ndarray
    model_score: np.ndarray | None  # Standardised.
    above_floor: np.ndarray | None

    def rewards(self) -> list[float | None]:
        return [_or_none(value) for value in self.reward]

    def rows(self, with_probabilities: bool = False) -> list[dict[str, Any]]:
        """What `autorule score` prints."""
        rows = []
        for index, passed in enumerate(self.verdicts.passed):
            row: dict[str, Any] = {
                "score": _or_none(self.rule_mean[index]),
                "verdicts": {
                    rule.id: None if np.isnan(verdict) else int(verdict)
                    for rule, verdict in zip(self.verdicts.rules, passed, strict=True)
                },
            }
            if with_probabilities:
                found = zip(self.verdicts.rules, self.verdicts.probabilities[index], strict=True)
                row["probabilities"] = {rule.id: _or_none(value) for rule, value in found}
            if self.model_score is not None:
                row["reward"] = _or_none(self.reward[index])
            if reasons := self.verdicts.reasons(index):
                row["missing"] = reasons
            if notes := self.verdicts.notes[index]:
                row["notes"] = notes
            rows.append(row)
        return rows

    def metrics(self) -> dict[str, float]:
        """Means over the responses, leaving out what is missing."""
        passed = self.verdicts.passed
        columns = {
            "reward/rule_mean": self.rule_mean,
            "reward/model": self.model_score,
            "reward/above_floor": self.above_floor,
            "reward/unscored": np.isnan(self.reward),
            "reward/patched": self._patched,
            "judge/missing": np.isnan(passed).ravel(),
            "judge/shortened": np.array(self.verdicts.shortened),
        }
        columns |= {f"rules/{r.id}": passed[:, at] for at, r in enumerate(self.verdicts.rules)}
        return {
            name: float(np.nanmean(values))
            for name, values in columns.items()
            if values is not None and not np.isnan(values).all()
        }

    def counts(self) -> Counter[str]:
        return Counter(
            responses=len(self.reward),
            unscored=int(np.isnan(self.reward).sum()),
            patched=int(self._patched.sum()),
            missing_verdicts=self.verdicts.failures.total(),
            shortened_for_judge=sum(self.verdicts.shortened),
        )

    @property
    def failure(self) -> str | None:
        """The commonest reason why a response has no reward, if any has none."""
        if not np.isnan(self.reward).any():
            return None
        if np.isnan(self.rule_mean).any():
            return self.verdicts.failures.most_common(1)[0][0]
        return "the reward model gave no score"

    @property
    def _patched(self) -> np.ndarray:
        """Scored, though some of its verdicts are missing."""
        return np.isnan(self.verdicts.passed).any(axis=1) & ~np.isnan(self.reward)


def _or_none(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
