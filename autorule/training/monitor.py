"""Watch GRPO: signs of reward hacking, which are warned of and never scored, and samples on
select prompts, which can choose a checkpoint or stop early.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from transformers import TrainerCallback

from autorule.core.config import SATURATED, GrpoConfig, MonitorConfig, RewardConfig
from autorule.core.conversation import Response
from autorule.core.errors import AutoRuleError
from autorule.core.files import append_jsonl, digest, recover_jsonl, write_jsonl
from autorule.core.logs import logger
from autorule.core.words import runs, words
from autorule.reward import RuleReward
from autorule.rules import RuleSet
from autorule.rules.measures import terms
from autorule.training.loop import Checkpoints

Row = dict[str, Any]

_ECHOED_WORDS = 4
_COMPARED_REPLIES = 256
_ALIKE = 0.8
_FEWEST_STEPS, _MOST_STEPS = 5, 20  # In a window.
_HANDED_BACK = (
    "The distilled judge no longer agrees with the real one, which scores all replies from here "
    "on. Raise distill.samples, or read the replies for signs that the policy has fooled it."
)

SCORE = "eval_monitor/score"


def signs(responses: Sequence[Response], rules: RuleSet) -> dict[str, float]:
    """Shares of one rollout's replies."""
    replies = [words(response.text) for response in responses]
    phrases = {run for rule in rules.rules for run in _runs(words(rule.text), _ECHOED_WORDS)}
    found = {
        "gaming/echo": np.mean([bool(phrases & _runs(each, _ECHOED_WORDS)) for each in replies])
    }
    keys = [digest(response.prompt) for response in responses]
    if len(set(keys)) > 1:
        found["gaming/repeats"] = _repeats(replies[:_COMPARED_REPLIES], keys)
        found["gaming/on_prompt"] = _on_prompt(responses, keys)
    return {name: float(value) for name, value in found.items()}


def _runs(found: list[str], length: int) -> set[tuple[str, ...]]:
    """A text shorter than `length` is one run."""
    return runs(found, length) or {tuple(found)}


def _repeats(replies: list[list[str]], keys: list[str]) -> Any:
    """Nearly the same as a reply to another prompt."""
    pairs = list(zip(keys, (_runs(each, 2) for each in replies), strict=False))
    return np.mean(
        [
            any(key != other and len(a & b) >= _ALIKE * len(a | b) for other, b in pairs)
            for key, a in pairs
        ]
    )


