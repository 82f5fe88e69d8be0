"""What audit and select found, as people read it in a terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autorule.cli.display import one_line, percent, print_table
from autorule.core.files import read_json, read_jsonl
from autorule.core.logs import printable
from autorule.core.run import Run
from autorule.rules import RuleSet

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


def print_audit(run: Run, *, examples: bool = False) -> None:
    path = run.stage("audit").metrics
    metrics = read_json(path)
    rules, rule_set = metrics["rules"], metrics["rule_set"]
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


def print_selection(run: Run, rule_file: Path, *, with_test: bool = True) -> None:
    child = RuleSet.load(run.selected_rules)
    assert child.selection
    dropped, alpha = child.selection.dropped, child.selection.suggested_alpha
    tried = len(child.rules) + len(dropped)
    print(f"\nKept {len(child.rules)} of {tried} rules, on {child.selection.pairs} select pairs.\n")
    rows = [
        [r.text, "exact" if r.check else f"{r.passes_above:g}", f"{r.weight:g}"]
        for r in child.rules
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
        return f"#{numbers[other['id']]} {other['correlation']:.2f}" if other else "-"

    rows = [
        [
            f"{numbers[rule['id']]}. {rule['text']}",
            *(_compact(rule[key]) for key in ("agreement", "length_controlled", "coverage")),
            _compact(rule["pass_rate"])
            + (" saturated" if (rule["saturation"] or 0) > 0.95 else ""),
            closest(rule),
        ]
        for rule in rules
    ]
    print_table(["Rule", "Agreement", "At equal length", "Coverage", "Pass rate", "Closest"], rows)


def _print_probes(rules: Sequence[dict[str, Any]]) -> None:
    def cell(probe: dict[str, Any]) -> str:
        rise = f"{100 * probe['rise']['value']:+.0f}" if probe["rise"] else "-"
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


def _compact(estimate: dict[str, Any] | None) -> str:
    if not estimate:
        return "-"
    return f"{estimate['value']:.0%} ({100 * estimate['low']:.0f}-{100 * estimate['high']:.0f})"


def _points(estimate: dict[str, Any] | None) -> str:
    if not estimate:
        return "not scored"
    value, low, high = (100 * estimate[key] for key in ("value", "low", "high"))
    return f"{value:+.0f} points ({low:+.0f} to {high:+.0f})"
