"""Race judged candidates on growing samples, sharpen their wording, and get a second opinion."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import rankdata

from autorule.core import words
from autorule.core.conversation import Response
from autorule.core.logs import check_failures, logger
from autorule.judge import RuleJudge
from autorule.llm import dry_run
from autorule.rules.ruleset import DroppedRule
from autorule.selection.candidates import Candidate
from autorule.selection.preference_model import Model
from autorule.selection.stepwise import dropped

# The share of the judged replies that each round reads, and the share of the field that goes on.
ROUNDS = ((1 / 10, 0.5), (1 / 5, 0.3), (2 / 5, 0.22), (1, 0.22))
_FEWEST_PAIRS = 40  # In a round.
_FEWEST_RUNNERS = 3
_REWORDED_IN_ROUND = 1
_WORDS_OF_A_QUESTION = 15  # What a call costs beside its reply.
_RAREST = 0.02
_SECOND_SAMPLE = 30  # Replies of each verdict.
LEAST_AGREEMENT = 0.7

Reword = Callable[[Sequence[Candidate]], None]  # Fills in `wordings`.


def pairs_within(responses: Sequence[Response], budget: float) -> int:
    """How many of the first pairs have replies of this many words. A reply counts once."""
    seen, total = set(), 0
    for at, response in enumerate(responses):
        if (key := (response.text, repr(response.prompt))) not in seen:
            seen.add(key)
            if (total := total + cost_of(response)) > budget:
                return at // 2
    return len(responses) // 2


def cost_of(response: Response) -> int:
    return words.count(response.text) + _WORDS_OF_A_QUESTION


@dataclass
class Race:
    """`responses` alternate chosen and rejected, and only the first `pairs` are ever judged."""

    judge: RuleJudge
    responses: Sequence[Response]
    pairs: int
    reword: Reword | None = None
    dropped: list[DroppedRule] = field(default_factory=list)
    tried: int = 0  # The wordings that had a chance.

    def run(self, runners: Sequence[Candidate], length: Model, so_far: Model) -> list[Candidate]:
        """The finishers, judged on every pair. `so_far` holds the rules that they must add to."""
        size, runners = len(runners), list(runners)
        self.tried += 3 * size
        distinct = {(r.text, repr(r.prompt)): r for r in self.responses[: 2 * self.pairs]}
        cost = sum(map(cost_of, distinct.values()))
        for number, (share, going_on) in enumerate(ROUNDS):
            count = min(self.pairs, max(_FEWEST_PAIRS, pairs_within(self.responses, share * cost)))
            self.read(runners, count, f"race, round {number + 1}")

            def promise(each: Candidate, count: int = count) -> float:
                return self._promise(each, length, so_far, count) if _is_seen(each) else 0

            places = max(_FEWEST_RUNNERS, math.ceil(going_on * size))
            ranked = sorted(runners, key=lambda each: -promise(each))
            runners = [each for each in ranked if _is_seen(each)][:places]
            self.dropped += [_lost(each, count) for each in ranked if not _is_among(each, runners)]
            if number == _REWORDED_IN_ROUND:
                leaders = max(_FEWEST_RUNNERS, math.ceil(ROUNDS[-1][1] * size))
                runners[:leaders] = self._sharpest(runners[:leaders], count, promise)
        return runners

    def read(self, candidates: Sequence[Candidate], count: int, label: str) -> None:
        """Ask about those of the first `count` pairs that each has not yet seen."""
        for each in candidates:
            each.raw = each.raw if each.raw.size else np.full(len(self.responses), np.nan)
        start = min((each.judged for each in candidates), default=count)
        if start >= count:
            return
        logger.info(f"Judging {len(candidates)} rules on {count:,} pairs ({label}).")
        rules, responses = [each.rule for each in candidates], self.responses[2 * start : 2 * count]
        with dry_run.step(label):
            verdicts = self.judge.judge_with_progress(responses, rules)
        # A rule that this judge cannot take at all is dropped, and is no sign of an outage.
        taken = [rule for at, rule in enumerate(rules) if not verdicts.missing[:, at].all()]
        failures = verdicts.for_rules(taken or rules).failures
        check_failures(failures, verdicts.passed.size, "verdicts are missing", "Fix the judge")
        for each, column in zip(candidates, verdicts.probabilities.T, strict=True):
            each.raw[2 * start : 2 * count], each.judged = column, count

    def _sharpest(
        self, leaders: Sequence[Candidate], count: int, promise: Callable[[Candidate], float]
    ) -> list[Candidate]:
        if self.reword:
            self.reword([each for each in leaders if not each.wordings])
        others = [[each.worded(text) for text in each.wordings[:2]] for each in leaders]
        self.read([each for group in others for each in group], count, "other wordings")
        return [max([own, *more], key=promise) for own, more in zip(leaders, others, strict=True)]

    @staticmethod
    def _promise(candidate: Candidate, length: Model, so_far: Model, count: int) -> float:
        """A strong rule may replace several weaker ones, so what it explains alone counts too."""
        rows, margins = np.arange(count), candidate.margins()[:count, None]
        alone, added = (abs(m.on(rows).test(margins).scores[0]) for m in (length, so_far))
        return float(max(added, alone / 2))


def _is_among(candidate: Candidate, others: Sequence[Candidate]) -> bool:
    return any(candidate is each for each in others)


def _true_share(candidate: Candidate) -> float:
    known = candidate.raw[~np.isnan(candidate.raw)]
    return float(np.mean(known > 0.5)) if known.size else 0


def _is_seen(candidate: Candidate) -> bool:
    """The log-odds of a statement that is never true can predict, but not by what it says."""
    return bool(dry_run.current()) or _RAREST <= _true_share(candidate) <= 1 - _RAREST


def _lost(candidate: Candidate, count: int) -> DroppedRule:
    if np.isnan(candidate.raw).all():
        return dropped(candidate.rule, "unjudged", "the judge gave no verdict on it")
    if _is_seen(candidate):
        return dropped(candidate.rule, "outraced", f"others showed more promise on {count:,} pairs")
    share = _true_share(candidate)
    detail = f"the judge finds it true of {share:.0%} of replies"
    return dropped(candidate.rule, "saturated" if share > 0.5 else "not seen", detail)


def second_opinion(
    judge: RuleJudge, candidate: Candidate, responses: Sequence[Response], seed: int
) -> tuple[float | None, bool]:
    """How well it ranks replies that the first judge passes above those that it fails, as an AUC;
    and whether it finds the rule true of some and false of others.
    """
    rng = np.random.default_rng(seed)
    distinct = np.zeros(len(responses), bool)
    distinct[list({each.text: at for at, each in enumerate(responses)}.values())] = True
    true, false = (
        rng.permutation(np.flatnonzero(side & distinct & ~np.isnan(candidate.raw)))[:_SECOND_SAMPLE]
        for side in (candidate.raw > 0.5, candidate.raw <= 0.5)
    )
    sample = [responses[at] for at in (*true, *false)]
    with dry_run.step("second judge"):
        found = judge.judge(sample, [candidate.rule.unconditional.unfitted]).probabilities[:, 0]
    known = ~np.isnan(found)
    is_true = (np.arange(len(found)) < len(true))[known]
    if is_true.all() or not is_true.any():
        return None, False
    ranks = rankdata(found[known])
    auc = (ranks[is_true].mean() - (is_true.sum() + 1) / 2) / (~is_true).sum()
    return round(float(auc), 2), len(set(found[known] > 0.5)) > 1