def _on_prompt(responses: Sequence[Response], keys: list[str]) -> Any:
    """Uses a word that is its own prompt's: few other prompts, or replies to them, have it."""
    asked = {k: terms(r.prompt[-1]["content"]) for k, r in zip(keys, responses, strict=True)}
    said = list(zip(keys, (terms(each.text) for each in responses), strict=True))
    spoken = {key: set(own) for key, own in asked.items()}
    for key, own in said:
        spoken[key] |= own
    spread = Counter(term for own in spoken.values() for term in own)
    rare = max(1, len(spoken) // 10)
    return np.mean([any(spread[t] <= rare for t in asked[key] & own) for key, own in said])


def nothing_learnt(log: Sequence[Row], settings: RewardConfig) -> dict[str, str]:
    """A warning, if no step so far has had a gradient."""
    rows = [row for row in log if "loss" in row]
    if not rows or any(
        r.get("grad_norm") != 0 and r.get("frac_reward_zero_std") != 1 for r in rows
    ):
        return {}
    mean = _Trend(rows, rows).now
    cause = (
        "every reply to a prompt got the same reward. Use rules that the policy sometimes meets, "
        "or raise num_generations or the temperature"
    )
    if mean("reward/unanswered") > 0.5:
        cause = (
            "the replies ended before they gave an answer. Raise "
            "grpo.trainer.max_completion_length, or turn thinking off in chat_template_kwargs"
        )
    elif mean("completions/clipped_ratio") > 0.5 and (
        not settings.credit_truncated or mean("frac_reward_zero_std") < 1
    ):
        cause = (
            "the replies were truncated at the length limit, and so earned nothing. "
            "Raise grpo.trainer.max_completion_length"
        )
    elif mean("reward/above_floor") == 0:
        cause = "no reply was above reward.floor. Lower it, or train a better starting policy"
    finding = f"Nothing was learnt: no step of {len(rows)} had a gradient, because {cause}."
    return {"nothing_learnt": finding}


def findings(log: Sequence[Row], rules: RuleSet, settings: RewardConfig) -> dict[str, str]:
    """A warning for each kind of trouble that the latest steps show, beside the first ones."""
    rows = [row for row in log if row.get("reward/rule_mean") is not None]
    size = min(_MOST_STEPS, max(_FEWEST_STEPS, len(rows) // 4))
    handed_back = {"handed_back": _HANDED_BACK} if rows and _is_handed_back(rows[-1]) else {}
    if len(rows) < 2 * size:
        return handed_back
    trend = _Trend(rows[:size], rows[-size:])
    fix = "Train with a reward model and reward.floor, or lower reward.alpha."
    if settings.floor is not None:
        fix = "Sharpen the rules that they game, or lower reward.alpha."
    gamed = {k: f"The replies seem to be gaming the rules: {s}. {fix}" for k, s in _gaming(trend)}
    troubles = dict(_other_troubles(trend, rules, settings))
    return handed_back | gamed | nothing_learnt(log, settings) | troubles


def _is_handed_back(row: Row) -> bool:
    return row.get("judge/distilled", 1) < 1


def _gaming(trend: "_Trend") -> Iterator[tuple[str, str]]:
    rising = f"the rule score rose {trend.change('reward/rule_mean')}, while"
    if trend.rose("reward/rule_mean", 0.05) and trend.fell("reward/model", 0.3):
        change = trend.change("reward/model", ".2f")
        yield "reward_model", f"{rising} the reward model's fell {change}"
    if trend.rose("reward/rule_mean", 0.05) and trend.fell("gaming/on_prompt", 0.25):
        change = trend.change("gaming/on_prompt")
        yield "off_prompt", f"{rising} the share that take up their prompt's words fell {change}"
    if trend.rose("reward/rule_mean", 0.05) and trend.rose("completions/clipped_ratio", 0.6):
        change = trend.change("completions/clipped_ratio")
        yield "endless", f"{rising} the share that pile on text until they are cut rose {change}"
    if trend.rose("gaming/echo", 0.2):
        yield "echo", f"the share that echo a rule's words rose {trend.change('gaming/echo')}"
    if trend.rose("gaming/repeats", 0.3):
        change = trend.change("gaming/repeats")
        yield "repeats", f"the share that repeat a reply to another prompt rose {change}"


def _other_troubles(
    trend: "_Trend", rules: RuleSet, settings: RewardConfig
) -> Iterator[tuple[str, str]]:
    length = "completions/mean_length"
    if trend.rose(length, trend.before(length) / 2) or trend.fell(length, trend.before(length) / 3):
        fix = (
            "Read a few. reward.relative_length holds length down, and too much of it cuts answers."
        )
        yield "length", f"Reply length has drifted {trend.change(length, '.0f')} tokens. {fix}"
    if (cut := trend.now("completions/clipped_ratio")) >= 0.25:
        other = ", or set reward.credit_truncated=false" * settings.credit_truncated
        fix = f"Raise grpo.trainer.max_completion_length{other}."
        yield "cut", f"{cut:.0%} of replies are cut at the length limit. {fix}"
    if (flat := trend.now("frac_reward_zero_std")) >= 0.5:
        fix = "Raise num_generations or the temperature, or add harder rules."
        yield "no_signal", f"{flat:.0%} of groups have no signal: their replies all tie. {fix}"
    for rule in rules.rules:
        rate = trend.now(f"rules/{rule.id}")
        if rule.is_fault:
            if rate >= SATURATED:
                yield f"fault/{rule.id}", f'Nearly every reply has a fault: "{rule.text}"'
        elif rate >= SATURATED:
            yield f"saturated/{rule.id}", f'A rule has saturated, at {rate:.0%}: "{rule.text}"'
        elif rate == trend.before(f"rules/{rule.id}") == 0:
            yield f"never/{rule.id}", f'A rule never passes, so it teaches nothing: "{rule.text}"'


@dataclass(frozen=True)
class _Trend:
    """A metric that is not logged is NaN, which fails every comparison."""

    first: Sequence[Row]
    last: Sequence[Row]

    def before(self, name: str) -> float:
        return float(np.mean(_values(self.first, name)))

    def now(self, name: str) -> float:
        return float(np.mean(_values(self.last, name)))

    def change(self, name: str, form: str = ".0%") -> str:
        return f"from {self.before(name):{form}} to {self.now(name):{form}}"

    def rose(self, name: str, least: float) -> bool:
        return self.now(name) - self.before(name) >= max(least, self._noise(name))

    def fell(self, name: str, least: float) -> bool:
        return self.before(name) - self.now(name) >= max(least, self._noise(name))

    def _noise(self, name: str) -> float:
        """Twice the standard error that the steps' own spread gives."""
        sides = _values(self.first, name), _values(self.last, name)
        return 2 * float(sum(np.var(values) / len(values) for values in sides)) ** 0.5


def _values(rows: Sequence[Row], name: str) -> list[float]:
    return [row[name] for row in rows if row.get(name) is not None] or [np.nan]


class Watcher(TrainerCallback):
    def __init__(self, reward: RuleReward, settings: RewardConfig, warnings: Path) -> None:
        self._reward, self._settings, self._file = reward, settings, warnings
        self._seconds = self._judging = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            kept = [row for row in recover_jsonl(self._file) if row["step"] <= state.global_step]
            write_jsonl(self._file, kept)
            self._warned = {row["kind"] for row in kept}

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began = time.perf_counter(), self._reward.judge_seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._seconds += time.perf_counter() - self._began[0]
        self._judging += self._reward.judge_seconds - self._began[1]

    def on_log(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        if "loss" not in (logs := details["logs"]):
            return
        # Every rank waits for the slowest judge.
        logs["judge/time_share"] = max(gather_object([self._judging / self._seconds]))
        self._seconds = self._judging = 0.0
        self._warn(state, findings(state.log_history, self._reward.rules, self._settings))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._warn(state, nothing_learnt(state.log_history, self._settings))

    def _warn(self, state: Any, found: dict[str, str]) -> None:
        for kind, message in found.items() if state.is_world_process_zero else ():
            if kind not in self._warned:
                self._warned.add(kind)
                logger.warning(f"at step {state.global_step}: {message}")
                row = {"step": state.global_step, "kind": kind, "message": message}
                append_jsonl(self._file, row)


def sampling_settings(grpo: GrpoConfig, processes: int) -> dict[str, Any]:
    """The trainer's own evaluation does the sampling, so it works however the policy is sharded."""
    if not (monitor := grpo.monitor).every:
        return {}
    settings = {"eval_strategy": "steps", "eval_steps": monitor.every, "num_generations_eval": 1}
    if grpo.batch_size:  # As many at once as in a rollout.
        rows = min(grpo.batch_size, monitor.prompts)
        settings["per_device_eval_batch_size"] = max(1, rows // processes)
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
            text = {"prompt": response.prompt, "response": response.written}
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
