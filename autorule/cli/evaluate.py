"""`autorule eval`, `winrate` and `report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from autorule.cli import findings, next_step, options, spending
from autorule.core.errors import UsageError
from autorule.core.run import Run

_POLICY = "A model, folder or adapter; URL or MODEL@URL; or a file of replies."
Difficulty = Annotated[
    str | None, options.flag("CSV", "AlpacaEval's instruction difficulties, for length control.")
]


def evaluate(
    policies: Annotated[
        list[str] | None, options.flag("P", f"{_POLICY} Repeatable.", "--policy")
    ] = None,
    baseline: Annotated[
        str | None, options.flag("B", "The same, or `chosen` for the pairs' chosen replies.")
    ] = None,
    prompts: Annotated[
        str | None,
        options.flag("SOURCE", "Prompts, pairs (their test split), alpaca-eval or mt-bench."),
    ] = None,
    evaluator: Annotated[
        str | None, options.flag("MODEL", "A chat model or a reward model.")
    ] = None,
    evaluator_url: options.JudgeUrl = None,
    difficulty: Difficulty = None,
    rules: options.Rules = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    dataset: options.Dataset = None,
    dry_run: spending.DryRun = False,
    out: options.Out = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Compare policies with a baseline on held-out prompts."""
    settings = options.settings(
        config, assignments, out=out, policies=policies, baseline=baseline,
        prompts=prompts, evaluator=evaluator, evaluator_url=evaluator_url, difficulty=difficulty,
        rules=rules, judge=judge, judge_url=judge_url, dataset=dataset,
    )  # fmt: skip

    from autorule.pipeline import jobs

    splits, run = jobs.evaluation(settings, out)
    if dry_run:
        spending.print_forecast(jobs.foresee("eval", settings, splits, run))
        return
    jobs.run_one("eval", settings, splits, run)
    findings.print_evaluation(run)
    next_step.after("eval", run)


def winrate(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Annotations, or eval/judgments.jsonl.")
    ],
    difficulty: Difficulty = None,
    policy: Annotated[
        str | None, options.flag("NAME", "Which one, if the file has several.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Compute plain and length-controlled win rates from saved annotations."""
    from autorule.evaluation.winrate import read_annotations, read_difficulties, summarise

    groups = read_annotations(file)
    name = policy or next(iter(groups))
    if name not in groups or (policy is None and len(groups) > 1):
        raise UsageError(f"{file} holds {', '.join(groups)}. Choose one with --policy.")
    result = summarise(groups[name], read_difficulties(Path(difficulty)) if difficulty else None)
    if as_json:
        print(json.dumps({"policy": name, **result}, indent=2))
    else:
        findings.print_win_rates({name: result})


def report(
    directories: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="One run or several.")
    ],
    text: Annotated[
        bool, typer.Option(help="Without it, no pair, chain or reply is included.")
    ] = True,
    output: Annotated[
        Path | None, options.flag("FILE", "Default: the first DIR's report.html.")
    ] = None,
) -> None:
    """Write one self-contained HTML page."""
    from autorule.report import write_report

    print(write_report([Run(each) for each in directories], output, with_text=text))
    next_step.after_report(Run(directories[0]))
