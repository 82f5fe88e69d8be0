"""Compare rule files on a run's pairs: the same judge, the same selection, the same test split.

    python experiments/tutoring/compare.py runs/tutoring rated=tutoring/rated.yaml general=general

The run's own rules come first, and the last column is paired with them.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

from autorule import RuleSet
from autorule.core import stats
from autorule.core.files import read_json, read_jsonl
from autorule.core.run import Run


def selected_and_audited(run: Run, name: str, rules: str | Path) -> Run:
    """If selection keeps nothing, the rules are audited as they are."""
    arm = Run(run.path.with_name(f"{run.path.name}-{name}"))
    autorule = [sys.executable, "-m", "autorule"]
    # The reward model plays no part in the rules' accuracy.
    settings = ["--config", run.config, "--rules", rules, "--set=rm.enabled=false"]
    subprocess.run([*autorule, "select", *settings, "--out", arm.path], stdout=sys.stderr)
    subprocess.run([*autorule, "audit", "--out", arm.path], stdout=sys.stderr, check=True)
    return arm


def outcomes(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """1, a half or 0 for each test pair, and a number for its dialogue."""
    rows = sorted(read_jsonl(run.audit_verdicts), key=lambda row: row["pair"])
    margins = np.array([row["chosen"]["score"] - row["rejected"]["score"] for row in rows])
    return stats.wins(margins), stats.prompt_numbers([row["prompt"] for row in rows])


def points(gaps: np.ndarray, dialogues: np.ndarray) -> str:
    gap = stats.over_prompts(gaps, dialogues, lowest=-1)
    return f"{gap.value:+z.0%} ({gap.low:+z.0%} to {gap.high:+z.0%})"


def table_row(name: str, arm: Run, own: Run) -> str:
    wins, dialogues = outcomes(arm)
    audited, accuracy = RuleSet.load(arm.audited_rules), stats.over_prompts(wins, dialogues)
    if not audited.selection:
        return f"| {name} | {len(audited.rules)} | {accuracy} | 0 | | |"
    cells = [
        name,
        len(audited.rules) + len(audited.selection.dropped),
        stats.Estimate(**read_json(arm.stage("select").metrics)["test"]["parent"]),
        len(audited.rules),
        accuracy,
        "" if arm is own else points(wins - outcomes(own)[0], dialogues),
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("arms", nargs="*", metavar="NAME=RULES")
    args = parser.parse_args()

    own = Run(args.run)
    print("| Rules | Found | Accuracy as found | Kept | Accuracy after `select` | Less the run's |")
    print("|---|---|---|---|---|---|")
    print(table_row("The run's", own, own), flush=True)
    for name, rules in (arm.split("=", 1) for arm in args.arms):
        print(table_row(name, selected_and_audited(own, name, rules), own), flush=True)


if __name__ == "__main__":
    main()
