"""Flags that several commands share. Most are shorthand for one `--set`; the rest keep a budget."""

import sys
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

import autorule
from autorule.cli.display import print_table
from autorule.core.config import Config
from autorule.core.errors import UsageError
from autorule.core.files import known_encoding, stated_encoding
from autorule.core.hardware import keep_to_one_gpu
from autorule.core.logs import logger, printable, process_count
from autorule.core.schema import parse_assignments

if TYPE_CHECKING:
    from autorule.llm.dry_run import CallEstimate, Step

_PANEL = "Budget"
_DryRun = Annotated[
    bool | None,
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


def flag(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


ConfigFile = Annotated[str | None, flag("FILE", "A YAML config: a path, or a bundled name.")]
Assignments = Annotated[list[str] | None, flag("KEY=VALUE", "Override one setting.", "--set")]
SOURCES = "A file, folder or glob; - for stdin; a Hub id; or ultrafeedback, mt-bench, helpdesk."
Dataset = Annotated[str | None, flag("SOURCE", SOURCES)]
Judge = Annotated[
    str | None, flag("MODEL", "A chat, entailment or distilled model to check rules.")
]
JudgeUrl = Annotated[str | None, flag("URL", "Its OpenAI base URL, usually ending in /v1.")]
Rules = Annotated[str | None, flag("FILE", "A rule file, or a name from `autorule rules list`.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")]
Input = Annotated[str, flag("FILE", "JSONL rows of prompt and response.", "--input")]
ByProbability = Annotated[
    bool | None,
    typer.Option(
        "--probabilities/--verdicts",
        help="Count a rule by how likely it is met (the default), or as 0 or 1.",
    ),
]
MinMargin = Annotated[
    float, typer.Option(min=0, metavar="M", help="A smaller lead counts as a tie.")
]
GpuMemory = Annotated[
    float | None,
    typer.Option(min=1, metavar="GIB", help="With --dry-run: plan for GPUs of this size."),
]
Out = Annotated[str | None, flag("DIR", "The run directory. An existing run keeps its settings.")]
Difficulty = Annotated[
    str | None, flag("CSV", "AlpacaEval's instruction difficulties, for length control.")
]
_POLICY = "A model, folder or adapter; URL or MODEL@URL; or a file of replies."

# Each is shorthand for one setting, which `pipeline.settings.SHORTHANDS` names.
_SETTING_FLAGS: dict[str, Any] = {
    "dataset": Dataset,
    "columns": Annotated[
        list[str] | None, flag("FIELD=COLUMN", "Name a column, as in chosen=better.", "--map")
    ],
    "skip_bad_rows": Annotated[
        bool | None, typer.Option("--skip-bad-rows", help="Count broken rows, and go on.")
    ],
    "out": Out,
    "pairs": Annotated[int | None, flag("N", "How many training pairs the teacher studies.")],
    "teacher": Annotated[str | None, flag("MODEL", "The model that writes the rules.")],
    "teacher_url": Annotated[
        str | None, flag("URL", "Its OpenAI base URL, usually ending in /v1.")
    ],
    "rules": Rules,
    "policy": Annotated[str | None, flag("MODEL", "The model to train.")],
    "reward_model": Annotated[str | None, flag("MODEL", "A ready reward model, used as it is.")],
    "judge": Judge,
    "judge_url": JudgeUrl,
    "keep": Annotated[
        str | None,
        flag("FILE", "Your own rules. They join the others, and are never dropped."),
    ],
    "max_rules": Annotated[int | None, flag("N", "Keep the best N rules at most.")],
    "weights": Annotated[
        bool | None, typer.Option("--weights", help="Fit a non-negative weight for each rule.")
    ],
    "refine": Annotated[
        int | None, flag("N", "Rounds of seeking new rules in the pairs that these miss.")
    ],
    "policies": Annotated[list[str] | None, flag("P", f"{_POLICY} Repeatable.", "--policy")],
    "baseline": Annotated[
        str | None, flag("B", "The same, or `chosen` for the pairs' chosen replies.")
    ],
    "prompts": Annotated[
        str | None,
        flag("SOURCE", "Prompts, pairs (their test split), alpaca-eval or mt-bench."),
    ],
    "evaluator": Annotated[str | None, flag("MODEL", "A chat model or a reward model.")],
    "evaluator_url": JudgeUrl,
    "difficulty": Difficulty,
}


def _state_encoding(name: str | None) -> str | None:
    try:
        stated_encoding.set(name and known_encoding(name))
    except ValueError as error:
        raise UsageError(f"--encoding: {error}") from None
    return name


_ENCODING = typer.Option(
    metavar="NAME", callback=_state_encoding, help="Of your text files, if the guess is wrong."
)


def with_encoding(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--encoding`. The readers look it up, so the command need not pass it on."""

    def run(encoding: str | None = None, **flags: Any) -> None:
        command(**flags)

    return extended(command, run, encoding=Annotated[str | None, _ENCODING])


def extended(command: Callable[..., None], wrapper: Any, **kinds: Any) -> Callable[..., None]:
    """Show Typer a wrapper as its command, with more flags."""
    own = signature(command)
    kept = [each for name, each in own.parameters.items() if name != "settings"]
    added = [
        Parameter(n, Parameter.KEYWORD_ONLY, default=None, annotation=k) for n, k in kinds.items()
    ]
    wrapper = wraps(command)(wrapper)
    wrapper.__signature__ = own.replace(parameters=[*kept, *added])
    wrapper.__annotations__ = command.__annotations__ | kinds
    return wrapper


def with_settings(
    names: str, stage: str = "grpo", default: str | None = None, on_one_gpu: bool = False
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these flags, `--config` and `--set`. It gets what they make, as `settings`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = signature(command).parameters

        def run(config: str | None, assignments: list[str] | None, **flags: Any) -> None:
            if on_one_gpu:
                keep_to_one_gpu()
            named = {
                name: flags[name] if name in own else flags.pop(name) for name in names.split()
            }
            how: dict[str, Any] = {
                "stage": stage,
                "default": default,
                "for_gpu": bool(flags.get("gpu_memory")),
            }
            command(settings(config, assignments, **how, **named), **flags)

        file = Annotated[str | None, flag("FILE", f"A YAML config. For a new run: {default}.")]
        added = {name: _SETTING_FLAGS[name] for name in names.split() if name not in own}
        return extended(
            command, run, **added, config=file if default else ConfigFile, assignments=Assignments
        )

    return decorate


def settings(
    file: str | None,
    assignments: list[str] | None,
    *,
    stage: str = "grpo",
    default: str | None = None,
    for_gpu: bool = False,
    **flags: Any,
) -> Config:
    from autorule.pipeline.settings import SHORTHANDS, load_config

    overrides = {
        SHORTHANDS[name]: value for name, value in flags.items() if value not in (None, [])
    }
    if encoding := stated_encoding.get():  # So that a run keeps it.
        overrides["data.encoding"] = encoding
    overrides = {**parse_assignments(assignments or []), **overrides}
    return load_config(file, overrides, stage=stage, default=default, for_gpu=for_gpu)


def with_budget(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the caps, and `--dry-run` unless it has one of its own."""
    has_own = "dry_run" in signature(command).parameters

    def run(max_calls: int | None = None, max_cost: float | None = None, **flags: Any) -> None:
        from autorule.llm import budget

        is_dry = flags["dry_run"] if has_own else flags.pop("dry_run")
        with budget.keeping_to(budget.shared_out(max_calls, max_cost)) as own:
            try:
                if is_dry and not has_own:
                    _print_estimate(autorule.estimate_calls(command, **flags))
                else:
                    command(**flags)
            finally:
                if not is_dry or any(each.calls for each in own.spent.values()):
                    print_bill()

    added: dict[str, Any] = {} if has_own else {"dry_run": _DryRun}
    return extended(command, run, **added, max_calls=_MaxCalls, max_cost=_MaxCost)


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
    spent.clear()


def _print_estimate(estimate: "CallEstimate") -> None:
    if estimate.steps:
        print_steps(estimate.steps)
        print("\nThese are estimates, at four characters a token and with a guess at each answer.")
        print("Saved answers are left out, and so are retries.")
    else:
        print("There are 0 calls to make.")
    for note in estimate.notes:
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
