"""A study's table and plot, from its evaluation."""

import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from autorule.core import stats
from autorule.core.files import read_json, read_jsonl, write_atomic
from autorule.core.run import Run

sys.path.insert(0, str(Path(__file__).parent.parent / "quickstart"))
import helpdesk

QUESTIONS = {question.text: question for question in helpdesk.questions("dev")}
WIN_RATE, LENGTH = "Win rate against SFT, %", "Characters"


class Label(NamedTuple):
    arm: str
    seed: int
    step: int | None


# For one policy: each measure's value on each prompt, grouped where prompts share a topic.
Measures = dict[str, dict[str, list[float]]]


def measure(run: Run, with_checks: bool) -> dict[str, Measures]:
    found: dict[str, Measures] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))

    def group(prompt: str) -> str:
        return QUESTIONS[prompt].noun if with_checks else prompt

    for row in read_jsonl(run.eval_outputs):
        prompt, reply = row["prompt"][-1]["content"], row["response"]
        values = {LENGTH: len(reply), "Truncated, %": 100 * row["cut_short"]}
        if with_checks:
            met = np.mean([each.met_by(reply) for each in helpdesk.QUICKSTART])
            answers = QUESTIONS[prompt].answered_by(reply)
            values = {"Preferences met, %": 100 * met, "Answers, %": 100 * answers, **values}
        for name, value in values.items():
            found[row["policy"]][name][group(prompt)].append(value)
    for row in read_jsonl(run.eval_judgments):
        if row["preference"] is not None:
            wins = found[row["generator_2"]][WIN_RATE]
            wins[group(row["instruction"])].append(100 * (row["preference"] - 1))
    return found


def write(run: Run, policies: dict[str, Label], with_checks: bool) -> str:
    measured = measure(run, with_checks)
    rows: dict[tuple[str, int | None], list[Measures]] = {
        ("SFT", None): [measured[read_json(run.stage("eval").metrics)["baseline"]]]
    }
    for policy, label in policies.items():
        rows.setdefault((label.arm, label.step), []).append(measured[policy])
    names = list(measured[next(iter(policies))])

    lines = [f"| Arm | {' | '.join(names)} |", "|---" * (len(names) + 1) + "|"]
    for (arm, step), seeds in rows.items():
        cells = [_cell(seeds, name) for name in names]
        lines.append(f"| {arm}{f', step {step}' if step else ''} | {' | '.join(cells)} |")
    table = "\n".join(lines) + "\n"
    write_atomic(run.path / "table.md", table)
    _plot(rows, names).savefig(run.path / "plot.png", dpi=90)
    return table


def _means(seeds: list[Measures], name: str) -> list[float]:
    return [
        float(np.mean(np.concatenate([*each[name].values()]))) for each in seeds if name in each
    ]


def _cell(seeds: list[Measures], name: str) -> str:
    """The mean, its 95% interval over prompts, and each seed's own mean."""
    if name not in seeds[0]:
        return ""
    groups = seeds[0][name]
    found = stats.mean([np.mean([v for each in seeds for v in each[name][g]]) for g in groups])
    each_seed = "; " + ", ".join(f"{mean:z.0f}" for mean in _means(seeds, name))
    interval = f"{found.low:z.0f} to {found.high:z.0f}"
    return f"{found.value:z.0f} ({interval}){each_seed * (len(seeds) > 1)}"


def _plot(rows: dict[tuple[str, int | None], list[Measures]], names: list[str]) -> Figure:
    figure = Figure((3.2 * len(names), 3), layout="constrained")
    arms = list(dict.fromkeys(arm for arm, _ in rows))
    by_step = any(step for _, step in rows)
    for axes, name in zip(figure.subplots(1, len(names), sharey=not by_step), names, strict=True):
        axes.set_title(name, fontsize=10)
        for number, arm in enumerate(arms):
            points = {step or 0: _means(s, name) for (each, step), s in rows.items() if each == arm}
            if by_step and all(points.values()):
                axes.plot(
                    [*points], [*map(np.mean, points.values())], "o-", c=f"C{number}", label=arm
                )
            elif not by_step:
                axes.plot(points[0], [arm] * len(points[0]), "o", c=f"C{number}", alpha=0.7)
        axes.set_xlabel("GRPO step" if by_step else "a dot for each seed")
        axes.grid(alpha=0.3)
    if by_step:
        lines = figure.axes[0].lines
        figure.legend(handles=lines, loc="outside lower center", ncols=len(lines), fontsize=9)
    else:
        figure.axes[0].invert_yaxis()
    return figure
