"""reward = standardised reward-model score + alpha * mean(verdicts) + beta."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from autorule.core.chat import Response, as_scored
from autorule.core.config import Config, RewardConfig
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import digest
from autorule.core.logs import warn
from autorule.core.models import Pretrained
from autorule.core.run import Recipe, Run
from autorule.data import load_splits, to_response
from autorule.judge import RuleJudge, Verdicts, judge_identity, judge_settings, open_judge
from autorule.pipeline.settings import load_config
from autorule.reward.calibration import Calibration, Scorer
from autorule.reward.formula import Scores, rule_mean
from autorule.rules import Rule, RuleSet

_MAX_DEAD_BATCHES = 3


class DeadBatches:
    """Stops a trainer that would otherwise run on with nothing to learn."""

    def __init__(self) -> None:
        self._in_a_row = 0

    def record(self, responses: Sequence[Response], scores: Scores) -> int:
        """How many in a row came back with nothing, once that is too many. Until then, 0."""
        # An empty reply is scored without the judge, so it proves nothing.
        judged = np.array([bool(response.text.strip()) for response in responses], dtype=bool)
        is_dead = judged.any() and np.isnan(scores.reward[judged]).all()
        self._in_a_row = self._in_a_row + 1 if is_dead else 0
        return self._in_a_row if self._in_a_row >= _MAX_DEAD_BATCHES else 0


class Reward:
    """Rules, a judge and perhaps a reward model. An instance is a TRL reward function."""

    def __init__(
        self,
        rules: RuleSet,
        judge: RuleJudge,
        settings: RewardConfig,
        model: Scorer | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.__name__ = "autorule"  # TRL names its metrics after this.
        self.rules, self.judge, self.model = rules, judge, model
        self.judge_seconds = 0.0
        self._settings = settings
        self._calibration = calibration or Calibration()
        self._dead_batches = DeadBatches()
        self._floor = None
        if model and settings.floor is not None:
            self._floor = self._calibration.chosen_quantile(settings.floor)

    @classmethod
    def from_config(
        cls, config: Config | str | Path | None = None, overrides: Mapping[str, Any] | None = None
    ) -> "Reward":
        """The reward that a config describes. A run's `config.yaml` gives that run's reward."""
        if isinstance(config, Config):
            config = config.with_values(overrides or {})
        else:
            config = load_config(config, overrides or {})
        rules = named_rules(config)
        judge = open_judge(config, rules.rules)
        warn_if_fitted_elsewhere(rules, config)
        return cls(rules, judge, config.reward, *open_reward_model(config))

    def score(self, prompts: Sequence[Any], responses: Sequence[Any]) -> list[dict[str, Any]]:
        """Rows as `autorule score` prints them. Each item is a string or a list of messages."""
        return self.evaluate(to_responses(prompts, responses)).rows()

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        log_metric: Callable[[str, float], None] | None = None,
        **_: Any,
    ) -> list[float | None]:
        """One combined function: TRL counts a `None` beside a second reward as 0."""
        responses = to_responses(prompts, completions)
        scores = self.evaluate(responses)
        if dead := self._dead_batches.record(self.as_scored(responses), scores):
            raise AutoRuleError(
                f"The judge failed on {dead} batches in a row: {scores.failure}\n"
                "Fix the judge, and run the command again."
            )
        if log_metric:
            for name, value in scores.metrics().items():
                log_metric(name, value)
        return scores.rewards()

    def with_rules(self, rules: Sequence[Rule]) -> "Reward":
        """The same judge and reward model, for other rules."""
        other = copy.copy(self)
        other.rules = self.rules.model_copy(update={"rules": tuple(rules)})
        return other

    def evaluate(self, responses: Sequence[Response]) -> Scores:
        return self.combine(*self.observe(responses))

    def as_scored(self, responses: Sequence[Response]) -> list[Response]:
        return as_scored(responses, self._settings.include_thinking)

    def observe(self, responses: Sequence[Response]) -> tuple[Verdicts, np.ndarray | None]:
        """The costly part: the verdicts, and the reward model's raw scores."""
        responses = self.as_scored(responses)
        if self.model is None:
            return self._timed_verdicts(responses), None
        if not self.judge.is_remote:  # Both would want the same processor.
            return self._timed_verdicts(responses), self.model.score(responses)
        with ThreadPoolExecutor(1) as pool:
            raw = pool.submit(self.model.score, responses)
            return self._timed_verdicts(responses), raw.result()

    def combine(self, verdicts: Verdicts, raw: np.ndarray | None) -> Scores:
        mean = rule_mean(verdicts, self._settings.max_missing)
        alpha, beta = self._settings.alpha, self._settings.beta
        if raw is None:
            return Scores(verdicts, mean, alpha * mean + beta, None, None)
        standard = self._calibration.standardise(np.where(np.isfinite(raw), raw, np.nan))
        above_floor = None if self._floor is None else raw > self._floor
        counted = mean if above_floor is None else mean * above_floor
        return Scores(verdicts, mean, standard + alpha * counted + beta, standard, above_floor)

    def _timed_verdicts(self, responses: Sequence[Response]) -> Verdicts:
        start = time.perf_counter()
        verdicts = self.judge.judge(responses, self.rules.rules)
        self.judge_seconds += time.perf_counter() - start
        return verdicts


