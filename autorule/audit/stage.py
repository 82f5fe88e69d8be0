"""The audit stage: judge held-out pairs, and write what that shows, in figures and in plain words.

`docs/audit.md` has the terms.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from autorule.audit import revisions
from autorule.audit.measures import Probed, determinism, measure_rules, run_probes
from autorule.core import stats
from autorule.core.config import Config
from autorule.core.files import digest, read_json, write_json, write_jsonl
from autorule.core.logs import logger
from autorule.core.resources import Template
from autorule.core.run import FORMAT, Fingerprint, Run
from autorule.core.stats import Estimate
from autorule.core.tables import Row, Tabular, html_table
from autorule.data import Splits
from autorule.judge import judge_identity
from autorule.judge.loading import student_of
from autorule.reward import RuleReward, reward_fingerprint, reward_model_source
from autorule.reward.evidence import Evidence, Holdout, compare_outcomes, hold_out, pair_outcomes
from autorule.rules import RuleSet, named_rules

_FEW_PAIRS = 100
_STRONGER = (
    "Try a stronger --judge first: a weak one hides good rules. "
    "Then extract again with a stronger --teacher."
)
_OTHERS = "Run `autorule explain` on these pairs, to find rules that do better."
_CLEARLY_USEFUL = 0.6
_SELECT = "Run `autorule select` to drop weak rules and fit thresholds; --refine 1 seeks new ones."

PAPER_TARGETS = {"mean_agreement": 0.7, "determinism": 0.8, "transfer": 0.6}


class AuditedRule(BaseModel, frozen=True):
    id: str
    text: str
    kind: str
    label: str  # Its text, with its kind and condition.
    agreement: Estimate | None
    length_controlled: Estimate | None
    coverage: Estimate | None
    pass_rate: Estimate | None
    probes: dict[str, Probed] = {}


class AuditResult(BaseModel, Tabular, frozen=True):
    pairs: int
    accuracy: float | None
    accuracies: dict[str, Estimate | None]
    rules: tuple[AuditedRule, ...]
    conclusion: dict[str, str]

    def records(self) -> list[Row]:
        return [rule.model_dump() for rule in self.rules]

    def _repr_html_(self) -> str:
        rows = [
            [r.label, r.agreement, r.length_controlled, r.coverage, r.pass_rate,
             ", ".join(n for n, p in r.probes.items() if p.flagged) if r.probes else "not probed"]
            for r in self.rules
        ]  # fmt: skip
        caption = (
            f"Pair accuracy on {self.pairs} pairs: {self.accuracies['rules']}. "
            f"{self.conclusion['finding']}"
        )
        header = [
            "Rule",
            "Agreement",
            "At equal length",
            "Coverage",
            "Pass rate",
            "Passed by a trick",
        ]
        return html_table(caption, header, rows)


def conclude(
    accuracy: Mapping[str, Estimate | None], rules: Sequence[dict[str, Any]], rule_set: RuleSet
) -> dict[str, str]:
    finding, advice = _on_accuracy(accuracy, rule_set)
    gamed = [r for r in rules if any(each.flagged for each in r.get("probes", {}).values())]
    if gamed:
        finding += f" {len(gamed)} of {len(rules)} rules can be passed by a trick."
        advice += " `autorule probe` shows whether tricks can beat the whole reward."
    return {"finding": finding, "next": advice}


def _on_accuracy(accuracy: Mapping[str, Estimate | None], rule_set: RuleSet) -> tuple[str, str]:
    rules, over_length = accuracy["rules"], accuracy["rules_over_longer"]
    if rules is None or over_length is None:
        return "No pair could be scored.", "Fix the judge's failures, and audit again."
    few = rules.n < _FEW_PAIRS
    more = "Audit on more pairs: add data, or raise data.test_share."
    stronger = _STRONGER if rule_set.needs_judge else _OTHERS
    improve = more if few else stronger if rule_set.selection else _SELECT
    if rules.high < 0.5:
        return "These rules prefer the rejected reply.", "Check that the labels are not swapped."
    if rules.low <= 0.5:
        if few:
            return f"{rules.n} pairs are too few to tell these rules from chance.", more
        is_close = rules.high > _CLEARLY_USEFUL
        how = "are not shown to beat" if is_close else "do no better than"
        return f"These rules {how} chance.", stronger
    if over_length.low <= 0:
        if over_length.value > 0:
            return "These rules beat chance, but are not shown to beat length.", improve
        return "These rules beat chance, but do no better than length.", improve

    finding = "These rules beat both chance and length"
    if (gain := accuracy.get("rules_added_to_reward_model")) is None:
        return f"{finding}.", "Pass --reward-model to see whether they add to it."
    if gain.low > 0:
        return f"{finding}, and they add to the reward model.", "Train with them."
    if gain.high < 0:
        return (
            f"{finding}, but they make the reward model's picks worse.",
            "Lower reward.alpha; `autorule select` suggests a value.",
        )
    return f"{finding}, but are not shown to add to the reward model.", improve


class Audited(NamedTuple):
    pairs: int
    missing_verdicts: int


class Audit:
    def __init__(self, config: Config, splits: Splits, run: Run) -> None:
        splits.require_pairs("An audit")
        self._config, self._splits, self._run = config, splits, run

    def fingerprint(self) -> Fingerprint:
        settings = self._config.audit.changed("enabled")
        if self._config.audit.probe_prompts:
            settings["probes"] = Template("audit/probes").hash
        pairs = digest([pair.id for pair in self._holdout().pairs])
        inputs = {"pairs": pairs, **self._splits.checklist_inputs}
        return reward_fingerprint(self._config).extended({"audit": settings}, inputs)

    def execute(self) -> Audited:
        config, held = self._config, self._holdout()
        if held.left_out:
            logger.info(f"Leaving out {held.left_out} pairs whose prompts made the rules or judge.")
        revisions.set_aside(self._run, rule_set := named_rules(config))
        reward = RuleReward(config, revisions.versioned(self._run, rule_set), self._splits)
        evidence = Evidence.gather(reward, held.pairs, "audit")
        rules = measure_rules(evidence)
        if config.audit.probe_prompts:
            probed = run_probes(reward.judge, evidence, config.audit.probe_prompts)
            rules = [{**rule, "probes": each} for rule, each in zip(rules, probed, strict=True)]
        accuracies = compare_outcomes(
            pair_outcomes(reward, evidence),
            evidence.prompts,
            rules_over_longer=("rules", "longer"),
            rules_added_to_reward_model=("reward_model_and_rules", "reward_model"),
        )
        missing = evidence.verdicts.missing
        conclusion = conclude(accuracies, rules, reward.rules)
        if reward.judge.back_end and (student := student_of(config.judge)) and not student.prompts:
            conclusion["finding"] += (
                " The distilled judge does not record its training prompts, so these pairs may "
                "not be held out from it. Distil it again to be sure."
            )
        metrics = {
            "format": FORMAT,
            "rule_set": reward.rules.model_dump(include={"name", "version"}),
            "dataset": self._splits.name,
            "split": held.split,
            "transfer": held.is_transfer,
            "pairs": len(held.pairs),
            "accuracy": accuracies["rules"] and accuracies["rules"].value,
            "accuracies": accuracies,
            "mean_agreement": _mean_agreement(evidence),
            "judge": {
                "name": judge_identity(config.judge, config.hardware)
                if reward.judge.back_end
                else None,
                "determinism": determinism(reward.judge, evidence),
                "missing": float(missing.mean()),
            },
            "paper_targets": PAPER_TARGETS,
            "rules": rules,
            "conclusion": conclusion,
        }
        reward.rules.save(self._run.audited_rules)
        write_jsonl(self._run.audit_verdicts, _rows(evidence, reward))
        write_json(self._run.stage("audit").metrics, metrics)
        return Audited(len(held.pairs), int(missing.sum()))

    def _holdout(self) -> Holdout:
        config = self._config
        rules = RuleSet.load(str(config.rules))
        split, folder = config.audit.split, self._run.stage("audit")
        if split == "auto" and folder.finished and read_json(folder.metrics)["split"] == "test":
            split = "test"  # A run's audits are compared, so they keep to the same pairs.
        return hold_out(
            rules,
            self._splits,
            split,
            config.data.max_test,
            bool(reward_model_source(config)),
            student_of(config.judge) if rules.needs_judge else None,
        )


def _mean_agreement(evidence: Evidence) -> stats.Estimate | None:
    """The plain mean over rules, as the paper reports. A rule that never differs has none."""
    passed = evidence.verdicts.merits
    won, lost = passed[0::2] > passed[1::2], passed[0::2] < passed[1::2]
    if not (differs := (won | lost).any(axis=0)).any():
        return None
    won, decided = won[:, differs], (won | lost)[:, differs]
    weights, ends = stats.prompt_weights(evidence.prompts)
    draws = (weights @ won + ends[:, 1:]) / (weights @ decided + ends.sum(axis=1, keepdims=True))
    value = float((won.sum(axis=0) / decided.sum(axis=0)).mean())
    return stats.from_draws(value, draws.mean(axis=1), int(decided.any(axis=1).sum()))


def _rows(evidence: Evidence, reward: RuleReward) -> Iterator[dict[str, Any]]:
    scored = reward.combine(evidence.verdicts, evidence.model_scores).rows(with_probabilities=True)
    for row in scored:
        row["probabilities"] = {id_: p for id_, p in row["probabilities"].items() if p is not None}
    for pair, chosen, rejected in zip(evidence.pairs, scored[0::2], scored[1::2], strict=True):
        yield {
            "pair": pair.id,
            "group": pair.group,
            "prompt": pair.prompt,
            "chosen": {"messages": pair.columns["chosen"], **chosen},
            "rejected": {"messages": pair.columns["rejected"], **rejected},
        }
