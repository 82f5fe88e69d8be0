"""The best of several replies to a prompt, and preference pairs of the best and the worst."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import numpy as np

from autorule.core.chat import Response
from autorule.data.columns import Row, beside
from autorule.data.export import TRL_COLUMNS
from autorule.data.replies import Candidates
from autorule.reward import RuleReward


@dataclass(frozen=True)
class Ranked:
    candidates: Candidates
    scores: list[float | None]

    @property
    def order(self) -> list[int]:
        """Of those with a score, the best first. Equals keep their order."""
        known = [(-score, at) for at, score in enumerate(self.scores) if score is not None]
        return [at for _, at in sorted(known)]

    def row(self) -> Row:
        best = next(iter(self.order), None)
        return beside(self.candidates.row, {"scores": self.scores, "best": best})

    def pair(self, min_margin: float, as_text: bool) -> Row | None:
        known = [score for score in self.scores if score is not None]
        margin = round(max(known) - min(known), 9) if known else 0
        if not margin or margin < min_margin:
            return None
        chosen, rejected = (self.candidates.responses[self.order[at]] for at in (0, -1))
        pair = _as_columns(chosen, rejected, as_text) | {"margin": margin}
        return beside(self.candidates.own, pair, TRL_COLUMNS)


def rank(reward: RuleReward, rows: Sequence[Candidates]) -> Iterator[Ranked]:
    """By the rules' score, or by the whole reward where there is a reward model."""
    groups = reward.evaluate_groups([[*row.responses.values()] for row in rows], "rank")
    for (scores, place), row in zip(groups, rows, strict=True):
        values = (scores.reward if reward.model else scores.rule_mean)[place]
        known = {
            at: round(float(v), 9)
            for at, v in zip(row.responses, values, strict=True)
            if not np.isnan(v)
        }
        yield Ranked(row, [known.get(at) for at in range(row.places)])


def _as_columns(chosen: Response, rejected: Response, as_text: bool) -> Row:
    if as_text:
        return {
            "prompt": chosen.prompt[0]["content"],
            "chosen": chosen.text,
            "rejected": rejected.text,
        }
    # A reply may have turns of its own before its last, such as a tool's.
    shared = sum(takewhile(bool, map(eq, chosen.prompt, rejected.prompt)))
    return {
        "prompt": chosen.prompt[:shared],
        "chosen": chosen.messages[shared:],
        "rejected": rejected.messages[shared:],
    }
