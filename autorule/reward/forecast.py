"""Count the calls that a reward would make: its judge's, and a served reward model's."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from autorule.core.chat import Response, as_scored
from autorule.core.config import Config
from autorule.data import PreferencePair, Splits, load_splits
from autorule.data.pairs import both_sides
from autorule.judge.forecast import JudgeForecast
from autorule.llm.forecast import Forecast
from autorule.reward.reward import by_checklist, load_scorer, reward_model_source, saved_calibration
from autorule.rules import Rule


class RewardForecast:
    def __init__(self, config: Config, forecast: Forecast, splits: Splits | None = None) -> None:
        """`splits` are those that a reward model would be standardised on."""
        self._config, self._forecast, self._splits = config, forecast, splits
        self.judge = JudgeForecast(config.judge, config.hardware, forecast)
        self._counted: set[str] = set()

    def add(self, name: str, responses: Sequence[Response], rules: Sequence[Rule]) -> None:
        responses = self.as_scored(responses)
        self.judge.add(name, responses, rules)
        for checklist, rows in by_checklist(responses).items():
            self.judge.add(name, [responses[at] for at in rows], checklist)
        if self._config.reward_model.url:
            self._add_scores(self._served_model, responses)

    def add_pairs(self, name: str, pairs: Sequence[PreferencePair], rules: Sequence[Rule]) -> None:
        self.add(name, both_sides(pairs), rules)

    def as_scored(self, responses: Sequence[Response]) -> list[Response]:
        return as_scored(responses, self._config.reward.include_thinking)

    @cached_property
    def _served_model(self) -> Any:
        config = self._config
        source = reward_model_source(config)
        assert source
        model = load_scorer(source, config)
        if (self._splits or config.data.source) and not saved_calibration(config, source):
            splits = self._splits or load_splits(config.data, config.seed)
            self._add_scores(model, self.as_scored(both_sides(splits.select.pairs)))
        return model

    def _add_scores(self, model: Any, responses: Sequence[Response]) -> None:
        step = self._forecast.step("reward model", self._config.reward_model)
        for key, tokens in model.look_up(responses)[2].items():
            if key not in self._counted:
                self._counted.add(key)
                step.add(1, len(tokens), 0, 0)


def foresee(
    config: Config, name: str, responses: Sequence[Response], rules: Sequence[Rule]
) -> Forecast:
    RewardForecast(config, forecast := Forecast()).add(name, responses, rules)
    return forecast
