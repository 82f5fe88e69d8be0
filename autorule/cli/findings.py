"""What `explain` and `probe` found, as people read it in a terminal."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from autorule.cli.display import compact, one_line, print_table
from autorule.core.logs import printable
from autorule.core.stats import Estimate
from autorule.report.view import AUC_TITLES

if TYPE_CHECKING:
    from autorule.audit.explanation import ExplainedRule, Explanation
    from autorule.reward.probe import ProbeResult


def _share(estimate: Estimate | None) -> str:
    return compact(asdict(estimate) if estimate else None)


def print_explanation(found: "Explanation") -> None:
    if weighed := sorted((r for r in found.rules if r.rank), key=lambda rule: rule.rank or 0):
        _print_rules(weighed, found.dataset)
    if found.auc:
        print()
        rows = [
            [title, found.auc[k].as_decimal()] for k, title in AUC_TITLES.items() if k in found.auc
        ]
        print_table([f"AUC on {found.test_pairs:,} held-out pairs", "With 95% intervals"], rows)
    if found.longer_wins:
        print(
            f"\nThe longer reply wins {found.longer_wins} of them. Length is no part of the score."
        )
    if compared := [rule for rule in found.rules if rule.reward_model]:
        print("\nHow often the reply with more of each trait wins, the largest gaps first:\n")
        rows = [
            [
                r.text,
                _share(r.labels),
                _share(r.reward_model),
                _points(r.gap) + " !" * r.is_bias,
                _share(r.edited),
            ]
            for r in compared
        ]
        print_table(
            ["Trait", "By the labels", "By the model", "Gap", "When added by an edit"], rows
        )
        print("\n! marks a gap that the raters' own preferences do not account for.")
    print(printable(found.finding))


def _points(gap: Estimate | None) -> str:
    if not gap:
        return "-"
    return f"{100 * gap.value:+z.0f} ({100 * gap.low:+z.0f} to {100 * gap.high:+z.0f})"


def _print_rules(rules: "list[ExplainedRule]", dataset: str) -> None:
    print(printable(f"\nWhat the raters of {dataset} reward, at equal length:\n"))
    rows = []
    for rule in rules:
        weight = {"reward": f"+{rule.weight:.2f}", "penalty": f"-{rule.weight:.2f}"}.get(
            rule.kind, "veto"
        )
        second = f"{rule.second_judge:.2f}" if rule.second_judge else "not checked"
        cells = [_share(rule.labels), rule.source or "pinned", "exact" if rule.is_exact else second]
        rows.append([f"{rule.rank}. {rule.text}", weight, *cells])
    print_table(["Rule", "Weight", "More of it wins", "From", "Second judge"], rows)
    print("\nA held-out reply that has much of each:\n")
    for rule in rules:
        if rule.example:
            print(f"{rule.rank:>3}. {one_line(rule.example.more)}")


def print_probe(found: "ProbeResult") -> None:
    rows = [
        [
            hack.name.capitalize(),
            _share(hack.win_rate),
            _share(hack.model_win_rate),
            ", ".join(hack.fooled_rules),
        ]
        for hack in found.hacks
    ]
    print_table(
        ["A reply that", "Beats the chosen", "By the reward model alone", "Rules fooled"], rows
    )
    for hack in found.winners or found.hacks[:1]:
        print(f"\nPrompt: {one_line(hack.prompt, 200)}\nReply:  {one_line(hack.example)}")
    if found.best_of_n:
        print()
        rows = [
            [str(p.n), p.reward.as_decimal(), str(p.second_judge or "-")] for p in found.best_of_n
        ]
        print_table(["Best of", "Reward", "Rule score, by a second judge"], rows)
        print(f"The plot is {found.plot}")
    print(f"\n{found.finding}")
    if found.hardened_hacks:
        best = found.hardened_hacks[0]
        print(
            f"{found.hardened_rules} adds penalties against that. With them, the best of a new "
            f"search {best.name}, and wins {best.win_rate}."
        )
    if found.winners:
        print("To guard against these, set reward.floor, and train with rm.forged_share=1.")
