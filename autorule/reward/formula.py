"""The reward's whole formula, and its results as rows to print and metrics to log.

A reply's reward never depends on the others in its batch.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autorule.core.config import RewardConfig
from autorule.judge import Verdicts
from autorule.judge.verdicts import Cell
from autorule.rules import Rule

_VETO_MARGIN = 10  # Below the worst that rules can do. It leaves room for the reward model.


class Scale(NamedTuple):
    """Of the reward model's raw scores."""

    mean: float = 0
    std: float = 1
    floor: float | None = None


class Form(NamedTuple):
    """Each reply's form. A measure that no term needs is left at a value that costs nothing."""

    is_truncated: np.ndarray | bool = False
    repeats: np.ndarray | bool = False
    length: np.ndarray | float = 1  # In chosen replies of the mean length.
    overrun: np.ndarray | float = 0  # Tokens beyond `grpo.length_penalty`, as a share of it.


def reward(
    verdicts: Verdicts, raw: np.ndarray | None, form: Form, scale: Scale, settings: RewardConfig
) -> "Scores":
    """standardised model score + alpha * (credit - penalties) + beta - overrun / 2

    credit = rules met * [above the floor] * [not truncated] * [no repeat] * brevity

    `raw` is the reward model's score of each reply, if there is one. What withholds credit
    forgives no penalty, and a vetoed reply gets less than any other can.
    """
    alpha, beta = settings.alpha, settings.beta
    rules = _Tally.of(verdicts, settings.probabilities)
    missing = rules.missing / np.maximum(rules.asked, 1)
    is_scorable = (missing <= settings.max_missing) & (missing < 1) & (rules.undecided_vetoes == 0)
    met, penalties = np.where(
        is_scorable, np.array([rules.met, rules.penalties]) / rules.divisor, np.nan
    )

    standard = above_floor = None
    if raw is not None:
        standard = (np.where(np.isfinite(raw), raw, np.nan) - scale.mean) / scale.std
        above_floor = None if scale.floor is None else raw > scale.floor

    credit = met * (1 if above_floor is None else above_floor)
    credit *= np.logical_not(form.is_truncated | form.repeats) * _brevity(form.length, settings)
    total = (0 if standard is None else standard) + alpha * (credit - penalties) + beta
    total -= form.overrun / 2
    is_vetoed = rules.true_vetoes > 0

    # These depend on the rules alone, so they hold across batches and servers.
    worst_score = -rules.all_penalties / rules.least_divisor
    vetoed_reward = np.minimum(alpha * worst_score, alpha) + beta - _VETO_MARGIN
    total = np.where(rules.vetoes > 0, _kept_above(vetoed_reward + 1, total), total)
    return Scores(
        verdicts,
        rule_mean=np.where(is_vetoed, worst_score - 1, met - penalties),
        reward=np.where(is_vetoed, vetoed_reward, total),
        model_score=standard,
        raw_model_score=raw,
        above_floor=above_floor,
        vetoed=is_vetoed if rules.vetoes.any() else None,
        by_probability=settings.probabilities,
    )


def _brevity(length: np.ndarray | float, settings: RewardConfig) -> np.ndarray:
    """A factor, so that a short and useless reply gains nothing by it."""
    strength, free = settings.relative_length, settings.free_length
    return (1 + strength) / (1 + strength * np.maximum(length, free) / max(free, 1))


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
        true = np.where(missing, rates, verdicts.degrees(by_probability))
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


