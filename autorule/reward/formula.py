"""The reward's whole formula. Training, the server, the audit and `score` all call it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from autorule.core.chat import Response
from autorule.core.stats import prompt_numbers
from autorule.core.words import sentences, words
from autorule.judge import Verdicts
from autorule.reward.scores import Scores

_LEAST_NEED = 0.15  # A rule that every reply meets must still be worth keeping.
_MOST_EXCESS = 0.08  # A choice of words counts in full, and a lost sentence no more than that.
_RIDGE = 0.1  # Rules that always pass, or pass together, have no length of their own.
_VETO_MARGIN = 10  # Below the worst that rules can do. It leaves room for the reward model.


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
    credit_truncated: bool = True
    relative_length: float = 0
    favour_unmet: bool = False
    length_in: str = "tokens"
    excess_length: float = 0
    fluency: float = 0
    risk_seeking: float = 0
    charge_padding: bool = False
    credit_repeats: bool = True


class Lengths(NamedTuple):
    free: float = 0  # Nothing is gained by being shorter than this, in the unit of `length_in`.
    limit: int | None = None  # A reply that reaches this many tokens is truncated.


class Rollouts(NamedTuple):
    """What only a trainer knows of each reply."""

    tokens: np.ndarray
    texts: Sequence[str]
    groups: np.ndarray  # Equal for replies to one prompt.
    lengths: Lengths
    fluency: np.ndarray | float = 0  # Below 0 by how far its tokens surprise the starting policy.

    @classmethod
    def of(
        cls, responses: Sequence[Response], tokens: Sequence[int], lengths: Lengths
    ) -> "Rollouts":
        groups = prompt_numbers([each.prompt for each in responses])
        return cls(np.array(tokens), [each.text for each in responses], groups, lengths)

    def measured_in(self, unit: str) -> np.ndarray:
        if unit == "tokens":
            return self.tokens
        return np.array([text_length(text, unit) for text in self.texts])

    def usual(self, values: np.ndarray) -> np.ndarray:
        """For each reply, the mean of its group's rows."""
        sums = np.zeros((self.groups.max() + 1, *values.shape[1:]))
        np.add.at(sums, self.groups, values)
        return (sums.T / np.bincount(self.groups)).T[self.groups]


def text_length(text: str, unit: str) -> int:
    """Letters include digits. By characters, a policy can learn to leave out spaces."""
    return len(text) if unit == "characters" else sum(map(str.isalnum, text))


def reward(
    verdicts: Verdicts, raw: np.ndarray | None, rollouts: Rollouts | None, c: Coefficients
) -> Scores:
    """standardised model score + alpha * (credit - penalties) + beta - length penalty + fluency

    credit = rules met * [above the floor] * [not truncated] * [no repeat] * brevity * economy

    `raw` is the reward model's score of each reply. A term whose input is None is left out. What
    withholds credit forgives no penalty, and a vetoed reply gets less than any other can.
    """
    rules = _Tally.of(verdicts, c.probabilities)
    missing = rules.missing / np.maximum(rules.asked, 1)
    is_scorable = (missing <= c.max_missing) & (missing < 1) & (rules.undecided_vetoes == 0)
    met, penalties = np.where(
        is_scorable, np.array([rules.met, rules.penalties]) / rules.divisor, np.nan
    )

    standard = above_floor = None
    if raw is not None:
        standard = (np.where(np.isfinite(raw), raw, np.nan) - c.mean) / c.std
        above_floor = None if c.floor is None else raw > c.floor

    credit = met
    if rollouts and c.favour_unmet:
        favoured = _Tally.of(_favouring_unmet(verdicts, c), c.probabilities)
        credit = favoured.met / favoured.divisor
    credited = np.ones(len(met), bool) if above_floor is None else above_floor
    if rollouts and not c.credit_truncated:
        credited = credited & (rollouts.tokens < (rollouts.lengths.limit or np.inf))
    if rollouts and not c.credit_repeats:
        credited = credited & ~np.array([*map(_repeats_itself, rollouts.texts)])
    credit = credit * credited
    if rollouts and c.relative_length:
        credit = credit * _brevity(rollouts, c)
    if rollouts and c.excess_length:
        credit = credit * np.exp(-c.excess_length * _excess(verdicts, rollouts, c))
    total = (0 if standard is None else standard) + c.alpha * (credit - penalties) + c.beta
    if rollouts and c.free_tokens:
        total -= np.maximum(0, rollouts.tokens / c.free_tokens - 1) / 2
    if rollouts and c.fluency:
        total += c.fluency * rollouts.fluency
    is_vetoed = rules.true_vetoes > 0
    if rollouts and c.risk_seeking:
        total = _favouring_best(np.where(is_vetoed, np.nan, total), rollouts, c)

    # These depend on the rules alone, so they hold across batches and servers.
    worst_score = -rules.all_penalties / rules.least_divisor
    vetoed_reward = np.minimum(c.alpha * worst_score, c.alpha) + c.beta - _VETO_MARGIN
    total = np.where(rules.vetoes > 0, _kept_above(vetoed_reward + 1, total), total)
    return Scores(
        verdicts,
        rule_mean=np.where(is_vetoed, worst_score - 1, met - penalties),
        reward=np.where(is_vetoed, vetoed_reward, total),
        model_score=standard,
        above_floor=above_floor,
        credited=credited,
        vetoed=is_vetoed if rules.vetoes.any() else None,
        by_probability=c.probabilities,
    )


