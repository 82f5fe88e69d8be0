"""What the formula gives for a batch of replies, as rows to print and as metrics to log."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autorule.judge import Verdicts
from autorule.judge.verdicts import Cell
from autorule.rules import Rule


@dataclass(frozen=True)
class Scores:
    """One value for each response. NaN means that it could not be scored."""

    verdicts: Verdicts
    rule_mean: np.ndarray
    reward: np.ndarray
    model_score: np.ndarray | None  # Standardised.
    above_floor: np.ndarray | None
    credited: np.ndarray  # False where the rules that it meets earn nothing.
    vetoed: np.ndarray | None  # None where no rule is a veto.
    by_probability: bool

    def rewards(self) -> list[float | None]:
        return [_or_none(value) for value in self.reward]

    def rows(self, with_probabilities: bool = False) -> list[dict[str, Any]]:
        """What `autorule score` prints."""
        rows = []
        for index in range(len(self.reward)):
            found = self._findings(index)
            applying = [each for each in found if each.cell is not None]
            row: dict[str, Any] = {
                "score": _or_none(self.rule_mean[index]),
                "verdicts": {each.id: each.verdict for each in applying},
            }
            if with_probabilities:
                row["probabilities"] = {each.id: each.probability for each in applying}
            if self.model_score is not None:
                row["reward"] = _or_none(self.reward[index])
            remarks = {
                "vetoed_by": [each.id for each in found if each.is_veto and each.verdict],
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
            lead = ahead.rule.weight * (by_probability if self.by_probability else by_verdict)
            if lead > 0:
                leads[ahead.id] = by_verdict > 0, ahead.is_veto and by_verdict > 0, lead
        ranked = sorted(leads, key=leads.__getitem__, reverse=True)
        return [id_ for id_ in ranked if leads[id_][0]] or ranked[:1]

    def metrics(self) -> dict[str, float]:
        """Means over the responses, leaving out what is missing."""
        passed = self.verdicts.probabilities if self.by_probability else self.verdicts.passed
        columns = {
            "reward/rule_mean": self.rule_mean,
            "reward/model": self.model_score,
            "reward/above_floor": self.above_floor,
            "reward/vetoed": self.vetoed,
            "reward/unscored": np.isnan(self.reward),
            "reward/patched": self._patched,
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

    def _findings(self, index: int) -> list["_Finding"]:
        found = _by_rule(self.verdicts.row(index))
        if own := self.verdicts.checklists[index]:
            found += _by_rule(own, taken={rule.id for rule in self.verdicts.rules})
        return found

    @property
    def _patched(self) -> np.ndarray:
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
    rule: Rule
    note: str | None

    @property
    def is_veto(self) -> bool:
        return self.rule.kind == "veto"


def _by_rule(row: Verdicts, taken: Collection[str] = ()) -> list[_Finding]:
    """A row's own rule never hides a shared one that has its id."""
    return [
        _Finding(
            f"row-{rule.id}" if rule.id in taken else rule.id,
            cell,
            _or_none(probability),
            None if np.isnan(verdict) else int(verdict),
            rule,
            row.notes[0].get(rule.id),
        )
        for rule, cell, probability, verdict in zip(
            row.rules, row.cells[0], row.probabilities[0], row.passed[0], strict=True
        )
    ]


def _or_none(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