@dataclass(frozen=True)
class Scores:
    """One value for each response. NaN means that it could not be scored."""

    verdicts: Verdicts
    rule_mean: np.ndarray
    reward: np.ndarray
    model_score: np.ndarray | None  # Standardised.
    raw_model_score: np.ndarray | None
    above_floor: np.ndarray | None
    vetoed: np.ndarray | None  # None where no rule is a veto.
    by_probability: bool
    shows_reward: bool = False  # Where it says more than the rule mean does.

    def rewards(self) -> list[float | None]:
        return [_or_none(value) for value in self.reward]

    def rows(self, with_probabilities: bool = False) -> list[dict[str, Any]]:
        """What `autorule score` prints."""
        rows, graded = [], any(rule.is_graded for each in self._parts for rule in each.rules)
        for index, score in enumerate(_listed(self.rule_mean)):
            found = self._findings(index)
            applying = [each for each in found if each.cell is not None]
            row: dict[str, Any] = {"score": score, "verdicts": {e.id: e.verdict for e in applying}}
            if with_probabilities:
                row["probabilities"] = {each.id: each.probability for each in applying}
            if self.shows_reward:
                row["reward"] = _or_none(self.reward[index])
            if self.raw_model_score is not None:
                row["model_score"] = _or_none(self.raw_model_score[index])
            remarks = {
                "degrees": graded and {e.id: e.degree for e in applying if e.rule.is_graded},
                "truncated": self.verdicts.shortened[index],
                "vetoed_by": [each.id for each in found if each.verdict and each.is_veto],
                "not_applicable": [each.id for each in found if each.cell is None],
                "missing": {each.id: each.cell for each in found if isinstance(each.cell, str)},
                "notes": {each.id: each.note for each in found if each.note},
            }
            rows.append(row | {key: value for key, value in remarks.items() if value})
        return rows

    def deciding_rules(self, winner: int, loser: int) -> list[str]:
        """Those whose verdicts favour one response over another, the weightiest first.

        Where only probabilities tell them apart, it is the one that leans furthest.
        """
        leads: dict[str, tuple[bool, bool, float]] = {}
        for ahead, behind in zip(self._findings(winner), self._findings(loser), strict=True):
            sign = -1 if ahead.rule.is_fault else 1
            by_verdict, by_probability = (
                0 if a is None or b is None else sign * (a - b)
                for a, b in (
                    (ahead.verdict, behind.verdict),
                    (ahead.probability, behind.probability),
                )
            )
            gap = by_probability if self.by_probability else by_verdict
            if ahead.rule.is_graded and ahead.degree is not None and behind.degree is not None:
                gap = sign * (ahead.degree - behind.degree)
            lead = ahead.rule.weight * gap
            if lead > 0:
                leads[ahead.id] = by_verdict > 0, ahead.is_veto and by_verdict > 0, lead
        ranked = sorted(leads, key=leads.__getitem__, reverse=True)
        return [id_ for id_ in ranked if leads[id_][0]] or ranked[:1]

    def metrics(self) -> dict[str, float]:
        """Means over the responses, leaving out what is missing."""
        passed = self.verdicts.passed
        columns = {
            "reward/rule_mean": self.rule_mean,
            "reward/model": self.model_score,
            "reward/above_floor": self.above_floor,
            "reward/vetoed": self.vetoed,
            "reward/unscored": np.isnan(self.reward),
            "reward/patched": self._imputed,
            "judge/missing": np.concatenate([each.missing[each.applies] for each in self._parts]),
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
            imputed=int(self._imputed.sum()),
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

    def _findings(self, index: int) -> list["_Finding"]:
        if not (own := self.verdicts.checklists[index]):
            return self._shared[index]
        return self._shared[index] + _by_rule(own, {rule.id for rule in self.verdicts.rules})[0]

    @cached_property
    def _shared(self) -> list[list["_Finding"]]:
        return _by_rule(self.verdicts)

    @property
    def _imputed(self) -> np.ndarray:
        """Scored, though some of its verdicts are missing."""
        own = [bool(each and each.missing.any()) for each in self.verdicts.checklists]
        return (self.verdicts.missing.any(axis=1) | np.array(own, bool)) & ~np.isnan(self.reward)

    @property
    def _parts(self) -> list[Verdicts]:
        return [self.verdicts, *filter(None, self.verdicts.checklists)]


class _Finding(NamedTuple):
    id: str
    cell: Cell
    probability: float | None
    verdict: int | None
    degree: float | None
    rule: Rule
    note: str | None

    @property
    def is_veto(self) -> bool:
        return self.rule.kind == "veto"


def _by_rule(verdicts: Verdicts, taken: Collection[str] = ()) -> list[list[_Finding]]:
    """For each response. A row's own rule never hides a shared one that has its id."""
    ids = [f"row-{rule.id}" if rule.id in taken else rule.id for rule in verdicts.rules]
    rows = zip(
        verdicts.cells,
        _listed(verdicts.probabilities),
        _listed(verdicts.passed, int),
        _listed(verdicts.degrees()),
        strict=True,
    )
    plain = [rule.id for rule in verdicts.rules]
    return [
        list(
            map(_Finding._make, zip(ids, *row, verdicts.rules, map(notes.get, plain), strict=True))
        )
        for row, notes in zip(rows, verdicts.notes, strict=True)
    ]


def _listed(values: np.ndarray, kind: type = float) -> list[Any]:
    """With None for NaN."""
    found = np.nan_to_num(values).astype(kind).astype(object)
    found[np.isnan(values)] = None
    return found.tolist()


def _or_none(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
