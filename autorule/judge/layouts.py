"""Measure how far the fast prompt layout agrees with the paper's, on one judge."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from autorule.core import stats
from autorule.core.chat import Response
from autorule.core.config import JudgeConfig
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.hardware import Detect
from autorule.core.logs import progress
from autorule.core.models import release_memory
from autorule.judge.conditions import judged_rules
from autorule.judge.forecast import JudgeForecast
from autorule.judge.loading import judge_identity, load_judge
from autorule.judge.verdicts import Verdicts
from autorule.llm.forecast import Forecast
from autorule.rules import Rule

_LAYOUTS = ("conversation_first", "rule_first")
_RESPONSES_A_CALL = 16


def compare_layouts(
    settings: JudgeConfig, hardware: Detect, responses: Sequence[Response], rules: Sequence[Rule]
) -> dict[str, Any]:
    """Intervals are over responses, since one response's verdicts are not independent."""
    rules = _judged(rules)
    fast, paper = (
        _judge(settings.model_copy(update={"layout": layout}), hardware, responses, rules)
        for layout in _LAYOUTS
    )
    both = ~np.isnan(fast.probabilities + paper.probabilities)
    if not both.any():
        raise AutoRuleError(
            "No verdict came back in both layouts. Run `autorule score` to see why."
        )

    def over_responses(cells: np.ndarray) -> dict[str, float]:
        return asdict(
            stats.mean([row[ok].mean() for row, ok in zip(cells, both, strict=True) if ok.any()])
        )

    probabilities = np.array([fast.probabilities[both], paper.probabilities[both]])
    varies = probabilities.std(axis=1).all()
    return {
        "judge": judge_identity(settings, hardware),
        "verdicts": int(both.sum()),
        "missing": int((~both).sum()),
        "agreement": over_responses(fast.passed == paper.passed),
        "probability_gap": over_responses(np.abs(fast.probabilities - paper.probabilities)),
        "correlation": float(np.corrcoef(probabilities)[0, 1]) if varies else None,
        # Two layouts that always say Yes agree perfectly, so these belong beside the agreement.
        "pass_rates": {
            layout: float(verdicts.passed[both].mean())
            for layout, verdicts in zip(_LAYOUTS, (fast, paper), strict=True)
        },
    }


def foresee(
    settings: JudgeConfig, hardware: Detect, responses: Sequence[Response], rules: Sequence[Rule]
) -> Forecast:
    forecast = Forecast()
    for layout in _LAYOUTS:
        judge = JudgeForecast(settings.model_copy(update={"layout": layout}), hardware, forecast)
        judge.add(layout, responses, _judged(rules))
    return forecast


def _judged(rules: Sequence[Rule]) -> list[Rule]:
    if not (judged := judged_rules(rules)):
        raise UsageError("Every rule has an exact check, so no layout is used. Give other --rules.")
    return judged


def _judge(
    settings: JudgeConfig, hardware: Detect, responses: Sequence[Response], rules: list[Rule]
) -> Verdicts:
    release_memory()
    judge = load_judge(settings, hardware, rules)
    if not judge.is_generative:
        raise UsageError("An entailment judge has no layout. Name a chat model with --judge.")
    starts = range(0, len(responses), _RESPONSES_A_CALL)
    parts = [
        judge.judge(responses[start : start + _RESPONSES_A_CALL], rules)
        for start in progress(starts, settings.layout, len(starts))
    ]
    return Verdicts.stacked(rules, parts)
