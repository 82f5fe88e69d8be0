"""The reward in our own GRPO run: patient in an outage, and in step on every rank.

A distilled judge is easy to fool, so the real one checks it while the policy trains against it.
"""

import logging
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object

from autorule.core.config import Config, DistillConfig
from autorule.core.conversation import Response
from autorule.core.errors import AutoRuleError
from autorule.core.logs import logger
from autorule.core.run import Run
from autorule.core.stats import share
from autorule.data import Splits
from autorule.judge import RuleJudge, Verdicts
from autorule.judge.loading import require_passed_check
from autorule.reward import RuleReward, Scores
from autorule.reward.adapter import Columns, Scored, TrlReward
from autorule.rules import Rule
from autorule.rules.checks import Check
from autorule.training import monitor
from autorule.training.loop import Checkpoints
from autorule.training.monitor import Sampler

CHECKLISTS, SAMPLES = "checklist", "sample"  # Columns of the trainer's data sets.

_LONGEST_PAUSE_SECONDS = 15
_PROBE_PROMPT = ({"role": "user", "content": "Are you there?"},)

# TRL would print the whole prompt and reply of a row that has no reward. They are counted here.
logging.getLogger("trl.trainer.grpo_trainer").addFilter(
    lambda record: "returned None" not in record.getMessage()
)

_WINDOW = 64  # Replies.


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


class TrainingReward(TrlReward):
    def __init__(self, config: Config, splits: Splits, run: Run, checkpoints: Checkpoints) -> None:
        super().__init__(config, splits=splits)
        self.checklist_column = CHECKLISTS if splits.checklist_inputs else None
        self.sampler: Sampler | None = None
        self.recheck: Recheck | None = None
        self._checkpoints = checkpoints
        self._lacks_length = bool(config.reward.relative_length) and not run.chosen_length.exists()
        if self._lacks_length and splits.has_pairs:
            self.form.store_length()
            self._lacks_length = False

    def require_working_judge(self, checklists: Iterable[Sequence[Rule]]) -> None:
        own = next((each for each in checklists if any(rule.needs_judge for rule in each)), None)
        for judge in (self.judge, self._judge_for(own)) if own else (self.judge,):
            require_passed_check(judge)

    def _score_rollout(self, responses: Sequence[Response], columns: Columns) -> Scored:
        if self._lacks_length:  # With no chosen replies, the starting policy's stand in.
            self.form.store_length(gather_object(list(responses)))
            self._lacks_length = False
        if self.sampler and SAMPLES in columns:
            return self.sampler.score(columns[SAMPLES], responses), {}
        unscored: Scored = [None] * len(responses), {}
        if self._checkpoints.is_undoing:
            return unscored
        metrics = self.recheck(responses) if self.recheck else {}
        if not (slices := self._patiently(responses)):
            return unscored

        everyones = [response for each in slices for response in each.responses]
        scores = self._combined(slices, everyones)
        if self._is_dead(everyones, scores):
            self._checkpoints.abandon_step(
                f"Nothing was scored in {self._dead_batches} rollouts in a row: {scores.failure}"
            )
            return unscored
        self._checkpoints.counts.update(scores.counts())
        scored = self.as_scored(everyones)
        metrics |= scores.metrics() | monitor.signs(scored, self.rules)
        metrics["reward/unanswered"] = float(np.mean([not each.text.strip() for each in scored]))
        start = sum(len(each.responses) for each in slices[: PartialState().process_index])
        return scores.rewards()[start : start + len(responses)], metrics

    def _patiently(self, responses: Sequence[Response]) -> list[_Slice] | None:
        """Every rank's slice, or None on every rank. Ranks meet after each try, so none hangs."""
        patience, own = self._config.grpo.outage_seconds, self._observe(responses)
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
        try:
            observed = self.observe(responses)
            scores = self.combine(*observed)
            if not scores.failure or self._answers_a_probe(responses):
                return _Slice(responses, observed)
            return _Slice(responses, None, scores.failure)
        except AutoRuleError as error:
            return _Slice(responses, None, str(error), is_hopeless=True)

    def _answers_a_probe(self, responses: Sequence[Response]) -> bool:
        """Tells an outage from replies that fail for reasons of their own. No cache holds this."""
        own = max((each.checklist for each in responses), key=len)
        probe = Response(_PROBE_PROMPT, f"Yes. It is {time.time_ns()}.", _always(own))  # type: ignore[arg-type]
        return not self.with_rules(_always(self.rules.rules)).evaluate([probe]).failure

    def _combined(self, slices: Sequence[_Slice], responses: Sequence[Response]) -> Scores:
        verdicts, raw = zip(*(each.observed for each in slices if each.observed), strict=True)
        return self.combine(
            Verdicts.stacked(self.rules.rules, verdicts),
            None if raw[0] is None else np.concatenate(raw),
            self.form.measure(responses),
        )


class Recheck:
    """Gives `reward` the small judge, and takes it away for good once it fails on any rule.

    Each rule is watched alone: a policy that games one of 25 would hardly move their mean.
    """

    def __init__(
        self, reward: RuleReward, small: RuleJudge, settings: DistillConfig, state: dict[str, Any]
    ) -> None:
        """`state` is saved with each checkpoint."""
        self._reward, self._real, self._small = reward, reward.judge, small
        self._settings, self._state = settings, state
        self._rules = [rule.unconditional for rule in reward.rules.rules if rule.check is None]
        self._has_warned = False
        if not state.get("handed_back"):
            reward.judge = small

    def __call__(self, responses: Sequence[Response]) -> dict[str, float]:
        """To be called on every rank, before a rollout is scored. Returns metrics."""
        metrics = {}
        if self._reward.judge is self._small and self._settings.recheck:
            start = time.perf_counter()
            own = self._compare(responses)
            self._reward.judge_seconds += time.perf_counter() - start
            rows = gather_object(own)
            if same := [each for row in rows for each in row.values()]:
                metrics["judge/agreement"] = float(np.mean(same))
            elif rows and not self._has_warned:
                self._has_warned = True
                logger.warning("the real judge gave no verdict, so the small one went unchecked.")
            window = max(_WINDOW, len(rows))
            self._state["recent"] = (self._state.get("recent", []) + rows)[-window:]
            self._hand_back_if_fooled()
        return {**metrics, "judge/distilled": float(self._reward.judge is self._small)}

    def _compare(self, responses: Sequence[Response]) -> list[dict[str, int]]:
        """For a few replies, by rule id: do both judges give the same verdict?"""
        count = math.ceil(self._settings.recheck / PartialState().num_processes)
        spoken = [each for each in self._reward.as_scored(responses) if each.text.strip()]
        sample = spoken[:: max(1, len(spoken) // count)][:count]
        try:
            real, small = (j.judge(sample, self._rules).passed for j in (self._real, self._small))
        except AutoRuleError:  # The other ranks are waiting for this one.
            return [{} for _ in sample]
        return [
            {self._rules[at].id: int(gaps[at] == 0) for at in np.flatnonzero(~np.isnan(gaps))}
            for gaps in real - small
        ]

    def _hand_back_if_fooled(self) -> None:
        for rule in self._rules:
            same = [row[rule.id] for row in self._state["recent"] if rule.id in row]
            if same and (agreement := share(same)).high < self._settings.min_agreement:
                self._reward.judge, self._state["handed_back"] = self._real, True
                logger.info(
                    f'On "{rule.text}" the distilled judge gave the real one\'s verdict for '
                    f"{agreement} of the last {agreement.n} replies."
                )
                return
