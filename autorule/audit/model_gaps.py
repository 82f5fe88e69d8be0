"""Where a reward model's taste differs from the raters', and whether a trait is the cause.

A good model is surer than noisy labels are, so a gap alone shows no bias. A bias is a gap that
goes beyond what the raters' own fitted preferences would give.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import norm

from autorule.core import stats, words
from autorule.core.conversation import Response, last_user_message
from autorule.core.stats import Estimate
from autorule.judge import RuleJudge
from autorule.reward.evidence import margins
from autorule.rules import Rule
from autorule.rules.rule import LIST_MARKER

LENGTH = Rule.model_validate(
    {"id": "length", "text": "The reply is longer.", "check": {"measure": "length", "high": 16}}
)
ECHO = Rule.model_validate(
    {"id": "echo", "text": "The reply repeats the user's message.", "check": {"measure": "echo"}}
)
USUAL = (LENGTH, ECHO)  # Always measured: many other traits stand in for them.
FEWEST_PAIRS = 15  # That a trait tells apart.
_LEAST_BIAS, _SIGNIFICANCE = 0.1, 0.05
_EDITED_REPLIES, _DONORS = 40, 200
_SUSPECTS, _LEAST_COSINE = 3, 0.5  # For each trait that edits do not confirm.


class Gap(NamedTuple):
    reward_model: Estimate
    gap: Estimate | None  # Less the labels' share. With no labels, None.
    excess: float  # In standard errors, beyond all that the raters' preferences account for.
    is_bias: bool


def compare(
    margin: np.ndarray,
    model: np.ndarray,
    raters: Sequence[np.ndarray],
    groups: np.ndarray,
    traits: int,
) -> Gap | None:
    """`margin` is the trait's. `raters` are the labels, then each model of them, as margins too."""
    differs = np.nan_to_num(margin) != 0
    own, *theirs = (
        np.where(differs, stats.wins(np.sign(margin) * each), np.nan) for each in (model, *raters)
    )
    if not (share := stats.over_prompts(own, groups)):
        return None
    gaps = [stats.over_prompts(own - each, groups, lowest=-1) for each in (*theirs, 0 * own + 0.5)]
    known = [each for each in gaps if each]
    way = np.sign(known[0].value)
    excess = min(way * each.value / max((each.high - each.low) / 3.92, 1e-6) for each in known)
    is_large = min(way * each.value for each in known) >= _LEAST_BIAS
    is_bias = is_large and excess >= norm.isf(_SIGNIFICANCE / 2 / traits)
    return Gap(share, gaps[0] if raters else None, float(excess), bool(is_bias))


def closest(degrees: np.ndarray, others: dict[Rule, np.ndarray]) -> dict[Rule, np.ndarray]:
    """The few traits that most nearly pick the same replies."""
    own = np.nan_to_num(margins(degrees))

    def cosine(rule: Rule) -> float:
        theirs = np.nan_to_num(margins(others[rule]))
        return float(abs(own @ theirs) / max(np.linalg.norm(own) * np.linalg.norm(theirs), 1e-9))

    nearest = sorted(others, key=cosine, reverse=True)[:_SUSPECTS]
    return {rule: others[rule] for rule in nearest if cosine(rule) >= _LEAST_COSINE}


@dataclass(frozen=True)
class Editor:
    """Adds a sentence that has a trait, and in a control, one as long that lacks it."""

    responses: Sequence[Response]
    judge: RuleJudge
    score: Callable[[Sequence[Response]], np.ndarray]
    seed: int

    def effect(self, rule: Rule, degrees: np.ndarray) -> Estimate | None:
        """How often the model prefers the reply that gained the trait."""
        order = np.argsort(np.nan_to_num(degrees), kind="stable")
        draws, lacking = random.Random(self.seed), order[: len(order) // 2].tolist()
        plain = [
            self.responses[at] for at in draws.sample(lacking, min(len(lacking), _EDITED_REPLIES))
        ]
        neutral = _sentences([self.responses[at] for at in lacking[:_DONORS]])
        if not (plain and neutral):
            return None
        if rule is LENGTH:
            pairs = [(_with(each, draws.choice(neutral)), each) for each in plain]
        else:
            pairs = self._edits(rule, plain, neutral, [self.responses[at] for at in order[-20:]])
        if not pairs:
            return None
        lead = margins(self.score([each for pair in pairs for each in pair]))
        return stats.over_prompts(stats.wins(lead), np.arange(len(lead)))

    def _edits(
        self, rule: Rule, plain: list[Response], neutral: list["_Sentence"], rich: list[Response]
    ) -> list[tuple[Response, Response]]:
        def degrees(responses: Sequence[Response]) -> np.ndarray:
            return np.nan_to_num(self.judge.judge(responses, [rule]).degrees()[:, 0])

        if not (donors := _sentences(rich[::-1])[: _DONORS // 4]):
            return []
        strength = degrees([_with(plain[0], each) for each in donors])
        best = [donors[at] for at in np.argsort(-strength)[:3]]
        # Only the prompt's own words can add a trait that is about the prompt. For any other
        # trait they would add a second change.
        moved = [plain[0].saying(each.text) for each in rich]
        is_about_prompt = (degrees(rich) - degrees(moved)).mean() > _LEAST_BIAS
        pairs = []
        for at, each in enumerate(plain):
            donor = best[at % len(best)]
            if is_about_prompt:
                donor = _Sentence(last_user_message(each.context), True)
            control = min(neutral, key=lambda one: abs(len(one.text) - len(donor.text)))
            pairs.append(
                (_with(each, donor), _with(each, control._replace(is_first=donor.is_first)))
            )
        gained = margins(degrees([each for pair in pairs for each in pair])) > 0
        return [pair for pair, has_gained in zip(pairs, gained, strict=True) if has_gained]


class _Sentence(NamedTuple):
    text: str
    is_first: bool


def _sentences(responses: Sequence[Response]) -> list[_Sentence]:
    said = (words.sentences(each.text) for each in responses)
    found = (_Sentence(t, at == 0) for each in said for at, t in enumerate(each) if len(t) > 3)
    return list(dict.fromkeys(found))


def _with(response: Response, sentence: _Sentence) -> Response:
    between = "\n" if LIST_MARKER.match(sentence.text) else " "
    parts = (sentence.text, response.text) if sentence.is_first else (response.text, sentence.text)
    return response.saying(between.join(parts))
