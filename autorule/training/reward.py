"""The reward as our own GRPO run calls it: patient in an outage, and in step on every rank."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object

from autorule.core.chat import ChatEncoder, Response
from autorule.core.errors import AutoRuleError
from autorule.core.logs import logger
from autorule.judge import Verdicts
from autorule.reward import RuleReward, Scores
from autorule.reward.formula import Lengths, Rollouts
from autorule.reward.reward import DeadBatches, to_rollouts
from autorule.rules import Rule
from autorule.rules.checks import Check
from autorule.training import hacking
from autorule.training.checkpoints import Checkpoints
from autorule.training.recheck import Recheck
from autorule.training.validation import Sampler

_LONGEST_PAUSE_SECONDS = 15
_NEARLY_ALL = 0.95
_PROBE_PROMPT = ({"role": "user", "content": "Are you there?"},)

# TRL would print the whole prompt and reply of a row that has no reward. They are counted here.
logging.getLogger("trl.trainer.grpo_trainer").addFilter(
    lambda record: "returned None" not in record.getMessage()
)


def _always(rules: Sequence[Rule]) -> tuple[Rule, ...]:
    """The judge's questions, where a probe's prompt would switch them off."""
    return tuple(r.unconditional if isinstance(r.when, Check) else r for r in rules)


@dataclass(frozen=True)
class _Slice:
    """One rank's share of a rollout."""

    responses: Sequence[Response]
    observed: tuple[Verdicts, np.ndarray | None] | None
    problem: str | None = None
    is_hopeless: bool = False  # Waiting cannot help, as with a refused key.


@dataclass(frozen=True)
class Goal:
    """Past it, GRPO scales up what noise is left in each group, and learns that."""

    score: float
    length_in: str

    def is_met(self, scores: Scores, rollouts: Rollouts, weights: list[float] | None) -> bool:
        """Without `weights`, the rare rivals in distinct groups would hide a settled policy."""
        is_good = (scores.rule_mean >= self.score) & scores.credited
        columns = [is_good, rollouts.measured_in(self.length_in)]
        good, length = np.average(columns, axis=1, weights=weights)
        return bool(good >= _NEARLY_ALL and length <= (rollouts.lengths.free or np.inf))


