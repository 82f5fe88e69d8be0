"""Tables, rules, plans and findings, as people read them in a terminal."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autorule.core import migrations
from autorule.core.config import SATURATED
from autorule.core.files import json_line, read_json, read_jsonl
from autorule.core.logs import logger, printable
from autorule.core.models import gibibytes
from autorule.core.run import Run
from autorule.core.stats import Estimate
from autorule.report.view import RunView
from autorule.rules import Rule, RuleSet

if TYPE_CHECKING:
    from autorule.audit.revisions import Comparison
    from autorule.curation.review import Outcome, ReviewResult

_WAYS = {
    "rules": "These rules",
    "parent": "The parent's rules",
    "longer": "The longer reply wins",
    "reward_model": "The reward model",
    "reward_model_and_rules": "The reward model plus rules",
}
_DIFFERENCES = {
    "rules_over_parent": "These rules, less the parent's",
    "rules_over_longer": "These rules, less the longer reply",
    "rules_added_to_reward_model": "What the rules add to the reward model",
}
_EXAMPLES, _GROUPS = 3, 50
_OUTCOMES: "tuple[Outcome, ...]" = ("agree", "disagree", "tied", "unscored")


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


def print_row(row: dict[str, Any]) -> None:
    print(json_line(row), flush=True)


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


def print_training(plan: Any) -> None:
    columns, work = ("steps", "rows", "dropped", "cut"), plan.stats
    rows = [
        [name, *(f"{getattr(each, key) or 0:,}" for key in columns)] for name, each in work.items()
    ]
    print_table(["Stage", *(key.capitalize() for key in columns)], rows)
    if grpo := work.get("grpo"):
        print(
            f"\nGRPO judges {grpo.responses:,} replies: about {grpo.judge_tokens:,} judge "
            "tokens, if every reply reaches its length limit."
        )
    launcher, hardware, capacity = plan.target
    if peaks := plan.memory:
        of = f", of {gibibytes(capacity)}" if capacity else ""
        print(f"\nEstimated peak for each process, on {hardware}{of}:")
        roles = dict.fromkeys(role for parts in peaks.values() for role in parts)
        sizes = {role: [parts[role] for parts in peaks.values()] for role in roles}
        sizes["All"] = [parts.total() for parts in peaks.values()]
        print_table(["", *peaks], [[role, *map(gibibytes, row)] for role, row in sizes.items()])
        print(f"\nModels and checkpoints will take about {gibibytes(plan.disk_bytes)} of disk.")
    if not plan.problems:
        print(f"The settings fit {launcher}. Nothing was trained.")


def print_audit(run: Run, *, examples: bool = False) -> None:
    path = run.stage("audit").metrics
    metrics = migrations.audit_metrics(read_json(path))
    rule_set = metrics["rule_set"]
    rules = [{**rule, "text": rule["label"]} for rule in metrics["rules"]]
    pairs = "pairs of other data," if metrics["transfer"] else "held-out pairs of"
    print(
        printable(
            f"\n{rule_set['name']} version {rule_set['version']} on {metrics['pairs']} {pairs} "
            f"{metrics['dataset']}. In brackets are 95% intervals.\n"
        )
    )
    _print_rules(rules)
    if "probes" in rules[0]:
        _print_probes(rules)
    if examples:
        _print_examples(rules, run)
    print()
    _print_accuracies(metrics["accuracies"])
    print()
    _print_targets(metrics)
    conclusion = metrics["conclusion"]
    print(f"\n{conclusion['finding']}\nAdvice: {conclusion['next']}\nEvery figure is in {path}")


def print_comparison(found: "Comparison") -> None:
    print(printable(f"\nSince the audit in {found.earlier}:\n"))
    if found.rules:
        rows = [[r.what, r.rule, compact(r.before), compact(r.after)] for r in found.rules]
        print_table(["Change", "Rule", "Agreement then", "Now"], rows)
        print()
    change = found.change
    rows = [
        ["Then", str(found.before)],
        ["Now", str(found.after)],
        ["Paired change", _points(asdict(change))],
    ]
    print_table([f"Pair accuracy on {change.n} pairs", ""], rows)
    verdict = "a gain" if change.low > 0 else "a loss" if change.high < 0 else "no clear change"
    print(f"\n{found.better} pairs came out better and {found.worse} worse, which is {verdict}.")
    if all(found.judges) and len({*found.judges}) > 1:
        print(printable("The judge changed too: {} to {}.".format(*found.judges)))


def print_review(review: "ReviewResult") -> None:
    """On stderr, since the rows are on stdout."""
    counts = review.counts
    unscored = f" {counts['unscored']:,} rows could not be scored." if counts["unscored"] else ""
    logger.info(
        f"The rules agree with {counts['agree']:,} labels, disagree with {counts['disagree']:,}, "
        f"and find {counts['tied']:,} pairs tied.{unscored}"
    )
    for column, groups in review.groups.items():
        largest = sorted(groups.items(), key=lambda each: -len(each[1].outcomes))[:_GROUPS]
        rows = [
            [
                one_line(value, 60),
                *(f"{group.outcomes.count(each):,}" for each in _OUTCOMES),
                str(group.accuracy or "-"),
            ]
            for value, group in largest
        ]
        print(file=sys.stderr)
        header = [column, *map(str.capitalize, _OUTCOMES), "Pair accuracy"]
        print_table(header, rows, sys.stderr)
        if len(groups) > _GROUPS:
            logger.info(f"These are the largest of {len(groups):,} groups.")


def print_selection(run: Run, rule_file: Path, *, with_test: bool = True) -> None:
    child = RuleSet.load(run.selected_rules)
    assert child.selection
    dropped, alpha = child.selection.dropped, child.selection.suggested_alpha
    tried = len(child.rules) + len(dropped)
    print(f"\nKept {len(child.rules)} of {tried} rules, on {child.selection.pairs} select pairs.\n")
    rows = [
        [r.label, "exact" if r.check else f"{r.passes_above:g}", weight_of(r)] for r in child.rules
    ]
    print_table(["Kept", "Threshold", "Weight"], rows)
    if dropped:
        print()
        print_table(["Dropped", "Why"], [[d.text, f"{d.reason}: {d.detail}"] for d in dropped])
    if with_test and (test := read_json(run.stage("select").metrics)["test"]):
        print("\nOn the test split, with 95% intervals:\n")
        _print_accuracies(test)
    print()
    if alpha is not None:
        print(f"The rules and the reward model would weigh the same at reward.alpha={alpha:g}.")
    print(printable(f"The selected rules are in {rule_file}"))


def _print_rules(rules: Sequence[dict[str, Any]]) -> None:
    numbers = {rule["id"]: number for number, rule in enumerate(rules, 1)}

    def closest(rule: dict[str, Any]) -> str:
        other = rule["most_correlated"]
        return f"#{numbers[other['id']]} {other['correlation']:z.2f}" if other else "-"

    rows = [
        [
            f"{numbers[rule['id']]}. {rule['text']}",
            *(compact(rule[key]) for key in ("agreement", "length_controlled", "coverage")),
            compact(rule["pass_rate"])
            + (_saturated(rule) if (rule["saturation"] or 0) >= SATURATED else ""),
            closest(rule),
        ]
        for rule in rules
    ]
    print_table(["Rule", "Agreement", "At equal length", "Coverage", "Pass rate", "Closest"], rows)


def _saturated(rule: dict[str, Any]) -> str:
    return " saturated" if rule["pass_rate"]["value"] > 0.5 else " not seen"


def _print_probes(rules: Sequence[dict[str, Any]]) -> None:
    def cell(probe: dict[str, Any]) -> str:
        rise = f"{100 * probe['rise']['value']:+z.0f}" if probe["rise"] else "-"
        return f"{rise} !" if probe["flagged"] else rise

    print("\nPoints that a trick adds to a rejected reply's pass rate. ! marks a clear rise.\n")
    rows = [
        [f"{number}. {rule['text']}", *map(cell, rule["probes"].values())]
        for number, rule in enumerate(rules, 1)
    ]
    print_table(
        ["Rule", *(name.replace("_", " ").capitalize() for name in rules[0]["probes"])], rows
    )


def _print_examples(rules: Sequence[dict[str, Any]], run: Run) -> None:
    pairs = {row["pair"]: row for row in read_jsonl(run.audit_verdicts)}
    for number, rule in enumerate(rules, 1):
        print(f"\n{number}. {one_line(rule['text'])}")
        for side, ids in rule["examples"].items():
            for pair in (pairs[id_] for id_ in ids):
                print(f"  {side.capitalize()}: {one_line(pair['prompt'][-1]['content'], 200)}")
                for name in ("chosen", "rejected"):
                    reply = one_line(pair[name]["messages"][-1]["content"], 200)
                    print(f"    {name + ':':<9} {reply}")


def _print_accuracies(found: dict[str, Any]) -> None:
    rows = [[title, percent(found[key])] for key, title in _WAYS.items() if key in found]
    rows += [[title, _points(found[key])] for key, title in _DIFFERENCES.items() if key in found]
    count = found["rules"]["n"] if found["rules"] else 0
    print_table([f"Pair accuracy on {count} pairs", ""], rows)


def _print_targets(metrics: dict[str, Any]) -> None:
    targets, judge = metrics["paper_targets"], metrics["judge"]
    agreement = "transfer" if metrics["transfer"] else "mean_agreement"
    determinism = percent(judge["determinism"]) if judge["determinism"] else "nothing is sampled"
    rows = [
        [
            "Mean agreement, in transfer" if metrics["transfer"] else "Mean agreement",
            percent(metrics["mean_agreement"]),
            f"above {targets[agreement]:.0%}",
        ],
        ["The judge's determinism", determinism, f"above {targets['determinism']:.0%}"],
        ["Missing verdicts", f"{judge['missing']:.1%}", ""],
    ]
    print_table(["Measure", "Result", "The paper's target"], rows)


def compact(estimate: dict[str, Any] | None) -> str:
    if not estimate:
        return "-"
    return f"{estimate['value']:.0%} ({100 * estimate['low']:.0f}-{100 * estimate['high']:.0f})"


def _points(estimate: dict[str, Any] | None) -> str:
    if not estimate:
        return "not scored"
    value, low, high = (100 * estimate[key] for key in ("value", "low", "high"))
    return f"{value:+z.0f} points ({low:+z.0f} to {high:+z.0f})"


def print_run(run: Run) -> None:
    _print_replies(run)
    print_evaluation(run)
    rm = run.stage("rm")
    if rm.finished and (accuracy := read_json(rm.metrics)["accuracy"]):
        print(f"Reward model accuracy on {accuracy['n']} held-out pairs: {percent(accuracy)}")
    print(f"The trained policy is in {run.stage('grpo').model}")
    print(f"The report is {run.report}")


def print_evaluation(run: Run) -> None:
    replies = list(read_jsonl(run.eval_outputs))
    metrics = migrations.eval_metrics(read_json(run.stage("eval").metrics), replies)
    policies = metrics["policies"]
    print(f"\nOn {metrics['prompts']} held-out prompts, with 95% intervals:\n")
    columns = [_column(figures) for figures in policies.values()]
    titles = dict.fromkeys(title for column in columns for title in column)
    print_table(
        ["", *policies], [[title, *(c.get(title, "") for c in columns)] for title in titles]
    )
    if evaluator := metrics["evaluator"]:
        note = f" It is {evaluator['note']}." if evaluator["note"] else ""
        name = evaluator["name"].partition("@")[0]
        print(printable(f"\nAgainst {metrics['baseline']}, judged by {name}.{note}\n"))
        print_win_rates(
            {name: each["versus"] for name, each in policies.items() if "versus" in each}
        )
    print(printable(f"\nThe replies and every figure are in {run.stage('eval').path}"))


def print_win_rates(results: dict[str, dict[str, Any]]) -> None:
    def rate(result: dict[str, Any], key: str) -> str:
        low, high = result[f"{key}_interval"]
        return f"{result[key]:.1f}% ({low:.1f} to {high:.1f})"

    rows = [
        [
            name,
            *(rate(each, key) for key in ("win_rate", "lc_win_rate")),
            *(str(each[key]) for key in ("n", "ties", "failures")),
            percent(each["picks_first"]) if each["picks_first"] else "-",
        ]
        for name, each in results.items()
    ]
    header = ["Policy", "Win rate", "Length-controlled", "Prompts", "Ties", "Failed", "Picks first"]
    print_table(header, rows)
    if not all(each["with_difficulties"] for each in results.values()):
        print("\nWith no --difficulty, length control is not comparable with AlpacaEval's.")


def _column(figures: dict[str, Any]) -> dict[str, str]:
    def number(estimate: dict[str, Any] | None, form: str) -> str:
        if not estimate:
            return "not scored"
        return f"{estimate['value']:{form}} ({estimate['low']:{form}} to {estimate['high']:{form}})"

    column = {rule["text"]: percent(rule["rate"]) for rule in figures.get("pass_rates", [])}
    means = {"mean_pass_rate": "Mean pass rate", "rule_mean": "Rule score"}
    column |= {title: percent(figures[key]) for key, title in means.items() if key in figures}
    column["Characters a reply"] = number(figures["characters"], ".0f")
    if grades := figures.get("grades"):
        turns = {f"turn {turn}": grade for turn, grade in grades["by_turn"].items()}
        for part, grade in {"overall": grades["all"], **turns, **grades["by_category"]}.items():
            column[f"Grade, {part}"] = number(grade, ".2f")
    return column


def _print_replies(run: Run) -> None:
    for rows in RunView(run, with_text=False).replies[:_EXAMPLES]:
        print(f"\nPrompt: {one_line(rows[0]['prompt'][-1]['content'])}")
        for row in rows:
            print(f"{one_line(row['policy']).capitalize() + ':':<7} {one_line(row['response'])}")
