"""Tables, rules and dry runs as people read them in a terminal."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autorule.core.logs import printable
from autorule.core.shapes import gibibytes
from autorule.core.stats import Estimate
from autorule.rules import Rule, RuleSet


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], file: TextIO | None = None
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # As Text, so markup stays text.
    # In a pipe, keep each row on one line for grep.
    Console(file=file, width=None if (file or sys.stdout).isatty() else 10_000).print(table)


def print_rules(path: Path) -> None:
    rule_set = RuleSet.load(path)
    origin = rule_set.provenance
    print(printable(f"\n{path}: {rule_set.name}, version {rule_set.version}, hash {rule_set.hash}"))
    if origin.teacher:
        teacher = origin.teacher.partition("@")[0]
        print(printable(f"Extracted from {origin.pairs} pairs of {origin.dataset} by {teacher}."))
    if origin.answers:
        disputes = f", and {origin.disputed} disputed the label" if origin.disputed else ""
        print(f"{origin.chains} of its {origin.answers} answers held a reasoning chain{disputes}.")
    if origin.note:
        print(printable(origin.note))
    print()
    rows = [[r.label, str(len(r.pairs) or "-"), weight_of(r), r.id] for r in rule_set.rules]
    print_table(["Rule", "Pairs", "Weight", "Id"], rows)
    for first, second in rule_set.contradictions:
        print(printable(f'The teacher says that "{first.text}" contradicts "{second.text}"'))


def weight_of(rule: Rule) -> str:
    signed = {"reward": f"{rule.weight:g}", "penalty": f"-{rule.weight:g}", "veto": "veto"}
    return signed[rule.kind] + (", pinned" if rule.pinned else "")


def one_line(text: str, limit: int = 400) -> str:
    line = printable(" ".join(text.split()))
    return line if len(line) <= limit else f"{line[:limit]}..."


def percent(estimate: dict[str, Any] | None) -> str:
    return str(Estimate(**estimate)) if estimate else "not scored"


def print_training(forecast: Any) -> None:
    columns, work = ("steps", "rows", "dropped", "cut"), forecast.work
    rows = [
        [name, *(f"{getattr(each, key) or 0:,}" for key in columns)] for name, each in work.items()
    ]
    print_table(["Stage", *(key.capitalize() for key in columns)], rows)
    if grpo := work.get("grpo"):
        print(
            f"\nGRPO judges {grpo.responses:,} replies: about {grpo.judge_tokens:,} judge "
            "tokens, if every reply reaches its length limit."
        )
    launcher, hardware, capacity = forecast.target
    if peaks := forecast.memory:
        of = f", of {gibibytes(capacity)}" if capacity else ""
        print(f"\nEstimated peak for each process, on {hardware}{of}:")
        roles = dict.fromkeys(role for parts in peaks.values() for role in parts)
        sizes = {role: [parts[role] for parts in peaks.values()] for role in roles}
        sizes["All"] = [parts.total() for parts in peaks.values()]
        print_table(["", *peaks], [[role, *map(gibibytes, row)] for role, row in sizes.items()])
        print(f"\nModels and checkpoints will take about {gibibytes(forecast.disk_bytes)} of disk.")
    if not forecast.problems:
        print(f"The settings fit {launcher}. Nothing was trained.")
