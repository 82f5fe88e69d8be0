"""The audit stage: judge held-out pairs, and write what that shows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from autorule.audit import revisions
from autorule.audit.measures import determinism, measure_rules, run_probes
from autorule.audit.result import conclude
from autorule.core import stats
from autorule.core.config import Config
from autorule.core.files import digest, write_json, write_jsonl
from autorule.core.logs import logger
from autorule.core.resources import Template
from autorule.core.run import FORMAT, Fingerprint, Run
from autorule.data import Splits
from autorule.judge import judge_identity
from autorule.reward import RuleReward, reward_fingerprint, reward_model_source
from autorule.reward.evidence import Evidence, Holdout, compare_outcomes, hold_out, pair_outcomes
from autorule.rules import RuleSet, named_rules

PAPER_TARGETS = {"mean_agreement": 0.7, "determinism": 0.8, "transfer": 0.6}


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
            logger.info(
                f"Leaving out {held.left_out} pairs whose prompts the rules were made from."
            )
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
            "conclusion": conclude(accuracies, rules, reward.rules.selection is not None),
        }
        reward.rules.save(self._run.audited_rules)
        write_jsonl(self._run.audit_verdicts, _rows(evidence, reward))
        write_json(self._run.stage("audit").metrics, metrics)
        return Audited(len(held.pairs), int(missing.sum()))

    def _holdout(self) -> Holdout:
        config = self._config
        rules = RuleSet.load(str(config.rules))
        return hold_out(
            rules,
            self._splits,
            config.audit.split,
            config.data.max_test,
            bool(reward_model_source(config)),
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
            "prompt": pair.prompt,
            "chosen": {"messages": pair.chosen, **chosen},
            "rejected": {"messages": pair.rejected, **rejected},
        }
