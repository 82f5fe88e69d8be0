"""What a dry run expects."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from autorule.cli.display import print_table


def print_extraction(steps: Sequence[Any]) -> None:
    rows = [astuple(step) for step in steps]
    rows.append(("all", *map(sum, zip(*(row[1:] for row in rows), strict=True))))
    header = ["Step", "Calls", "Prompt tokens", "Output tokens", "Output at the limit"]
    print_table(header, [[name, *(f"{value:,}" for value in values)] for name, *values in rows])
    print(
        "\nThese are estimates, at four characters a token and with a guess at the answers' length."
        "\nAn unreadable answer is asked for twice more at most. No call was made."
    )


def print_training(plan: dict[str, dict[str, int]], processes: int) -> None:
    columns = ("steps", "rows", "dropped", "cut")
    rows = [[name, *(f"{each.get(key, 0):,}" for key in columns)] for name, each in plan.items()]
    print_table(["Stage", *(key.capitalize() for key in columns)], rows)
    if grpo := plan.get("grpo"):
        print(
            f"\nGRPO judges {grpo['replies']:,} replies: about {grpo['judge_tokens']:,} judge "
            "tokens, if every reply reaches its length limit."
        )
    print(f"The settings fit {processes} process{'es' * (processes > 1)}. Nothing was trained.")
