"""`autorule data`."""

import json
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autorule.cli import findings, next_step, options, spending
from autorule.cli.display import one_line, percent, print_table
from autorule.core.config import Config
from autorule.core.files import json_line
from autorule.core.logs import logger, printable

if TYPE_CHECKING:
    from autorule.data import Splits

app = typer.Typer(
    name="data", no_args_is_help=True, help="Inspect pairs, review their labels, or convert them."
)

Source = Annotated[str, typer.Argument(metavar="SOURCE", help=options.SOURCES)]

_WHAT_WAS_DONE = {
    "repeated": "one copy is kept",
    "outvoted by opposite votes": "the majority's pair is kept",
    "broken": "skipped",
}


class Part(StrEnum):
    train = "train"
    select = "select"
    test = "test"


class Kept(StrEnum):
    agree = "agree"
    disagree = "disagree"
    tied = "tied"


@app.command()
def inspect(
    source: Source,
    as_json: options.AsJson = False,
    columns: options.Columns = None,
    skip_bad_rows: options.SkipBadRows = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Show the layout, counts, drops, lengths and a sample. Check that its winner is right."""
    from autorule.data import inspection
    from autorule.data.inspection import Power

    splits, settings = _load(source, config, assignments, columns, skip_bad_rows)
    report = inspection.inspect(splits)
    power = Power.of(splits, settings.select) if splits.has_pairs else None
    if as_json:
        print(json.dumps({**report, "power": power and asdict(power)}, indent=2))
    else:
        _print_report(report)
    if power and not as_json:
        print(f"\n{power}")
        next_step.name("extract", *next_step.same_data(settings), "--out", f"runs/{splits.name}")


@app.command()
def export(
    source: Source,
    split: Annotated[Part | None, typer.Option(help="Write this split alone.")] = None,
    columns: options.Columns = None,
    skip_bad_rows: options.SkipBadRows = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Write the usable rows to stdout, as JSONL in TRL's conversational form."""
    from autorule.data.export import exported

    splits, _ = _load(source, config, assignments, columns, skip_bad_rows)
    logger.info(str(splits))
    for row in exported(splits, [p for name, p in splits.parts.items() if split in (None, name)]):
        print(json_line(row))


@app.command()
def review(
    source: Source,
    rules: options.Rules = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    keep: Annotated[
        list[Kept] | None, typer.Option(help="Write only such rows. Repeatable.")
    ] = None,
    relabel: Annotated[
        bool, typer.Option("--relabel", help="Swap the pairs that the rules disagree with.")
    ] = False,
    min_margin: options.MinMargin = 0,
    by: Annotated[
        list[str] | None, options.flag("COLUMN", "Break the results down by it. Repeatable.")
    ] = None,
    probabilities: options.ByProbability = True,
    dry_run: spending.DryRun = False,
    columns: options.Columns = None,
    skip_bad_rows: options.SkipBadRows = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Write each row with its margin by the rules, the likeliest wrong labels first."""
    from autorule.audit.review import Review
    from autorule.llm.forecast import Forecast

    flags = {"rules": rules, "judge": judge, "judge_url": judge_url}
    splits, settings = _load(source, config, assignments, columns, skip_bad_rows, **flags)
    settings = settings.with_values({"reward.probabilities": probabilities})
    found = Review(settings, splits, min_margin, by or ())
    if dry_run:
        found.foresee(forecast := Forecast())
        spending.print_forecast(forecast)
        return
    options.quieten(settings)
    for line in found.lines(keep or (), relabel):
        print(line)
    findings.print_review(found)


def _load(
    source: str,
    file: str | None,
    assignments: list[str] | None,
    columns: Any,
    skip: bool | None,
    **flags: Any,
) -> tuple["Splits", Config]:
    from autorule.data import load_splits

    config = options.settings(
        file, assignments, dataset=source, columns=columns, skip_bad_rows=skip, **flags
    )
    return load_splits(config.data, config.seed, for_training=False), config


def _print_report(report: dict[str, Any]) -> None:
    sizes = ", ".join(f"{count:,} {name}" for name, count in report["splits"].items())
    kept = f"{report['pairs']:,} pairs on " if report["pairs"] else ""
    print(printable(f"{report['name']}: {report['rows']:,} rows"))
    print(f"Layout: {'; '.join(report['layouts'])}")
    if report["unused_columns"]:
        print(printable(f"Columns not used: {', '.join(report['unused_columns'])}"))
    print(f"Kept: {kept}{report['prompts']:,} prompts ({sizes})")
    for reason, count in report["dropped"].items():
        print(f"  {count:,} {reason}: {_WHAT_WAS_DONE.get(reason, 'dropped')}")
    if report["longer_wins"]:
        print(f"The longer reply wins: {percent(report['longer_wins'])}\n")
    else:
        print("No replies were found. If they are there, name their columns with --map.\n")
    rows = [
        [name.capitalize(), *(f"{value:,}" for value in points.values())]
        for name, points in report["characters"].items()
    ]
    print_table(["Characters", "Median", "95th percentile", "Longest"], rows)
    print("\nA sample:")
    for name, messages in report["sample"].items():
        for message in messages:
            print(
                f"  {name.capitalize():<8} {message['role']}: {one_line(message['content'], 300)}"
            )
