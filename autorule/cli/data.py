"""`autorule data`."""

import json
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autorule.cli import next_step, options
from autorule.cli.display import one_line, percent, print_table
from autorule.core.config import Config
from autorule.core.logs import logger, printable

if TYPE_CHECKING:
    from autorule.data import Splits

app = typer.Typer(no_args_is_help=True, help="Look at preference data, and convert it.")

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
    from autorule.data.checklists import as_rows

    splits, _ = _load(source, config, assignments, columns, skip_bad_rows)
    logger.info(str(splits))
    parts = [part for name, part in splits.parts.items() if split in (None, name)]
    for scan in {id(part.source): part.source for part in parts}.values():
        for each in scan.stream([e for part in parts if part.source is scan for e in part.entries]):
            row: dict[str, Any] = {"prompt": each} if isinstance(each, tuple) else each.columns
            if splits.checklist_inputs:
                row["rules"] = as_rows(splits.checklist(row["prompt"]))
            print(json.dumps(row))


def _load(
    source: str, file: str | None, assignments: list[str] | None, columns: Any, skip: bool | None
) -> tuple["Splits", Config]:
    from autorule.data import load_splits

    config = options.settings(
        file, assignments, dataset=source, columns=columns, skip_bad_rows=skip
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
