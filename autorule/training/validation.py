"""Every few steps, sample on validation prompts, save the replies, and perhaps stop early."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from transformers import TrainerCallback

from autorule.core.chat import Response
from autorule.core.config import MonitorConfig
from autorule.core.errors import AutoRuleError
from autorule.core.files import write_jsonl
from autorule.core.logs import logger
from autorule.reward import RuleReward
from autorule.training.checkpoints import Checkpoints

SCORE = "eval_monitor/score"


def trainer_settings(monitor: MonitorConfig) -> dict[str, Any]:
    """The trainer's own evaluation does the sampling, so it works however the policy is sharded."""
    if not monitor.every:
        return {}
    settings = {"eval_strategy": "steps", "eval_steps": monitor.every, "num_generations_eval": 1}
    if not monitor.keep_best:
        return settings
    best = {"metric_for_best_model": SCORE, "greater_is_better": True, "save_total_limit": 3}
    return {**settings, **best, "load_best_model_at_end": True, "save_steps": monitor.every}


class Sampler(TrainerCallback):
    def __init__(
        self, reward: RuleReward, settings: MonitorConfig, folder: Path, checkpoints: Checkpoints
    ) -> None:
        self._reward, self._settings, self._folder = reward, settings, folder
        self._checkpoints = checkpoints
        self._rows: dict[int, dict[str, Any]] = {}

    def score(self, numbers: Sequence[int], responses: Sequence[Response]) -> list[float | None]:
        """A failure here costs one sample, and never the run."""
        try:
            scores = self._reward.evaluate(responses)
            rows, rewards = scores.rows(), scores.rewards()
        except AutoRuleError as error:
            logger.warning(f"a sample could not be scored. {error}")
            rows, rewards = [{"score": None}] * len(responses), [None] * len(responses)
        for number, response, row, reward in zip(numbers, responses, rows, rewards, strict=True):
            text = {"prompt": response.prompt, "response": response.text}
            self._rows.setdefault(number, {**text, **row, "reward": reward})
        return rewards

    def on_log(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        """Runs before every other logger, to add the score over all ranks and batches."""
        if "eval_runtime" not in details["logs"]:
            return
        # Ranks repeat a few prompts to fill their last batch.
        rows = [row for _, row in sorted(dict(gather_object(list(self._rows.items()))).items())]
        self._rows = {}
        rewards = [row["reward"] for row in rows if row["reward"] is not None]
        # A mean over a lucky few must not become the best.
        self._score = float(np.mean(rewards)) if 2 * len(rewards) > len(rows) else None
        if self._score is not None:
            details["logs"][SCORE] = state.log_history[-1][SCORE] = self._score
        if state.is_world_process_zero:
            write_jsonl(self._folder / f"step-{state.global_step}.jsonl", rows)

    def on_evaluate(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        details["metrics"][SCORE] = -math.inf if self._score is None else self._score
        scores = [row[SCORE] for row in state.log_history if SCORE in row]
        patience = self._settings.patience
        if patience and scores and len(scores) - 1 - int(np.argmax(scores)) >= patience:
            logger.info(
                f"Stopping at step {state.global_step}: {patience} samples did not beat the best."
            )
            self._checkpoints.stopped_by = "monitor.patience"
            control.should_training_stop = control.should_save = True
