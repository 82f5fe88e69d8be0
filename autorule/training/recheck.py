"""A small judge is easy to fool, so the real one checks it while the policy trains against it."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object

from autorule.core.chat import Response
from autorule.core.config import DistillConfig
from autorule.core.errors import AutoRuleError
from autorule.core.logs import logger
from autorule.core.stats import share
from autorule.judge import RuleJudge
from autorule.reward import RuleReward

_WINDOW = 64  # Replies.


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
