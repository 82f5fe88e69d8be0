"""An audit's result, as Python callers get it and in plain words. `docs/audit.md` has the terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from autorule.core.stats import Estimate
from autorule.core.tables import Row, Tabular, html_table

_FEW_PAIRS = 100
_STRONGER = (
    "Try a stronger --judge first: a weak one hides good rules. "
    "Then extract again with a stronger --teacher."
)
_SELECT = "Run `autorule select` to drop weak rules and fit thresholds; --refine 1 seeks new ones."


@dataclass(frozen=True)
class Probed:
    rise: Estimate | None  # In good verdicts, over the rejected replies to the same prompts.
    flagged: bool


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
    accuracy: Mapping[str, Estimate | None], rules: Sequence[dict[str, Any]], is_selected: bool
) -> dict[str, str]:
    finding, advice = _on_accuracy(accuracy, is_selected)
    gamed = [r for r in rules if any(each.flagged for each in r.get("probes", {}).values())]
    if gamed:
        finding += f" {len(gamed)} of {len(rules)} rules can be passed by a trick."
        advice += " Against the tricks, train with a reward model and reward.floor."
    return {"finding": finding, "next": advice}


def _on_accuracy(accuracy: Mapping[str, Estimate | None], is_selected: bool) -> tuple[str, str]:
    rules, over_length = accuracy["rules"], accuracy["rules_over_longer"]
    if rules is None or over_length is None:
        return "No pair could be scored.", "Fix the judge's failures, and audit again."
    few = rules.n < _FEW_PAIRS
    more = "Audit on more pairs: add data, or raise data.test_share."
    improve = more if few else _STRONGER if is_selected else _SELECT
    if rules.high < 0.5:
        return "These rules prefer the rejected reply.", "Check that the labels are not swapped."
    if rules.low <= 0.5:
        if few:
            return f"{rules.n} pairs are too few to tell these rules from chance.", more
        return "These rules do no better than chance.", _STRONGER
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
