"""Caps on what a command may spend, its dry run's table, and the bill at its end."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autorule.cli import options
from autorule.cli.display import print_table
from autorule.core.logs import logger, printable, process_count

if TYPE_CHECKING:
    from autorule.llm.forecast import Forecast, Step

_PANEL = "Budget"
DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run", help="Print the calls, tokens and cost to expect.", rich_help_panel=_PANEL
    ),
]
_MaxCalls = Annotated[
    int | None,
    typer.Option(
        min=0, metavar="N", help="Stop after N calls. A rerun continues.", rich_help_panel=_PANEL
    ),
]
_MaxCost = Annotated[
    float | None,
    typer.Option(
        min=0,
        metavar="X",
        help="Stop before this cost, by each role's `price`.",
        rich_help_panel=_PANEL,
    ),
]


def with_caps(command: Callable[..., None]) -> Callable[..., None]:
    def run(max_calls: int | None = None, max_cost: float | None = None, **flags: Any) -> None:
        from autorule.llm import budget

        ranks = process_count()  # Each keeps to its share.
        budget.begin(budget.Budget(max_calls and max_calls // ranks, max_cost and max_cost / ranks))
        try:
            command(**flags)
        finally:
            if not flags["dry_run"] or any(each.calls for each in budget.current().spent.values()):
                print_bill()

    return options.extended(command, run, max_calls=_MaxCalls, max_cost=_MaxCost)


def print_bill() -> None:
    """Once, and only where an endpoint was opened."""
    from autorule.llm import budget

    spent = budget.current().spent
    who = "Spent by the first process" if process_count() > 1 else "Spent"
    sys.stdout.flush()
    for role, each in spent.items():
        logger.info(f"{who} on the {role.replace('_', ' ')}: {each}.")
    if len(costs := [each.cost for each in spent.values() if each.cost is not None]) > 1:
        logger.info(f"The cost in all: {budget.money(sum(costs))}.")
    budget.begin(budget.Budget())


def print_forecast(forecast: "Forecast") -> None:
    if forecast.steps:
        print_steps(forecast.steps)
        print("\nThese are estimates, at four characters a token and with a guess at each answer.")
        print("Saved answers are left out, and so are retries.")
    else:
        print("There are 0 calls to make.")
    for note in forecast.notes:
        print(printable(note))
    print("No call was made.")


def print_steps(steps: "list[Step]") -> None:
    from autorule.llm.budget import money

    def row(name: str, parts: "list[Step]") -> list[str]:
        counts = (
            f"{sum(column):,}" for column in zip(*(each.counts for each in parts), strict=True)
        )
        costs = [each.cost for each in parts]
        cost = "no price" if None in costs else money(sum(filter(None, costs)))
        return [name, *counts, *[cost] * has_prices]

    served = [each for each in steps if each.is_served]
    has_prices = any(each.price for each in steps)
    rows = [
        row(s.name + " (local, not in the sum)" * bool(served and not s.is_served), [s])
        for s in steps
    ]
    header = ["Step", "Calls", "Prompt tokens", "Output tokens", "Output at the limit"]
    print_table([*header, *["Cost"] * has_prices], [*rows, row("all", served or steps)])
