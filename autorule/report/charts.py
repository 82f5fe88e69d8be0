"""Lay out line charts for inline SVG. matplotlib's import alone would take the report's second."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autorule.report.view import RunView

_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 310, 10, 130
_MOST_POINTS = 200
_METRICS = {
    "reward/rule_mean": "Rule score",
    "reward/vetoed": "Replies vetoed",
    "reward/model": "Reward model, standardised",
    "completions/mean_length": "Reply length, in tokens",
    "kl": "KL from the starting policy",
    "eval_monitor/score": "Reward on select prompts",
}


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[tuple[int, str]]  # A run's number, and its SVG points.
    y_ticks: list[tuple[float, str]]
    last_step: int
    warnings: list[float]  # Where on the x axis.


def training_charts(views: Sequence[RunView]) -> list[Chart]:
    titles = _METRICS | {
        f"rules/{row['rule'].id}": row["rule"].label for view in views for row in view.rules
    }
    charts = (_chart(metric, title, views) for metric, title in titles.items())
    return [chart for chart in charts if chart]


def _chart(metric: str, title: str, views: Sequence[RunView]) -> Chart | None:
    series = [
        _thinned([(row["step"], row[metric]) for row in view.steps if row.get(metric) is not None])
        for view in views
    ]
    if not (values := [value for points in series for _, value in points]):
        return None
    is_share = metric.startswith("rules/") or metric in ("reward/rule_mean", "reward/vetoed")
    is_share &= min(values) >= 0  # Penalties and vetoes can take the rule score below.
    low, high = (0.0, 1.0) if is_share else _rounded_range(min(values), max(values))
    last = max(row["step"] for view in views for row in view.steps)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / max(last, 1), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low), 1)

    # Each point twice, so that a lone one still draws a dot.
    lines = [
        (number, " ".join(f"{x(step)},{y(value)}" for step, value in points[:1] + points))
        for number, points in enumerate(series)
        if points
    ]
    form = ".0%" if is_share else ".4g"
    ticks = [(y(value), f"{value:{form}}") for value in (low, (low + high) / 2, high)]
    marks = {x(row["step"]) for view in views for row in view.warnings}
    return Chart(title, lines, ticks, last, sorted(marks))


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    size = max(1, math.ceil(len(points) / _MOST_POINTS))
    bins = [points[start : start + size] for start in range(0, len(points), size)]
    return [(each[-1][0], sum(value for _, value in each) / len(each)) for each in bins]


def _rounded_range(low: float, high: float) -> tuple[float, float]:
    unit = 10 ** math.floor(math.log10(high - low or abs(high) or 1))
    bottom = math.floor(low / unit) * unit
    return bottom, max(math.ceil(high / unit) * unit, bottom + unit)