def _favouring_unmet(verdicts: Verdicts, c: Coefficients) -> Verdicts:
    """Move weight to the rules that this rollout meets least, or the easiest crowd them out."""
    true = np.ma.masked_invalid(verdicts.probabilities if c.probabilities else verdicts.passed)
    needs = (1 - true.mean(axis=0)).filled(0) + _LEAST_NEED
    weights = [rule.weight * (not rule.is_fault) for rule in verdicts.rules]
    if not any(weights):
        return verdicts
    needs /= np.average(needs, weights=weights)
    reweighed = zip(verdicts.rules, needs, strict=True)
    return verdicts.for_rules([r.model_copy(update={"weight": r.weight * n}) for r, n in reweighed])


def _repeats_itself(text: str) -> bool:
    """One sentence is another, or the start of another. A list's numbers are not sentences."""
    said = sorted(words(each) for each in sentences(text) if any(map(str.isalpha, each)))
    return any(first == second[: len(first)] for first, second in pairwise(said))


def _brevity(rollouts: Rollouts, c: Coefficients) -> np.ndarray:
    """1 at the group's mean length. As a factor, it gives nothing for a short and useless reply."""
    lengths = np.maximum(rollouts.measured_in(c.length_in), max(1, rollouts.lengths.free))
    return (1 + c.relative_length) / (1 + c.relative_length * lengths / rollouts.usual(lengths))


def _excess(verdicts: Verdicts, rollouts: Rollouts, c: Coefficients) -> np.ndarray:
    """The length that a reply's verdicts do not explain, as a share of its group's mean length.

    Brevity must be weak, or no rule is worth its words. This can be strong: it spares them.
    """
    lengths = np.maximum(rollouts.measured_in(c.length_in), 1)
    usual = rollouts.usual(lengths)
    longer = lengths / usual - 1
    true = verdicts.probabilities if c.probabilities else verdicts.passed
    true = np.where(np.isnan(true), np.ma.masked_invalid(true).mean(axis=0).filled(0), true)
    met = true - rollouts.usual(true)
    costs = np.linalg.solve(met.T @ met + _RIDGE * np.eye(met.shape[1]), met.T @ longer)
    excess = np.clip(longer - met @ costs, -_MOST_EXCESS, _MOST_EXCESS)
    is_padding = c.charge_padding & (excess > 0)
    return excess * ((usual > rollouts.lengths.free) | is_padding)


def _favouring_best(rewards: np.ndarray, rollouts: Rollouts, c: Coefficients) -> np.ndarray:
    """Space each group by exponential utility (Jiang et al., 2025), with its mean and spread kept.

    Otherwise one broken reply sets the group's spread, and a rare good one barely stands out.
    """
    spaced = rewards.copy()
    for group in np.unique(rollouts.groups):
        rows = (rollouts.groups == group) & ~np.isnan(rewards)
        plain = rewards[rows]
        utility = np.expm1(c.risk_seeking * (plain - plain.max(initial=-np.inf)))
        if plain.size and (spread := utility.std()):
            spaced[rows] = plain.mean() + plain.std() * (utility - utility.mean()) / spread
    return spaced


def _kept_above(bound: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Values under `bound + 1` are pressed into the last unit, and keep their order."""
    shortfall = np.maximum(0, bound + 1 - values)
    return np.where(shortfall > 0, bound + 1 / (1 + shortfall), values)


class _Tally(NamedTuple):
    """For each reply, over the shared rules and its own."""

    met: np.ndarray  # Sums of weights.
    possible: np.ndarray
    penalties: np.ndarray
    all_penalties: np.ndarray
    asked: np.ndarray  # Counts of rules.
    missing: np.ndarray
    vetoes: np.ndarray
    true_vetoes: np.ndarray
    undecided_vetoes: np.ndarray
    least_divisor: np.ndarray

    @property
    def divisor(self) -> np.ndarray:
        return np.where(self.possible > 0, self.possible, 1)

    @classmethod
    def of(cls, verdicts: Verdicts, by_probability: bool) -> "_Tally":
        rules, passed, missing = verdicts.rules, verdicts.passed, verdicts.missing
        rewards, penalties, vetoes = (
            np.array([rule.kind == kind for rule in rules], dtype=bool)
            for kind in ("reward", "penalty", "veto")
        )
        # A missing verdict takes its rule's stored pass rate. With none stored, it is left out.
        rates = [np.nan if rule.pass_rate is None else rule.pass_rate for rule in rules]
        true = np.where(missing, rates, verdicts.probabilities if by_probability else passed)
        weights = np.array([rule.weight for rule in rules])
        counted = weights * ~np.isnan(true)
        sums = np.array(
            np.broadcast_arrays(
                np.nansum(true * counted * rewards, axis=1),
                (counted * rewards).sum(axis=1),
                np.nansum(true * counted * penalties, axis=1),
                weights[penalties].sum(),
                verdicts.applies.sum(axis=1),
                missing.sum(axis=1),
                vetoes.sum(),
                (passed[:, vetoes] == 1).sum(axis=1),
                missing[:, vetoes].sum(axis=1),
                weights[rewards].min(initial=1),
            )
        )
        for row, own in enumerate(verdicts.checklists):
            if own:
                *more, least = np.concatenate(cls.of(own, by_probability))
                sums[:, row] = [*(sums[:-1, row] + more), min(sums[-1, row], least)]
        return cls(*sums)
