"""One self-contained HTML page for one run or several, with its explorer and training curves.

The curves are inline SVG, since matplotlib's import alone would take the report's second.
"""

import base64
import hashlib
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from autorule.core.files import digest, read_jsonl, write_atomic
from autorule.core.run import Run
from autorule.report.verdict import verdict_on
from autorule.report.view import AUC_TITLES, Row, RunView
from autorule.rules import Rule, RuleSet

_HERE = Path(__file__).parent

_MOST_ITEMS = 20_000  # Beyond this a browser struggles to open the page.

_Side = tuple[str, list[Row], str, Row]  # Its name, its prompt, its text and its verdicts.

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


def write_page(runs: Sequence[Run], output: Path | None = None, *, with_text: bool = True) -> Path:
    views = [RunView(run, with_text) for run in runs]
    for view in views:
        if sum(other.run.path.resolve().name == view.name for other in views) > 1:
            view.name = str(view.run.path)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    explored = collections(views) if with_text else []
    files = ["page.js", *(["marks.js", "explorer.js"] if explored else [])]
    script = "\n".join((_HERE / name).read_text(encoding="utf-8") for name in files)
    html = environment.get_template("page.html.jinja").render(
        views=views,
        with_text=with_text,
        verdict_on=verdict_on,
        auc_titles=AUC_TITLES,
        collections=explored,
        charts=training_charts(views),
        style=(_HERE / "page.css").read_text(encoding="utf-8"),
        script=script,
        # The page's policy lets this one script run, and nothing else load.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    path = output or runs[0].report
    write_atomic(path, html)
    return path


def collections(views: Sequence[RunView]) -> list[Row]:
    return [
        each | {"run": run, "title": f"{view.name}: " * (len(views) > 1) + each["title"]}
        for run, view in enumerate(views)
        for each in _of(view)
    ]


def _of(view: RunView) -> Iterator[Row]:
    if view.replies:
        replies = [
            (
                rows[0]["prompt"],
                [(row["policy"], row["prompt"], row["response"], row) for row in rows],
            )
            for rows in view.replies
        ]
        yield _collection(view, "The policies' replies", view.evaluated_rules, replies)
    if view.audit:
        pairs = [
            (row["prompt"], [_side(name, row) for name in ("chosen", "rejected")])
            for row in read_jsonl(view.run.audit_verdicts)
        ]
        yield _collection(view, "Held-out pairs", view.run.audited_rules, pairs) | {"pairs": True}


def _side(name: str, pair: Row) -> _Side:
    *earlier, reply = pair[name]["messages"]
    return name, pair["prompt"] + earlier, reply["content"], pair[name]


def _collection(
    view: RunView,
    title: str,
    rule_file: Path | None,
    items: Sequence[tuple[list[Row], list[_Side]]],
) -> Row:
    rules = RuleSet.load(rule_file).rules if rule_file else ()
    flags = [
        "--config",
        str(view.run.config),
        "--rules",
        str(rule_file),
        "--labels",
        "labels.jsonl",
    ]
    return {
        "title": title,
        "total": len(items),
        "command": shlex.join(["autorule", "judge", "check", *flags]),
        "rules": [
            {
                "id": rule.id,
                "key": digest(rule.text),  # A mark holds for one wording.
                "text": rule.text,
                "label": rule.label,
                "fault": rule.is_fault,
                "exact": rule.check is not None,
                "threshold": rule.passes_above,
            }
            for rule in rules
        ],
        "items": [
            {"prompt": prompt, "sides": [_reply(prompt, side, rules) for side in sides]}
            for prompt, sides in items[:_MOST_ITEMS]
        ],
    }


def _reply(shared: list[Row], side: _Side, rules: Sequence[Rule]) -> Row:
    name, prompt, text, row = side
    verdicts, probabilities = row.get("verdicts", {}), row.get("probabilities", {})
    found = (probabilities.get(rule.id) for rule in rules)
    return {
        "name": name,
        "key": digest([prompt, text]),
        **({"prompt": prompt} if prompt != shared else {}),
        "text": text,
        "score": row.get("score"),
        # null where it is missing, and -1 where the rule does not apply.
        "verdicts": [verdicts.get(rule.id, -1) for rule in rules],
        "probabilities": [each and float(f"{each:.6g}") for each in found],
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
