"""The judge's verdicts and the reward model's scores on both sides of some pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autorule.core.chat import Response
from autorule.core.errors import AutoRuleError
from autorule.core.files import digest
from autorule.core.logs import progress, warn
from autorule.data import PreferencePair
from autorule.judge import Verdicts
from autorule.reward import Reward
from autorule.rules import Rule

_PAIRS_A_CALL = {"local": 8, "remote": 128}


@dataclass(frozen=True)
class Evidence:
    """Rows of `responses`, `verdicts` and `model_scores` alternate: chosen, then rejected."""

    pairs: Sequence[PreferencePair]
    responses: Sequence[Response]  # As they were scored.
    verdicts: Verdicts
    model_scores: np.ndarray | None = None  # Raw.

    @classmethod
    def gather(cls, reward: Reward, pairs: Sequence[PreferencePair], label: str) -> "Evidence":
        size = _PAIRS_A_CALL["remote" if reward.judge.is_remote else "local"]
        responses = [r for pair in pairs for r in (pair.chosen_response, pair.rejected_response)]
        starts = range(0, len(responses), 2 * size)
        parts = [
            reward.observe(responses[start : start + 2 * size])
            for start in progress(starts, label, len(starts))
        ]
        verdicts = Verdicts.stacked(reward.rules.rules, [verdicts for verdicts, _ in parts])
        _require_most(verdicts)
        scores = [raw for _, raw in parts if raw is not None]
        return cls(
            pairs, reward.as_scored(responses), verdicts, np.concatenate(scores) if scores else None
        )

    def for_rules(self, rules: Sequence[Rule]) -> "Evidence":
        return replace(self, verdicts=self.verdicts.for_rules(rules))

    @cached_property
    def prompts(self) -> np.ndarray:
        """A number for each pair's prompt. Pairs with one prompt are not independent."""
        return np.unique([digest(pair.prompt) for pair in self.pairs], return_inverse=True)[1]

    @cached_property
    def length_margins(self) -> np.ndarray:
        """How many more characters the chosen reply has. Words would miscount Chinese."""
        return margins(np.array([len(response.text) for response in self.responses], float))


def margins(rows: np.ndarray) -> np.ndarray:
    """From rows that alternate chosen and rejected, each pair's difference."""
    return rows[0::2] - rows[1::2]


def _require_most(verdicts: Verdicts) -> None:
    if not (failures := verdicts.failures):
        return
    summary = f"{failures.total()} of {verdicts.probabilities.size} verdicts are missing"
    summary += f". Most often: {failures.most_common(1)[0][0]}."
    if failures.total() > verdicts.probabilities.size / 2:
        raise AutoRuleError(f"{summary}\nFix the judge, and run the command again.")
    warn(summary)
