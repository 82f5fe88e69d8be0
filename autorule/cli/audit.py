"""`autorule audit` and `autorule select`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from autorule.cli import findings, next_step, options, spending
from autorule.core.config import Config
from autorule.core.errors import UsageError
from autorule.core.logs import logger
from autorule.core.run import Run
from autorule.rules import ruleset


def audit(
    rules: options.Rules = None,
    dataset: options.Dataset = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    reward_model: options.RewardModel = None,
    examples: Annotated[
        bool, typer.Option("--examples", help="Also print pairs for and against each rule.")
    ] = False,
    against: Annotated[
        Path | None, options.flag("DIR", "An earlier audit's run. Shows what has changed since.")
    ] = None,
    dry_run: spending.DryRun = False,
    columns: options.Columns = None,
    skip_bad_rows: options.SkipBadRows = None,
    out: options.Out = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Measure rules on held-out pairs, and try to game them."""
    settings, splits, run = _prepare(
        "audit", out, config, assignments,
        rules=rules, dataset=dataset, judge=judge, judge_url=judge_url, reward_model=reward_model,
        columns=columns, skip_bad_rows=skip_bad_rows,
    )  # fmt: skip

    from autorule.audit import revisions
    from autorule.pipeline import api, jobs

    own = run.stage("audit").path
    earlier = against and revisions.find_audit(against)  # Before anything is paid for.
    if dry_run:
        spending.print_forecast(jobs.foresee("audit", settings, splits, run))
        return
    api.audit_rules(str(settings.rules), splits, config=settings, out=run.path)
    findings.print_audit(run, examples=examples)
    if earlier and not earlier.samefile(own):
        findings.print_comparison(revisions.compare(earlier, own), earlier)
    elif kept := revisions.earlier_audits(run):
        try:
            findings.print_comparison(revisions.compare(kept[-1], own), kept[-1])
        except UsageError as error:
            logger.warning(str(error))
    elif earlier:
        findings.print_comparison(revisions.compare(own, own), own)
    next_step.after("audit", run)


def select(
    rules: options.Rules = None,
    dataset: options.Dataset = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    reward_model: options.RewardModel = None,
    keep: Annotated[
        str | None,
        options.flag("FILE", "Your own rules. They join the others, and are never dropped."),
    ] = None,
    max_rules: Annotated[int | None, options.flag("N", "Keep the best N rules at most.")] = None,
    weights: Annotated[
        bool | None, typer.Option("--weights", help="Fit a non-negative weight for each rule.")
    ] = None,
    refine: Annotated[
        int | None, options.flag("N", "Rounds of seeking new rules in the pairs that these miss.")
    ] = None,
    pairs: options.Pairs = None,
    teacher: options.Teacher = None,
    teacher_url: options.TeacherUrl = None,
    dry_run: spending.DryRun = False,
    columns: options.Columns = None,
    skip_bad_rows: options.SkipBadRows = None,
    out: options.Out = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Keep the rules that predict the labels, in DIR/select or as the next version in ./rules."""
    settings, splits, run = _prepare(
        "select", out, config, assignments,
        rules=rules, dataset=dataset, judge=judge, judge_url=judge_url, reward_model=reward_model,
        keep=keep, max_rules=max_rules, weights=weights, refine=refine, pairs=pairs,
        teacher=teacher, teacher_url=teacher_url, columns=columns, skip_bad_rows=skip_bad_rows,
    )  # fmt: skip

    from autorule.pipeline import api, jobs

    if dry_run:
        spending.print_forecast(jobs.foresee("select", settings, splits, run))
        return
    child = api.select_rules(str(settings.rules), splits, config=settings, out=run.path)
    findings.print_selection(run, run.selected_rules if out else ruleset.publish(child))
    next_step.after("select", run)


def _prepare(stage: str, out: str | None, *arguments: Any, **flags: Any) -> tuple[Config, Any, Run]:
    """The settings, the splits and the run."""
    from autorule.pipeline import jobs

    config = options.settings(*arguments, stage=stage, out=out, **flags)
    if config.rules is None:
        raise UsageError("No rule file is named. Pass --rules; `autorule rules list` shows some.")
    config = config.with_values({"rules": ruleset.find(config.rules)})
    splits = jobs.load_data(config)
    return config, splits, jobs.run_for(stage, config, splits, out)