def to_responses(prompts: Sequence[Any], replies: Sequence[Any]) -> list[Response]:
    if isinstance(prompts, str) or isinstance(replies, str) or len(prompts) != len(replies):
        raise UsageError("Give a list of prompts, and a list with one response for each.")
    pairs = enumerate(zip(prompts, replies, strict=True))
    return [to_response(prompt, reply, f"item {index}") for index, (prompt, reply) in pairs]


def named_rules(config: Config) -> RuleSet:
    if config.rules is None:
        raise UsageError("No rule file is named. Pass --rules, or set `rules` in the config.")
    return RuleSet.load(config.rules)


def reward_model_source(config: Config) -> Pretrained | None:
    """The one that the config names, or else the one that its run trained."""
    if named := config.reward_model.model:
        return Pretrained(named, config.reward_model.revision)
    if config.out and config.rm.enabled and (folder := Run(config.out).stage("rm")).finished:
        return Pretrained(str(folder.model)) if folder.model.exists() else None
    return None


def load_scorer(source: Pretrained, config: Config) -> Scorer:
    from autorule.reward.model import RewardModel, ServedRewardModel

    if config.reward_model.url:
        return ServedRewardModel(source, config.reward_model)
    return RewardModel(source, config.reward_model, config.hardware())


def open_reward_model(config: Config) -> tuple[Scorer | None, Calibration | None]:
    if not (source := reward_model_source(config)):
        return None, None
    model = load_scorer(source, config)
    if config.out and (run := Run(config.out)).stage("rm").finished:
        measured = run.stage("rm").record()["models"].get("reward_model")
        if not config.reward_model.model or measured == source.identity:
            return model, Calibration.load(run.calibration)
    splits = load_splits(config.data, config.seed) if config.data.source else None
    return model, Calibration.fit(model, splits, config.reward.include_thinking)


def reward_model_settings(config: Config) -> dict[str, Any]:
    """All that can change its scores, besides its identity."""
    named = config.reward_model
    thinking = {"include_thinking": True} if config.reward.include_thinking else {}
    return {"max_tokens": named.max_tokens, **named.outcome_settings(), **thinking}


def reward_recipe(config: Config) -> Recipe:
    """All that decides a response's reward. Loads no weights."""
    rules = named_rules(config)
    settings: dict[str, Any] = {"reward": config.reward.changed()}
    models = {}
    if rules.needs_judge:
        settings["judge"], models["judge"] = judge_settings(config), judge_identity(config)
    if source := reward_model_source(config):
        settings["reward_model"] = reward_model_settings(config)
        models["reward_model"] = source.identity
    return Recipe(settings, {"rules": rules.hash}, models, config.seed)


def warn_if_fitted_elsewhere(rules: RuleSet, config: Config) -> None:
    fitted = rules.selection
    if not (fitted and fitted.judge and rules.needs_judge):
        return
    fix = "Its thresholds and weights may not suit; run `autorule select` on its parent again."
    if (judge := judge_identity(config)) != fitted.judge:
        warn(f"{config.rules} was fitted with the judge {fitted.judge}, not {judge}. {fix}")
    elif digest(judge_settings(config)) != fitted.judge_settings:
        warn(f"{config.rules} was fitted with other judge settings or prompts. {fix}")
