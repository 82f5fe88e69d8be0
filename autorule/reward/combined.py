"""reward = standardised reward-model score + alpha * mean(verdicts) + beta."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from autorule.chat import Response
from autorule.config import Config, RewardConfig
from autorule.data import load_splits, to_response
from autorule.errors import AutoRuleError, UsageError
from autorule.judge import RuleJudge, Verdicts, open_judge
from autorule.models import Pretrained
from autorule.reward.calibration import Calibration
from autorule.rules import RuleSet
from autorule.run import Run, load_config

if TYPE_CHECKING:
    from autorule.reward.model import RewardModel

_MAX_DEAD_BATCHES = 3


@dataclass(frozen=True)
class Scores:
    """One value for each response. NaN means that it could not be scored."""

    verdicts: Verdicts
    rule_mean: np.ndarray
    reward: np.ndarray
    model_score: np.ndarray | None  # Standardised.
    above_floor: np.ndarray | None

    def rows(self) -> list[dict[str, Any]]:
        """What `autorule score` prints."""
        rows = []
        for index, passed in enumerate(self.verdicts.passed):
            row: dict[str, Any] = {
                "score": _or_none(self.rule_mean[index]),
                "verdicts": {
                    rule.id: None if np.isnan(verdict) else int(verdict)
                    for rule, verdict in zip(self.verdicts.rules, passed, strict=True)
                },
            }
            if self.model_score is not None:
                row["reward"] = _or_none(self.reward[index])
            if reasons := self.verdicts.reasons(index):
                row["missing"] = reasons
            rows.append(row)
        return rows

    def metrics(self) -> dict[str, float]:
        """Means over the responses, leaving out what is missing."""
        passed = self.verdicts.passed
        columns = {
            "reward/rule_mean": self.rule_mean,
            "reward/model": self.model_score,
            "reward/above_floor": self.above_floor,
            "reward/unscored": np.isnan(self.reward),
            "judge/missing": np.isnan(passed).ravel(),
            "judge/shortened": np.array(self.verdicts.shortened),
        }
        columns |= {f"rules/{r.id}": passed[:, at] for at, r in enumerate(self.verdicts.rules)}
        return {
            name: float(np.nanmean(values))
            for name, values in columns.items()
            if values is not None and not np.isnan(values).all()
        }


class Reward:
    """Rules, a judge and perhaps a reward model. An instance is a TRL reward function."""

    def __init__(
        self,
        rules: RuleSet,
        judge: RuleJudge,
        settings: RewardConfig,
        model: "RewardModel | None" = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.__name__ = "autorule"  # TRL names its metrics after this.
        self.rules, self.model = rules, model
        self._judge, self._settings = judge, settings
        self._calibration = calibration or Calibration()
        self.counts: Counter[str] = Counter()
        self._dead_batches = 0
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
        if config.rules is None:
            raise UsageError("No rule file is named. Pass --rules, or set `rules` in the config.")
        rules = RuleSet.load(config.rules)
        return cls(
            rules, open_judge(config, rules.rules), config.reward, *_open_reward_model(config)
        )

    def score(self, prompts: Sequence[Any], responses: Sequence[Any]) -> list[dict[str, Any]]:
        """Rows as `autorule score` prints them. Each item is a string or a list of messages."""
        return self.evaluate(_responses(prompts, responses)).rows()

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        log_metric: Callable[[str, float], None] | None = None,
        **_: Any,
    ) -> list[float | None]:
        """One combined function: TRL counts a `None` beside a second reward as 0."""
        responses = _responses(prompts, completions)
        scores = self.evaluate(responses)
        self._tally(responses, scores)
        if log_metric:
            for name, value in scores.metrics().items():
                log_metric(name, value)
        return [_or_none(value) for value in scores.reward]

    def _tally(self, responses: Sequence[Response], scores: Scores) -> None:
        """Count failures, and stop a trainer that would otherwise run on with nothing to learn."""
        unscored = np.isnan(scores.reward)
        failures = scores.verdicts.failures
        self.counts.update(
            responses=len(unscored),
            unscored=int(unscored.sum()),
            missing_verdicts=failures.total(),
            shortened_for_judge=sum(scores.verdicts.shortened),
        )
        # An empty reply is scored without the judge, so it is no sign of life.
        judged = np.array([bool(response.text.strip()) for response in responses], dtype=bool)
        is_dead = failures and unscored[judged].all()
        self._dead_batches = self._dead_batches + 1 if is_dead else 0
        if self._dead_batches >= _MAX_DEAD_BATCHES:
            raise AutoRuleError(
                f"The judge failed on {_MAX_DEAD_BATCHES} batches in a row: "
                f"{failures.most_common(1)[0][0]}\nFix the judge, and run the command again."
            )

    def evaluate(self, responses: Sequence[Response]) -> Scores:
        verdicts, raw = self._judge_and_score(responses)
        rule_mean = _rule_mean(verdicts, self._settings.max_missing)
        alpha, beta = self._settings.alpha, self._settings.beta
        if raw is None:
            return Scores(verdicts, rule_mean, alpha * rule_mean + beta, None, None)
        standard = self._calibration.standardise(np.where(np.isfinite(raw), raw, np.nan))
        above_floor = None if self._floor is None else raw > self._floor
        counted = rule_mean if above_floor is None else rule_mean * above_floor
        return Scores(verdicts, rule_mean, standard + alpha * counted + beta, standard, above_floor)

    def _judge_and_score(self, responses: Sequence[Response]) -> tuple[Verdicts, np.ndarray | None]:
        judging = partial(self._judge.judge, responses, self.rules.rules)
        if self.model is None:
            return judging(), None
        if not self._judge.is_remote:  # Both would want the same processor.
            return judging(), self.model.score(responses)
        with ThreadPoolExecutor(1) as pool:
            raw = pool.submit(self.model.score, responses)
            return judging(), raw.result()


def _open_reward_model(config: Config) -> tuple["RewardModel | None", Calibration | None]:
    """The one that the config names, or else the one that its run trained."""
    run = Run(config.out) if config.out else None
    named = config.reward_model
    if named.model:
        source = Pretrained(named.model, named.revision)
    elif run and config.rm.enabled and run.stage("rm").finished:
        source = Pretrained(str(run.stage("rm").model))
    else:
        return None, None

    from autorule.reward.model import RewardModel

    model = RewardModel(source, named, config.hardware())
    if run and run.stage("rm").finished:
        measured = run.stage("rm").record()["models"].get("reward_model")
        if not named.model or measured == source.identity:
            return model, Calibration.load(run.calibration)
    splits = load_splits(config.data, config.seed) if config.data.source else None
    return model, Calibration.fit(model, splits)


def _rule_mean(verdicts: Verdicts, max_missing: float) -> np.ndarray:
    """The weighted mean of the verdicts that came back, or NaN where too few did."""
    passed = verdicts.passed
    missing = np.isnan(passed)
    weights = np.array([rule.weight for rule in verdicts.rules]) * ~missing
    scorable = (missing.mean(axis=1) <= max_missing) & ~missing.all(axis=1)
    totals = np.nansum(passed * weights, axis=1)
    return np.divide(totals, weights.sum(axis=1), out=np.full(len(passed), np.nan), where=scorable)


def _responses(prompts: Sequence[Any], replies: Sequence[Any]) -> list[Response]:
    if isinstance(prompts, str) or isinstance(replies, str) or len(prompts) != len(replies):
        raise UsageError("Give a list of prompts, and a list with one response for each.")
    pairs = enumerate(zip(prompts, replies, strict=True))
    return [to_response(prompt, reply, f"item {index}") for index, (prompt, reply) in pairs]


def _or_none(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
