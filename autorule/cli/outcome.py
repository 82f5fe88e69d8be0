"""What an evaluation found, as people read it in a terminal."""

from typing import Any

from autorule.cli.display import one_line, percent, print_table
from autorule.core.files import read_json, read_jsonl
from autorule.core.logs import printable
from autorule.core.run import Run

_EXAMPLES = 3


def print_run(run: Run) -> None:
    _print_examples(run)
    print_evaluation(run)
    rm = run.stage("rm")
    if rm.finished and (accuracy := read_json(rm.metrics)["accuracy"]):
        print(f"Reward model accuracy on {accuracy['n']} held-out pairs: {percent(accuracy)}")
    print(f"The trained policy is in {run.stage('grpo').model}")
    print(f"The report is {run.report}")


def print_evaluation(run: Run) -> None:
    metrics = read_json(run.stage("eval").metrics)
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
    if "rule_mean" in figures:
        column["Mean pass rate"] = percent(figures["rule_mean"])
    column["Characters a reply"] = number(figures["characters"], ".0f")
    if grades := figures.get("grades"):
        turns = {f"turn {turn}": grade for turn, grade in grades["by_turn"].items()}
        for part, grade in {"overall": grades["all"], **turns, **grades["by_category"]}.items():
            column[f"Grade, {part}"] = number(grade, ".2f")
    return column


def _print_examples(run: Run) -> None:
    by_item: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for row in read_jsonl(run.eval_outputs):
        by_item.setdefault((row["item"], row["turn"]), []).append(row)
    for rows in list(by_item.values())[:_EXAMPLES]:
        print(f"\nPrompt: {one_line(rows[0]['prompt'][-1]['content'])}")
        for row in rows:
            print(f"{one_line(row['policy']).capitalize() + ':':<7} {one_line(row['response'])}")
