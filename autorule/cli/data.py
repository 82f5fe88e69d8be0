"""The commands that work on a file of pairs or of replies."""

import json
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

import typer

import autorule
from autorule.cli import display, next_step, options
from autorule.cli.display import one_line, percent, print_row, print_table
from autorule.core.config import Config
from autorule.core.logs import printable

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
@options.with_settings("dataset columns skip_bad_rows")
def inspect(
    settings: Config,
    dataset: Source,
    as_json: options.AsJson = False,
) -> None:
    """Show the layout, counts, drops, lengths and a sample. Check that its winner is right."""
    found = autorule.inspect_pairs(config=settings)
    if as_json:
        print(json.dumps(asdict(found), indent=2))
        return
    _print_report(asdict(found))
    if found.power:
        print(f"\n{found.power}")
        next_step.name("extract", *next_step.same_data(settings), "--out", f"runs/{found.name}")


@app.command()
@options.with_settings("dataset columns skip_bad_rows")
def export(
    settings: Config,
    dataset: Source,
    split: Annotated[Part | None, typer.Option(help="Write this split alone.")] = None,
) -> None:
    """Write the usable rows to stdout, as JSONL in TRL's conversational form."""
    autorule.export_pairs(split=split, write=print_row, config=settings)


@app.command()
@options.with_settings("dataset rules judge judge_url columns skip_bad_rows")
def review(
    settings: Config,
    dataset: Source,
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
    probabilities: options.ByProbability = None,
) -> None:
    """Write each row with its margin by the rules, the likeliest wrong labels first."""
    found = autorule.review_pairs(
        keep=keep or (), relabel=relabel, min_margin=min_margin, by=by or (),
        probabilities=probabilities, write=print_row, config=settings,
    )  # fmt: skip
    display.print_review(found)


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


@options.with_settings("rules judge judge_url reward_model")
def score(
    settings: Config,
    input_file: options.Input,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add how likely each rule is to be met.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add a chat judge's reasons, at a call a verdict.")
    ] = False,
    columns: Annotated[
        list[str] | None,
        options.flag(
            "FIELD=COLUMN", "Name the column of prompt, system, response or rules.", "--map"
        ),
    ] = None,
) -> None:
    """Check replies against rules, and print one JSON row for each."""
    autorule.score_replies(
        replies=input_file, probabilities=probabilities, explain=explain, columns=columns,
        write=print_row, config=settings,
    )  # fmt: skip


@options.with_settings("rules judge judge_url reward_model")
def rank(
    settings: Config,
    input_file: Annotated[str, options.flag("FILE", "Rows of prompt and responses.", "--input")],
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Write each row's best and worst, as a pair for DPO.")
    ] = False,
    min_margin: options.MinMargin = 0,
    probabilities: options.ByProbability = None,
    columns: Annotated[
        list[str] | None,
        options.flag(
            "FIELD=COLUMN", "Name the column of prompt, system, responses or rules.", "--map"
        ),
    ] = None,
) -> None:
    """Pick the best of several replies to each prompt, or make DPO pairs of them."""
    autorule.rank_replies(
        replies=input_file, as_pairs=pairs, min_margin=min_margin, probabilities=probabilities,
        columns=columns, write=print_row, config=settings,
    )  # fmt: skip


@options.with_settings("judge judge_url")
def compare_layouts(
    settings: Config,
    input_file: options.Input,
    rules: options.Rules = "general",
) -> None:
    """Report how well a judge's verdicts agree between the fast layout and the paper's."""
    print(json.dumps(autorule.compare_layouts(str(rules), input_file, config=settings), indent=2))
