"""Rules on pairs that they have never been shown. Selection and the audit both stand on this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autorule.core import stats
from autorule.core.conversation import Response
from autorule.core.errors import UsageError
from autorule.core.logs import check_failures, progress
from autorule.data import PreferencePair, Split, Splits
from autorule.data.pairs import both_sides, group_numbers, position
from autorule.judge import Verdicts
from autorule.judge.student import Student
from autorule.llm import dry_run
from autorule.reward import RuleReward
from autorule.rules import Rule, RuleSet

_PAIRS_A_CALL = {"local": 8, "remote": 128}


@dataclass(frozen=True)
class Evidence:
    """Rows of `responses`, `verdicts` and `model_scores` alternate: chosen, then rejected."""

    pairs: Sequence[PreferencePair]
    responses: Sequence[Response]  # As they were scored.
    verdicts: Verdicts
    model_scores: np.ndarray | None = None  # Raw.

    @classmethod
    def gather(cls, reward: RuleReward, pairs: Sequence[PreferencePair], label: str) -> "Evidence":
        size = _PAIRS_A_CALL["remote" if reward.judge.is_remote else "local"]
        responses = both_sides(pairs)
        starts = range(0, len(responses), 2 * size)
        with dry_run.step(label):
            parts = [
                reward.observe(responses[start : start + 2 * size])
                for start in progress(starts, label, len(starts))
            ]
        verdicts = Verdicts.stacked(reward.rules.rules, [verdicts for verdicts, _ in parts])
        cells = verdicts.probabilities.size + sum(len(each.checklist) for each in responses)
        check_failures(verdicts.failures, cells, "verdicts are missing", "Fix the judge")
        scores = [raw for _, raw in parts if raw is not None]
        return cls(
            pairs, reward.as_scored(responses), verdicts, np.concatenate(scores) if scores else None
        )

    def for_rules(self, rules: Sequence[Rule]) -> "Evidence":
        return replace(self, verdicts=self.verdicts.for_rules(rules))

    @cached_property
    def prompts(self) -> np.ndarray:
        return group_numbers(self.pairs)

    @cached_property
    def length_margins(self) -> np.ndarray:
        """How many more characters the chosen reply has. Words would miscount Chinese."""
        return margins(np.array([len(response.text) for response in self.responses], float))


def log_lengths(responses: Sequence[Response]) -> np.ndarray:
    return np.log1p([len(response.text) for response in responses])


def margins(rows: np.ndarray) -> np.ndarray:
    """From rows that alternate chosen and rejected, each pair's difference."""
    return rows[0::2] - rows[1::2]


@dataclass(frozen=True)
class Holdout:
    pairs: list[PreferencePair]
    split: str
    is_transfer: bool  # The rules are known to come from other data.
    left_out: int


def hold_out(
    rules: RuleSet,
    splits: Splits,
    split: str,
    max_pairs: int,
    has_reward_model: bool,
    student: Student | None,
) -> Holdout:
    origins = [each for each in (rules.provenance, rules.selection) if each and each.dataset]
    is_transfer = (
        bool(origins)
        and not any(splits.is_from(each.dataset, each.dataset_revision) for each in origins)
        and not _source_prompts(rules, splits)
    )
    if split == "auto":  # A reward model may have been trained on the other splits.
        is_own_work = not (origins or rules.selection or any(rule.pairs for rule in rules.rules))
        is_own_work &= not (splits.has_own_test or student)
        split = "all" if (is_transfer or is_own_work) and not has_reward_model else "test"
    offered = [splits.test]
    for more in (splits.select, splits.train) if split == "all" else ():
        offered.append(more.first(max(0, max_pairs - sum(map(len, offered)))))
    new = [new_to_judge(part, student) for part in offered]
    if any(offered) and not any(new):
        raise UsageError(
            f"The distilled judge was trained on every prompt of the {split} split, so no pair is "
            "held out from it. Distil it on the train split alone, or give other pairs."
        )
    pairs = [pair for part in new for pair in unseen(rules, splits, part, selected_too=True)]
    if not pairs:
        raise UsageError(
            f"{splits} None of its {split} pairs is new to these rules, so there is nothing to "
            "audit on. Give --dataset more pairs, or raise data.test_share."
        )
    return Holdout(pairs, split, is_transfer, sum(map(len, offered)) - len(pairs))


def new_to_judge(split: Split, student: Student | None) -> Split:
    """A distilled judge has learnt its training prompts' verdicts by heart."""
    if not (student and (learnt := set(student.prompts or ()))):
        return split
    seen = {entry.group for entry in split.entries if not learnt.isdisjoint(entry.openings)}
    return split.where(lambda entry: entry.group not in seen)


def unseen(
    rules: RuleSet, splits: Splits, split: Split, *, selected_too: bool
) -> list[PreferencePair]:
    """With another seed or share, a split can hold pairs that the rules were made from."""
    sources, selection = _source_prompts(rules, splits), rules.selection
    pairs = list(split.where(lambda entry: entry.group not in sources).pairs)
    same_data = selection and (
        sources or splits.is_from(selection.dataset, selection.dataset_revision)
    )
    was_held_out = (
        selection
        and selection.own_test
        and splits.has_own_test
        and split.source is splits.test.source
    )
    if selected_too and selection and same_data and not was_held_out:
        start, end = selection.positions
        is_same_order = selection.by_group and selection.seed == splits.seed
        places = [p.group if is_same_order else position(p.prompt, selection.seed) for p in pairs]
        seen = {p.group for p, at in zip(pairs, places, strict=True) if start <= (at or 0) <= end}
        return [pair for pair in pairs if pair.group not in seen]
    return pairs


def _source_prompts(rules: RuleSet, splits: Splits) -> set[float]:
    cited = {pair for rule in rules.rules for pair in rule.pairs}
    return {e.group for part in splits.parts.values() for e in part.entries if e.id in cited}


def agreement(margin: np.ndarray, prompts: np.ndarray) -> stats.Estimate | None:
    """Among pairs where a rule's verdicts differ, the share where it favours the chosen reply."""
    return stats.over_prompts(np.where(margin == 0, np.nan, stats.wins(margin)), prompts)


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


def compare_outcomes(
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
