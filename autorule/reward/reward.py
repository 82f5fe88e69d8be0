"""The reward's parts, loaded from a config: rules, a judge and perhaps a reward model."""

import copy
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from autorule.core.chat import Response, as_scored
from autorule.core.config import Config, RewardModelConfig
from autorule.core.errors import UsageError
from autorule.core.files import digest
from autorule.core.hardware import Detect
from autorule.core.logs import logger
from autorule.core.models import Pretrained
from autorule.core.run import Recipe, Run
from autorule.data import Splits, load_splits, to_response
from autorule.judge import Verdicts, judge_identity, judge_settings, load_judge
from autorule.judge.loading import student_of
from autorule.reward import formula
from autorule.reward.calibration import Calibration, Scorer
from autorule.reward.formula import Scores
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


class RuleReward:
    """`observe` asks the models, and `combine` applies the formula."""

    def __init__(
        self, config: Config, rules: RuleSet | None = None, splits: Splits | None = None
    ) -> None:
        """`rules` and `splits` stand in for those that the config names."""
        self.__name__ = "autorule"  # TRL names its metrics after this.
        self.rules = rules or named_rules(config)
        self.judge = load_judge(config.judge, config.hardware, self.rules.rules)
        self.judge_seconds = 0.0
        _warn_if_fitted_elsewhere(self.rules, config)
        self.model, scale = _load_reward_model(config, splits)
        settings = config.reward
        self._include_thinking = settings.include_thinking
        floor = None
        if self.model and settings.floor is not None:
            floor = scale.chosen_quantile(settings.floor)
        self._coefficients = formula.Coefficients(
            settings.alpha, settings.beta, settings.max_missing, scale.mean, scale.std, floor,
            free_tokens=config.grpo.length_penalty, probabilities=settings.probabilities,
        )  # fmt: skip

    def with_rules(self, rules: Sequence[Rule]) -> Self:
        """The same judge and reward model, for other rules."""
        other = copy.copy(self)
        other.rules = self.rules.model_copy(update={"rules": tuple(rules)})
        return other

    def evaluate(self, responses: Sequence[Response]) -> Scores:
        return self.combine(*self.observe(responses))

    def as_scored(self, responses: Sequence[Response]) -> list[Response]:
        return as_scored(responses, self._include_thinking)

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

    def combine(
        self, verdicts: Verdicts, raw: np.ndarray | None, tokens: np.ndarray | None = None
    ) -> Scores:
        return formula.reward(verdicts, raw, tokens, self._coefficients)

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


def load_scorer(source: Pretrained, settings: RewardModelConfig, hardware: Detect) -> Scorer:
    from autorule.reward.model import RewardModel, ServedRewardModel

    if settings.url:
        return ServedRewardModel(source, settings)
    return RewardModel(source, settings, hardware())


def _load_reward_model(config: Config, splits: Splits | None) -> tuple[Scorer | None, Calibration]:
    if not (source := reward_model_source(config)):
        return None, Calibration()
    model = load_scorer(source, config.reward_model, config.hardware)
    if config.out and (run := Run(config.out)).stage("rm").finished:
        measured = run.stage("rm").record()["models"].get("reward_model")
        if not config.reward_model.model or measured == source.identity:
            return model, Calibration.load(run.calibration)
    if not splits and config.data.source:
        splits = load_splits(config.data, config.seed)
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
        settings["judge"], models["judge"] = (
            judge_settings(config.judge),
            judge_identity(config.judge, config.hardware),
        )
    if source := reward_model_source(config):
        settings["reward_model"] = reward_model_settings(config)
        models["reward_model"] = source.identity
    return Recipe(settings, {"rules": rules.hash}, models, config.seed)


def _warn_if_fitted_elsewhere(rules: RuleSet, config: Config) -> None:
    fitted = rules.selection
    if not (fitted and fitted.judge and rules.needs_judge):
        return
    if (student := student_of(config.judge)) and student.is_fitted_to(rules.rules):
        return
    name = config.rules or rules.name
    fix = "Its thresholds and weights may not suit; run `autorule select` on its parent again."
    if (judge := judge_identity(config.judge, config.hardware)) != fitted.judge:
        logger.warning(f"{name} was fitted with the judge {fitted.judge}, not {judge}. {fix}")
    elif digest(judge_settings(config.judge)) != fitted.judge_settings:
        logger.warning(f"{name} was fitted with other judge settings or prompts. {fix}")
