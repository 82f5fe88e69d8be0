"""The select stage: fit on the select split, write a child rule file, report on the test split."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autorule.core.config import FORM_TERMS, Config, SelectConfig
from autorule.core.errors import AutoRuleError, UsageError, count_incomplete
from autorule.core.files import digest, write_json
from autorule.core.logs import logger
from autorule.core.run import FORMAT, Fingerprint, Run
from autorule.data import PreferencePair, Split, Splits
from autorule.data.pairs import both_sides, group_numbers
from autorule.judge import judge_identity, judge_settings, load_judge
from autorule.judge.loading import student_of
from autorule.llm import dry_run
from autorule.reward import RuleReward, reward_fingerprint
from autorule.reward.evidence import Evidence, compare_outcomes, new_to_judge, pair_outcomes, unseen
from autorule.rules import named_rules, shared_rules
from autorule.rules.rule import Rule
from autorule.rules.ruleset import RuleSet, SelectionRecord, distinct
from autorule.selection import stepwise
from autorule.selection.candidates import Library
from autorule.selection.discovery import Discovery, Teacher

_SEARCHED_PER_MISTAKE = 4
_MOST_PAIRS = 50_000  # Beyond this, more change no weight.


class NoRuleSurvivedError(AutoRuleError):
    """No rule was shown to explain the labels."""


class Selected(NamedTuple):
    pairs: int
    kept: int
    dropped: int
    added: int | None = None  # By refinement.


class Selection:
    """`execute` does it all. To refine, call `mistakes` and `consider` in turn before it."""

    def __init__(self, config: Config, splits: Splits, run: Run) -> None:
        splits.require_pairs("Selection")
        if not splits.select:
            raise UsageError(
                f"{splits} Selection needs select pairs. Add data, raise data.select_share, "
                "or use --set select.enabled=false."
            )
        self._config, self._splits, self._run = config, splits, run
        self._searched: set[str] = set()
        if config.select.keep:  # Before any stage runs.
            RuleSet.load(config.select.keep)

    def fingerprint(self) -> Fingerprint:
        inputs = {"select": self._splits.select.hash, "test": self._splits.test.hash}
        settings = {"select": self._config.select.changed("enabled", "keep")}
        inputs |= self._splits.checklist_inputs
        if self._config.select.keep:
            inputs["keep"] = self._candidates.hash
        return reward_fingerprint(self._config, self._candidates).extended(settings, inputs)

    def mistakes(self, count: int) -> Split:
        """Training pairs, new each time, where the rules kept so far do not pick the winner."""
        limit, seed = self._config.extract.max_pair_chars, self._config.seed
        size = count * _SEARCHED_PER_MISTAKE if self._choice.kept else count
        unsearched = self._splits.train.where(lambda entry: entry.id not in self._searched)
        pool = unsearched.sample(size, [seed, "refine"], limit)
        self._searched |= {entry.id for entry in pool.entries}
        if not self._choice.kept or not pool:
            return pool
        wins = self._wins(self._gather(self._choice.kept, pool.pairs, "find mistakes"))
        # Outright mistakes first, then ties.
        worst = [pool.entries[at] for at in np.argsort(wins, kind="stable") if wins[at] < 1]
        return Split(worst[:count], pool.source)

    def consider(self, rules: Sequence[Rule]) -> list[Rule]:
        """Try new rules on the select split. Returns those that were kept."""
        before, tried = self._choice, self._evidence.verdicts.rules
        if not (new := distinct(rules, tried)):
            return []
        if self._reward.judge.back_end is None:  # Until now, every rule was an exact check.
            self._reward.judge = load_judge(self._config.judge, self._config.hardware, new)
        self._evidence = self._gather([*tried, *new], self._evidence.pairs, "select")
        settings = self._config.select
        # Each round is another chance for luck.
        level = {"significance": settings.significance / settings.refine}
        self._choice = self._choose(settings.model_copy(update=level), before)
        return list(self._choice.kept[len(before.kept) :])

    def execute(self) -> Selected:
        choice = self._choice
        if not choice.kept:
            reasons = [f"  {each.text} ({each.reason}: {each.detail})" for each in choice.dropped]
            stronger = "a stronger --judge, " * self._candidates.needs_judge
            raise NoRuleSurvivedError(
                f"No rule survived on {len(self._evidence.pairs)} select pairs, so no rule file "
                "was written.\n" + "\n".join(reasons) + f"\nTry {stronger}more pairs "
                "(data.select_share), or --set select.strict=false to drop only the useless."
            )
        if self._config.select.weights:
            choice = stepwise.with_fitted_weights(choice, self._evidence)
        self._child(choice).save(self._run.selected_rules)
        report = {"format": FORMAT, "test": self._on_test(choice)}
        write_json(self._run.stage("select").metrics, report)
        return Selected(len(self._evidence.pairs), len(choice.kept), len(choice.dropped))

    @cached_property
    def _parent(self) -> RuleSet:
        return named_rules(self._config)

    @cached_property
    def _candidates(self) -> RuleSet:
        keep = self._config.select.keep
        return self._parent.keeping(RuleSet.load(keep)) if keep else self._parent

    @cached_property
    def _reward(self) -> RuleReward:
        return RuleReward(self._config, self._candidates, self._splits)

    @cached_property
    def _evidence(self) -> Evidence:
        parent, splits = self._parent, self._splits
        pairs = unseen(parent, splits, splits.select, selected_too=False)
        if left_out := len(splits.select) - len(pairs):
            logger.info(f"Leaving out {left_out} pairs whose prompts the rules were made from.")
        if not pairs:
            raise UsageError("The rules came from every select pair. Use the seed of extraction.")
        return Evidence.gather(self._reward, pairs, "select")

    @cached_property
    def _choice(self) -> stepwise.Choice:
        if dry_run.current():  # Placeholders prove nothing, so it counts as if all were kept.
            return stepwise.Choice(self._evidence.verdicts.rules, ())
        return self._choose(self._config.select)

    def _choose(
        self, settings: SelectConfig, earlier: stepwise.Choice | None = None
    ) -> stepwise.Choice:
        seed, by_probability = self._config.seed, self._config.reward.probabilities
        return stepwise.choose(self._evidence, settings, seed, earlier, by_probability)

    def _gather(
        self, rules: Sequence[Rule], pairs: Sequence[PreferencePair], label: str
    ) -> Evidence:
        return Evidence.gather(self._reward.with_rules(rules), pairs, label)

    def _wins(self, evidence: Evidence) -> np.ndarray:
        return pair_outcomes(self._reward, evidence)["rules"]

    def _child(self, choice: stepwise.Choice) -> RuleSet:
        evidence = self._evidence
        scores = self._reward.combine(
            evidence.verdicts.for_rules(choice.kept), evidence.model_scores
        )
        alpha = None
        if scores.model_score is not None:
            alpha = stepwise.suggest_alpha(scores.model_score, scores.rule_mean)
        fit = {"pairs": len(evidence.pairs), "suggested_alpha": alpha}
        return child_of(self._parent, choice, self._config, self._splits, self._splits.select, fit)

    def _on_test(self, choice: stepwise.Choice) -> dict[str, Any] | None:
        """Called once the child is written, so nothing here can have shaped it."""
        parent, splits = self._reward.rules, self._splits
        test = new_to_judge(splits.test, student_of(self._config.judge))
        if not (pairs := unseen(parent, splits, test, selected_too=True)):
            return None
        both = [*parent.rules, *distinct(choice.kept, parent.rules)]
        evidence = self._gather(both, pairs, "test")
        outcomes = pair_outcomes(self._reward, evidence.for_rules(choice.kept))
        outcomes["parent"] = self._wins(evidence.for_rules(parent.rules))
        return compare_outcomes(outcomes, evidence.prompts, rules_over_parent=("rules", "parent"))


class DiscoveringSelection:
    """The stage with `select.discover`. It fits on every pair outside the test split."""

    def __init__(self, config: Config, splits: Splits, run: Run, teacher: Teacher | None) -> None:
        splits.require_pairs("Selection")
        self._config, self._splits, self._run, self._teacher = config, splits, run, teacher
        entries = sorted([*splits.select.entries, *splits.train.entries], key=lambda e: e.position)
        self._fitted_on = Split(entries[:_MOST_PAIRS], splits.train.source)

    def fingerprint(self) -> Fingerprint:
        config, given = self._config, self._given
        settings = {"select": config.select.changed("enabled", "keep")}
        settings["reward"] = config.reward.changed(*FORM_TERMS)
        inputs = {"pairs": self._fitted_on.hash, "rules": given.hash}
        if not self._run.stage("select").finished:  # A release's new library undoes no work.
            inputs["library"] = Library.load().hash
        else:
            inputs["library"] = self._run.stage("select").record()["inputs"].get("library")
        judges = {"judge": config.judge, "second_judge": config.second_judge}
        judges = {
            role: each for role, each in judges.items() if each and config.select.judged_words
        }
        settings |= {role: judge_settings(each) for role, each in judges.items() if each}
        models = {
            role: judge_identity(each, config.hardware) for role, each in judges.items() if each
        }
        models |= {"teacher": self._teacher.identity} if self._teacher else {}
        return Fingerprint(settings, inputs, models, config.seed)

    def execute(self) -> Selected:
        pairs, given = self._fitted_on.pairs, self._given
        found = Discovery(
            self._config,
            both_sides(pairs),
            group_numbers(pairs),
            given.rules,
            self._teacher,
            [pair.id for pair in pairs],
        ).run()
        if not (choice := found.choice).kept:
            raise NoRuleSurvivedError(
                f"No rule is shown to add to length on {len(pairs):,} pairs, so no rule file was "
                "written. Add pairs, name a --teacher, or give candidates with --rules."
            )
        fit = {"pairs": len(pairs), "length_weight": found.length_weight}
        child = child_of(given, choice, self._config, self._splits, self._fitted_on, fit)
        child.save(self._run.selected_rules)
        write_json(self._run.stage("select").metrics, {"format": FORMAT, "test": None})
        if dry_run.current() and child.needs_judge:  # The audit's, which follow from these rules.
            Evidence.gather(RuleReward(self._config, child), self._splits.test.pairs, "audit")
        return Selected(len(pairs), len(choice.kept), len(choice.dropped))

    @cached_property
    def _given(self) -> RuleSet:
        config = self._config
        given = shared_rules(config, has_more=True)
        if not config.rules:
            given = given.model_copy(update={"name": self._splits.name})
        return given.keeping(RuleSet.load(config.select.keep)) if config.select.keep else given


def child_of(
    parent: RuleSet,
    choice: stepwise.Choice,
    config: Config,
    splits: Splits,
    fitted_on: Split,
    fit: dict[str, Any],
) -> RuleSet:
    positions = [entry.position for entry in fitted_on.entries]
    child = parent.model_copy(update={"rules": choice.kept})
    record = SelectionRecord(
        judge=judge_identity(config.judge, config.hardware) if child.needs_judge else None,
        judge_settings=digest(judge_settings(config.judge)) if child.needs_judge else None,
        dataset=splits.name,
        dataset_revision=splits.revision,
        seed=config.seed,
        positions=(min(positions), max(positions)),
        own_test=splits.has_own_test,
        by_group=config.data.grouping == "opening",
        strict=config.select.strict,
        dropped=choice.dropped,
        **fit,
    )
    changes: dict[str, Any] = {"selection": record}
    if config.rules:
        changes |= {"version": parent.version + 1, "parent": parent.hash}
    if lost := count_incomplete() + (parent.provenance.incomplete or 0):
        changes["provenance"] = parent.provenance.model_copy(update={"incomplete": lost})
    return child.model_copy(update=changes)
