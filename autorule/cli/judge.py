"""The commands that measure a judge, fit its thresholds, and distil it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import autorule
from autorule.cli import next_step, options
from autorule.cli.display import one_line, print_table
from autorule.core.config import Config
from autorule.core.errors import UsageError

if TYPE_CHECKING:
    from autorule.judge.agreement import Agreement
    from autorule.judge.checking import JudgeCheck

app = typer.Typer(
    name="judge", no_args_is_help=True, help="Measure a judge, fit its thresholds, or distil it."
)

_LABELS = "Rows of prompt, response and labels; in a sheet, a column for each rule id."
LabelsFile = Annotated[Path, options.flag("FILE", _LABELS)]
_HEADINGS = {"auc": "AUC", "balanced_accuracy": "Balanced accuracy", "kappa": "Kappa"}


@app.command()
def check(
    labels: LabelsFile,
    rules: options.Rules = None,
    judge: Annotated[
        list[str] | None, options.flag("MODEL", "A model or a base URL. Repeat it to compare.")
    ] = None,
    judge_url: options.JudgeUrl = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Measure judges against labels: what to trust, what to calibrate, and what they cost."""
    from autorule.llm import dry_run

    candidates = [
        options.settings(config, assignments, rules=rules, **_judge_flags(name, judge_url))
        for name in judge or [""]
    ]
    checks = []
    for settings in candidates:
        with dry_run.going_on():
            checks.append(autorule.check_judge(labels=labels, config=settings))
    dry_run.end()
    if as_json:
        reports = [each.as_json() for each in checks]
        print(json.dumps({**reports[0], "judges": reports}, indent=2))
        return
    for each in checks:
        _print_check(each)
    rows = [
        [_name(each), *_cells(each.mean), f"{each.seconds_per_reply:.3g}", _trusted(each)]
        for each in checks
    ]
    print(f"Means over rules, on {checks[0].mean.auc.n} replies, with 95% intervals:\n")
    print_table(["Judge", *_HEADINGS.values(), "Seconds a reply", "Rules trusted"], rows)


@app.command()
@options.with_settings("rules judge judge_url")
def calibrate(
    settings: Config,
    labels: LabelsFile,
    out: Annotated[Path, options.flag("FILE", "The new rule file, ending in .yaml.")],
) -> None:
    """Fit each rule's threshold to labels, and write a child rule file."""
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise UsageError(f"--out takes a rule file that ends in .yaml, not {out}.")
    if out.exists():
        raise UsageError(f"{out} exists, and rule files are never rewritten. Choose another --out.")
    child, found = autorule.calibrate_judge(labels=labels, config=settings)
    child.save(out)

    after = {rule.id: rule.passes_above for rule in child.rules}
    rows = []
    for each in found.rules:
        old, new = each.rule.passes_above, after[each.rule.id]
        balanced = [_cells(agreement)[1] for agreement in (each.agreement, each.calibrated)]
        rows.append([each.rule.id, *balanced, f"{old}, kept" if new == old else f"{old} to {new}"])
    rows.append(["Mean", _cells(found.mean)[1], _cells(found.calibrated)[1], ""])
    print_table(["Rule", "Balanced accuracy", "Fitted, by cross-validation", "Threshold"], rows)
    print(f"\nWrote {out}: version {child.version}, for the judge {_name(found)}.")


@app.command()
def distill(
    out: Annotated[Path, options.flag("DIR", "A new folder for the judge.")],
    rules: options.Rules = None,
    labels: Annotated[str | None, options.flag("FILE", _LABELS)] = None,
    input_file: Annotated[
        str | None, options.flag("FILE", "Rows of prompt and response, for --judge.", "--input")
    ] = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    base: Annotated[str | None, options.flag("MODEL", "The pretrained encoder.")] = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
) -> None:
    """Train a judge that checks all rules in one pass, on labels, on a judge, or on both."""
    settings = options.settings(config, assignments, rules=rules, base=base, labels=labels)
    result = autorule.distill_judge(
        out=out, replies=input_file, judge=judge, judge_url=judge_url, config=settings
    )
    for each in result.validations:
        print(f"Agreement with {each.source}, on {each.rows} replies to held-out prompts:\n")
        print_table(each.HEADER, each.table())
        print()
    print(f"Wrote {out}. {result.cuts}")
    replies = input_file or labels or "replies.jsonl"
    next_step.name("score", "--rules", settings.rules, "--judge", out, "--input", replies)


def _judge_flags(name: str, url: str | None) -> dict[str, Any]:
    if name.startswith(("http://", "https://")):
        return {"judge_url": name}
    return {"judge": name or None, "judge_url": url}


def _print_check(check: "JudgeCheck") -> None:
    print(f"{_name(check)}\n")
    rows = [
        [
            each.rule.id,
            *_cells(each.agreement),
            "-" if each.pass_rate is None else f"{each.pass_rate:.0%}",
            f"{each.label_rate:.0%}",
            each.advice,
        ]
        for each in check.rules
    ]
    print_table(["Rule", *_HEADINGS.values(), "Judge passes", "Labels pass", "Verdict"], rows)
    if shortened := sum(check.verdicts.shortened):
        print(f"\n{shortened} conversations were shortened to fit this judge.")
    for each in check.rules:
        if each.disagreements:
            print(f"\nSurest mistakes on {one_line(each.rule.id)}: {one_line(each.rule.text)}")
        for wrong in each.disagreements:
            print(f"  {one_line(wrong.place)}: label {wrong.label}, judge {wrong.probability:.3f}")
            print(f"    {one_line(wrong.response.text, 200)}")
    print()


def _name(check: "JudgeCheck") -> str:
    return one_line(check.judge.partition("@")[0])


def _trusted(check: "JudgeCheck") -> str:
    return f"{sum(each.advice == 'trust it' for each in check.rules)} of {len(check.rules)}"


def _cells(agreement: "Agreement | None") -> list[str]:
    return [getattr(agreement, name).as_decimal() if agreement else "-" for name in _HEADINGS]
