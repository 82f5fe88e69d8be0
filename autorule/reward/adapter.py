"""The one adapter for TRL. `train`, its monitor and users' own trainers all call it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autorule.core import migrations
from autorule.core.conversation import Response
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.logs import logger
from autorule.data import to_response
from autorule.reward.formula import Scores
from autorule.reward.reward import RuleReward, to_responses

Columns = Mapping[str, Any]
Scored = tuple[list[float | None], dict[str, float]]  # Rewards, and metrics.

_MAX_DEAD_BATCHES = 3


class TrlReward(RuleReward):
    """One combined function, since TRL counts a `None` beside a second reward as 0."""

    __name__ = "autorule"  # TRL names its metrics after this.
    _dead_batches = 0
    _has_warned = False

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        log_metric: Callable[[str, float], None] | None = None,
        *,
        completion_ids: Sequence[Sequence[int]] | None = None,
        trainer_state: Any = None,
        **columns: Any,
    ) -> list[float | None]:
        """A completion that cannot be read goes unscored, and does not end training."""
        empty = completions if isinstance(completions, str) else [""] * len(completions)
        blanks = to_responses(prompts, empty, self._checklists(columns))
        found = list(map(_read, blanks, completions))
        responses = [each or blank for each, blank in zip(found, blanks, strict=True)]
        if completion_ids is not None:
            if retired := self._config.retired:
                fix = "Remove those keys from the config, or set them to None in `overrides`."
                raise migrations.refusal(migrations.grpo_changes(retired, {}, True), fix)
            self.policy.adopt(getattr(log_metric, "__self__", None))  # TRL passes no trainer.
            raw = [each if isinstance(each, str) else None for each in prompts]
            responses = [
                self.policy.as_sampled(response, ids, trainer_state is not None, prompt)
                for response, ids, prompt in zip(responses, completion_ids, raw, strict=True)
            ]
        rewards, metrics = self._score_rollout(responses, columns)
        if log_metric:
            for name, value in metrics.items():
                log_metric(name, value)
        return [reward if each else None for reward, each in zip(rewards, found, strict=True)]

    def _score_rollout(self, responses: Sequence[Response], columns: Columns) -> Scored:
        """`train` overrides this alone, to wait out an outage in step with the other ranks."""
        scores = self.evaluate(responses)
        if self._is_dead(responses, scores):
            raise AutoRuleError(
                f"The judge failed on {self._dead_batches} batches in a row: {scores.failure}\n"
                "Fix the judge, and run the command again."
            )
        return scores.rewards(), scores.metrics()

    def _is_dead(self, responses: Sequence[Response], scores: Scores) -> bool:
        """True once too many batches in a row have come back with nothing to learn from."""
        # An empty reply can be scored without the judge, as can a vetoed one.
        judged = np.array([bool(each.text.strip()) for each in self.as_scored(responses)], bool)
        judged &= True if scores.vetoed is None else ~scores.vetoed
        is_empty = judged.any() and np.isnan(scores.reward[judged]).all()
        self._dead_batches = self._dead_batches + 1 if is_empty else 0
        return self._dead_batches >= _MAX_DEAD_BATCHES

    def _checklists(self, columns: Columns) -> Any:
        """Only a column that is named counts: `rules` may mean something else in a data set."""
        if (name := self.checklist_column) and name not in columns:
            raise UsageError(f"data.map names the column {name!r}, which the data set lacks.")
        if not name and "rules" in columns and not self._has_warned:
            self._has_warned = True
            logger.warning(
                'the column `rules` is not judged. To judge it, pass overrides={"data.map.rules": '
                '"rules"}.'
            )
        return columns[name] if name else None


def _read(blank: Response, completion: Any) -> Response | None:
    try:
        return to_response(blank.prompt, completion, "A rollout", blank.checklist)
    except UsageError as error:
        logger.warning(f"{error} It is left out.")
        return None