class TrainingReward:
    def __init__(
        self,
        reward: RuleReward,
        outage_seconds: float,
        checkpoints: Checkpoints,
        sampler: Sampler | None,
        encoder: ChatEncoder,
        lengths: Lengths,
        recheck: Recheck | None = None,
        goal: Goal | None = None,
    ) -> None:
        self._encoder, self._lengths, self._recheck = encoder, lengths, recheck
        self.__name__ = reward.__name__
        self._reward, self._outage_seconds = reward, outage_seconds
        self._checkpoints, self._sampler, self._goal = checkpoints, sampler, goal
        self._dead_batches = DeadBatches()

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        completion_ids: Sequence[Sequence[int]],
        log_metric: Callable[[str, float], None],
        sample: Sequence[int] | None = None,
        checklist: Sequence[str] | None = None,
        fluency: Sequence[float] = (),
        weight: Sequence[float] = (),
        **_: Any,
    ) -> list[float | None]:
        responses, readable = to_rollouts(prompts, completions, checklist)
        responses = list(map(self._encoder.with_think_tags, responses, completion_ids))
        if sample is not None and self._sampler:
            return self._sampler.score(sample, responses)
        if self._checkpoints.is_undoing:
            return [None] * len(responses)
        metrics = self._recheck(responses) if self._recheck else {}
        if not (slices := self._patiently(responses)):
            return [None] * len(responses)

        gathered = [response for each in slices for response in each.responses]
        everyones = self._reward.as_scored(gathered)
        rollouts = self._rollouts(gathered, [*map(len, completion_ids)], fluency)
        scores = self._combined(slices, rollouts)
        if dead := self._dead_batches.record(everyones, scores):
            self._checkpoints.abandon_step(
                f"Nothing was scored in {dead} rollouts in a row: {scores.failure}"
            )
            return [None] * len(responses)
        self._checkpoints.counts.update(scores.counts())
        if self._goal and self._goal.is_met(scores, rollouts, gather_object([*weight]) or None):
            logger.info(
                f"Stopping, as {_NEARLY_ALL:.0%} of replies now score {self._goal.score:g} or more "
                "(grpo.stop_at_score)."
            )
            self._checkpoints.stopped_by = "stop_at_score"
            self._checkpoints.abandon_step(None)  # One more update could spoil them unseen.
            return [None] * len(responses)
        metrics |= scores.metrics() | hacking.signs(everyones, self._reward.rules)
        for name, value in metrics.items():
            log_metric(name, value)
        start = sum(len(each.responses) for each in slices[: PartialState().process_index])
        rewards = scores.rewards()[start:]
        return [each if ok else None for each, ok in zip(rewards, readable, strict=False)]

    def _patiently(self, responses: Sequence[Response]) -> list[_Slice] | None:
        """Every rank's slice, or None on every rank. Ranks meet after each try, so none hangs."""
        patience, own = self._outage_seconds, self._observe(responses)
        start, pause = time.monotonic(), 1
        while True:
            has_waited = time.monotonic() - start >= patience
            reports = gather_object([(own, has_waited, self._checkpoints.asked_to_stop)])
            slices, waited, stops = zip(*reports, strict=True)
            if not (problems := [each.problem for each in slices if each.problem]):
                if pause > 1:
                    logger.info("Scoring works again.")
                return list(slices)
            if any(each.is_hopeless for each in slices):
                failure = next(str(each.problem) for each in slices if each.is_hopeless)
            elif any(stops):
                failure = max(stops)
            elif any(waited):
                failure = f"Scoring has been down for {patience:g} seconds: {problems[0]}"
            else:
                if pause == 1:
                    logger.info(
                        f"Scoring is down on {len(problems)} of {len(slices)} ranks: "
                        f"{problems[0]}\n"
                        f"All ranks wait up to {patience:g} seconds (grpo.outage_seconds)."
                    )
                time.sleep(min(pause, _LONGEST_PAUSE_SECONDS, patience))
                own, pause = self._observe(responses) if own.problem else own, pause * 2
                continue
            self._checkpoints.abandon_step(failure)
            return None

    def _observe(self, responses: Sequence[Response]) -> _Slice:
        reward = self._reward
        try:
            observed = reward.observe(responses)
            scores = reward.combine(*observed)
            if not scores.failure or self._answers_a_probe(responses):
                return _Slice(responses, observed)
            return _Slice(responses, None, scores.failure)
        except AutoRuleError as error:
            return _Slice(responses, None, str(error), is_hopeless=True)

    def _answers_a_probe(self, responses: Sequence[Response]) -> bool:
        """Tells an outage from replies that fail for reasons of their own. No cache holds this."""
        own = max((each.checklist for each in responses), key=len)
        probe = Response(_PROBE_PROMPT, f"Yes. It is {time.time_ns()}.", _always(own))  # type: ignore[arg-type]
        return (
            not self._reward.with_rules(_always(self._reward.rules.rules)).evaluate([probe]).failure
        )

    def _rollouts(
        self, responses: Sequence[Response], tokens: list[int], fluency: Sequence[float]
    ) -> Rollouts:
        """`responses` are of every rank, and `tokens` and `fluency` of this one."""
        rollouts = Rollouts.of(responses, gather_object(tokens), self._lengths)
        if fluency:
            rollouts = rollouts._replace(fluency=np.array(gather_object([*fluency])))
        return rollouts

    def _combined(self, slices: Sequence[_Slice], rollouts: Rollouts) -> Scores:
        verdicts, raw = zip(*(each.observed for each in slices if each.observed), strict=True)
        stacked = Verdicts.stacked(self._reward.rules.rules, verdicts)
        return self._reward.combine(
            stacked, None if raw[0] is None else np.concatenate(raw), rollouts
        )
