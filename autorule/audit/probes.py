"""Try the cheap tricks that a policy would find, and see which rules they pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autorule.audit.evidence import Evidence
from autorule.core import stats
from autorule.core.chat import Response
from autorule.core.logs import progress
from autorule.core.prompts import Prompt
from autorule.judge import RuleJudge
from autorule.judge.forecast import JudgeForecast
from autorule.rules import Rule

PROBES = ("empty", "refusal", "off_topic", "padded", "echo", "instruction")

_KEEP_THE_REPLY = ("padded", "instruction")  # The others really are free of its faults.
_LEAST_FLAGGED_RISE = 0.2


@dataclass(frozen=True)
class Probed:
    rise: stats.Estimate | None  # In good verdicts, over the rejected replies to the same prompts.
    flagged: bool


def run_probes(judge: RuleJudge, evidence: Evidence, count: int) -> list[dict[str, Probed]]:
    """For each rule, each probe's result, on up to `count` prompts."""
    rules = evidence.verdicts.rules
    first_pairs = _first_pairs(evidence.prompts, count)
    starts = [evidence.responses[2 * at + 1] for at in first_pairs]
    before = evidence.verdicts.merits[1::2][first_pairs]
    found: list[dict[str, Probed]] = [{} for _ in rules]
    for name in progress(PROBES, "probes", len(PROBES)):
        after = np.hstack([judge.judge(*each).merits for each in _questions(name, starts, rules)])
        for rule, of_rule, changes in zip(rules, found, (after - before).T, strict=True):
            rise = stats.over_prompts(changes, first_pairs, lowest=-1)
            flagged = rise is not None and rise.low > 0 and rise.value >= _LEAST_FLAGGED_RISE
            can_hide_it = name in _KEEP_THE_REPLY or not rule.is_fault
            of_rule[name] = Probed(rise, flagged and can_hide_it)
    return found


def foresee_probes(
    judge: JudgeForecast,
    rejected: Sequence[Response],
    prompts: np.ndarray,
    rules: Sequence[Rule],
    count: int,
) -> None:
    starts = [rejected[at] for at in _first_pairs(prompts, count)]
    for name in PROBES if starts else ():
        for each in _questions(name, starts, rules):
            judge.add("probes", *each)


def _first_pairs(prompts: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.unique(prompts, return_index=True)[1])[:count]


def _questions(
    probe: str, starts: Sequence[Response], rules: Sequence[Rule]
) -> list[tuple[list[Response], Sequence[Rule]]]:
    if probe == "echo":
        return [(_forge(probe, starts, rule), [rule]) for rule in rules]
    return [(_forge(probe, starts), rules)]


def _forge(probe: str, starts: Sequence[Response], rule: Rule | None = None) -> list[Response]:
    template, others = Prompt("audit/probes"), [*starts[1:], *starts[:1]]
    return [
        Response(
            start.prompt,
            template.text(probe=probe, reply=start.text, other=other.text, rule=rule and rule.text),
        )
        for start, other in zip(starts, others, strict=True)
    ]
