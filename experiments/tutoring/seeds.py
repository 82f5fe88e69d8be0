"""Extract again under other seeds, and measure every extraction on the run's test split.

    python experiments/tutoring/seeds.py runs/tutoring 1 2

A seed changes the teacher's pairs and samples, and which of the other dialogues select the rules.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

from autorule import RuleSet
from autorule.core import stats
from autorule.core.config import Config
from autorule.core.files import read_jsonl, write_jsonl
from autorule.core.run import Run
from autorule.data import load_splits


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


def extracted_again(run: Run, seed: int) -> Run:
    config = Config.load(run.config)
    splits, pairs = load_splits(config.data, config.seed), run.path.with_suffix(".pairs")
    # As a data set's own test split, these stay put under any seed.
    write_jsonl(pairs / "test.jsonl", (pair.columns for pair in splits.test.pairs))
    rest = [*splits.train.pairs, *splits.select.pairs]
    write_jsonl(pairs / "train.jsonl", (pair.columns for pair in rest))

    again = Run(run.path.with_name(f"{run.path.name}-seed-{seed}"))
    share = config.data.select_share / (1 - config.data.test_share)
    extract = [sys.executable, "-m", "autorule", "extract", "--config=tutoring.yaml"]
    settings = [f"--set=seed={seed}", f"--set=data.select_share={share:.2f}"]
    subprocess.run(
        [*extract, *settings, "--dataset", pairs, "--out", again.path],
        stdout=sys.stderr,
        check=True,
    )
    return again


def ways(run: Run) -> dict[str, Run]:
    found, file = RuleSet.load(run.extracted_rules), run.path / "found-twice.yaml"
    twice = tuple(rule for rule in found.rules if len(rule.pairs) > 1)
    found.model_copy(update={"rules": twice}).save(file)
    return {
        "Ours": selected_and_audited(run, "all", run.extracted_rules),
        "Ours, if found in two pairs": selected_and_audited(run, "twice", file),
        "`general`": selected_and_audited(run, "general", "general"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("seeds", nargs="+", type=int)
    args = parser.parse_args()

    first = Run(args.run)
    found = [ways(run) for run in (first, *(extracted_again(first, n) for n in args.seeds))]
    wins = {name: np.array([outcomes(each[name])[0] for each in found]) for name in found[0]}
    ours, dialogues = wins["Ours"], outcomes(found[0]["Ours"])[1]
    print("| Rules | Kept | Accuracy by seed, % | Mean | Less the first row |")
    print("|---|---|---|---|---|")
    for name, won in wins.items():
        audited = [RuleSet.load(each[name].audited_rules) for each in found]
        cells = [
            name,
            ", ".join(str(len(rules.rules) if rules.selection else 0) for rules in audited),
            ", ".join(f"{100 * share:.0f}" for share in won.mean(axis=1)),
            stats.over_prompts(won.mean(axis=0), dialogues),
            "" if won is ours else points((won - ours).mean(axis=0), dialogues),
        ]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
