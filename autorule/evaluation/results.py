"""One policy's figures, and its replies as AlpacaEval's and FastChat's own tools take them."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autorule.core import migrations, stats
from autorule.core.files import (
    digest,
    read_jsonl,
    read_versioned,
    safe_name,
    write_json,
    write_jsonl,
)
from autorule.core.run import FORMAT, Run
from autorule.core.tables import Table, Tabular
from autorule.evaluation.policies import Reply
from autorule.rules import RuleSet

Row = dict[str, Any]


@dataclass(frozen=True)
class EvalResult(Tabular):
    """`eval/metrics.json`, as Python callers get it."""

    prompts: int
    baseline: str
    policies: dict[str, Row]  # Each one's figures, by its name.
    evaluator: Row | None
    replies: Table = field(repr=False)

    @classmethod
    def read(cls, run: Run) -> "EvalResult":
        rows = list(read_jsonl(run.eval_outputs))
        metrics = migrations.eval_metrics(read_versioned(run.stage("eval").metrics, FORMAT), rows)
        del metrics["format"]
        return cls(**metrics, replies=Table(rows=rows))

    def records(self) -> list[Row]:
        return [{"policy": name, **figures} for name, figures in self.policies.items()]


def describe(rows: Sequence[Row], rules: RuleSet | None) -> Row:
    summary: Row = {
        "replies": len(rows),
        "characters": _estimate(stats.mean, (len(row["response"]) for row in rows)),
        "cut_short": sum(row["cut_short"] for row in rows),
    }
    if rules:
        summary["rule_mean"] = _estimate(stats.mean, (row["score"] for row in rows))
        rewards = [rule.id for rule in rules.rules if not rule.is_fault]
        verdicts = (
            [v for id_ in rewards if (v := r["verdicts"].get(id_)) is not None] for r in rows
        )
        shares = (sum(each) / len(each) for each in verdicts if each)
        summary["mean_pass_rate"] = _estimate(stats.mean, shares)
        summary["pass_rates"] = [
            {
                "id": rule.id,
                "text": rule.label,
                "rate": _estimate(stats.share, (row["verdicts"].get(rule.id) for row in rows)),
            }
            for rule in rules.rules
        ]
    if graded := [row for row in rows if "grade" in row]:
        summary["grades"] = {
            "all": _mean_grade(graded),
            "failures": sum(row["grade"] is None for row in graded),
            "by_turn": _grades_by("turn", graded),
            "by_category": _grades_by("category", graded),
        }
    return summary


def _grades_by(key: str, rows: Sequence[Row]) -> dict[str, stats.Estimate | None]:
    values = dict.fromkeys(row[key] for row in rows)
    return {str(value): _mean_grade([r for r in rows if r[key] == value]) for value in values}


def _mean_grade(rows: Sequence[Row]) -> stats.Estimate | None:
    """Over questions, since a question's two turns are not independent."""
    grades: dict[str, list[float]] = {}
    for row in rows:
        if row["grade"] is not None:
            grades.setdefault(row["item"], []).append(row["grade"])
    return _estimate(stats.mean, (sum(each) / len(each) for each in grades.values()))


def _estimate(
    how: Callable[[Sequence[float]], stats.Estimate], values: Iterable[float | None]
) -> stats.Estimate | None:
    known = [value for value in values if value is not None]
    return how(known) if known else None


def export(name: str, replies: Sequence[Reply], folder: Path) -> None:
    label = safe_name(name)
    turns: dict[int, list[str]] = {}
    for reply in replies:
        if reply.item.question_id is not None:
            turns.setdefault(reply.item.question_id, []).append(reply.response.text)
    if turns:
        answers = [
            {
                "question_id": number,
                "answer_id": digest([label, number, texts]),
                "model_id": label,
                "choices": [{"index": 0, "turns": texts}],
                "tstamp": time.time(),
            }
            for number, texts in turns.items()
        ]
        write_jsonl(folder / "model_answer" / f"{label}.jsonl", answers)
    else:
        outputs = [
            {"instruction": r.item.instruction, "output": r.response.text, "generator": label}
            for r in replies
        ]
        write_json(folder / "alpaca_eval" / f"{label}.json", outputs)
