"""Does selection keep planted rules, drop decoys and stay quiet on noise? See docs/results.md."""

import argparse
import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np

from autorule import Reward, RuleSet
from autorule.core import stats
from autorule.core.config import Config
from autorule.core.files import write_json, write_jsonl
from autorule.data import load_splits
from autorule.judge import Verdicts
from autorule.reward.evidence import Evidence, margins
from autorule.selection.stepwise import choose

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "quickstart"))
import helpdesk  # noqa: E402

PAIRS, PLANTED_RULES, SHUFFLES = 1000, 5, 500


def accuracy_on_true_labels(reward: Reward, test: Evidence, rows: list[dict]) -> dict:
    """On pairs that differ in a planted preference, with the flipped labels put right."""
    flipped = {(row["prompt"], row["chosen"], row["rejected"]): row["flipped"] for row in rows}
    sides = [(pair.chosen_response.text, pair.rejected_response.text) for pair in test.pairs]
    signs = [
        -1 if flipped[pair.prompt[0]["content"], *texts] else 1
        for pair, texts in zip(test.pairs, sides, strict=True)
    ]
    wins = stats.wins(margins(reward.combine(test.verdicts, None).rule_mean) * signs)
    differ = np.array(
        [any(p.met_by(a) != p.met_by(b) for p in helpdesk.QUICKSTART) for a, b in sides]
    )
    evasive = np.array([any(each in a + b for each in helpdesk.EVASIONS) for a, b in sides])
    groups = {"all": differ, "where both replies answer": differ & ~evasive}
    return {k: asdict(stats.over_prompts(wins[g], test.prompts[g])) for k, g in groups.items()}


def false_claims(select: Evidence, config: Config) -> dict:
    """Swap each pair's sides at random, on verdicts that were computed once."""
    rng, cells = np.random.default_rng(0), select.verdicts.cells
    claims = []
    for shuffle in range(SHUFFLES):
        order = np.arange(len(cells)) ^ rng.integers(2, size=len(select.pairs)).repeat(2)
        verdicts = Verdicts(
            select.verdicts.rules, [cells[at] for at in order], [False] * len(cells)
        )
        claims.append(bool(choose(Evidence(select.pairs, verdicts), config.select, shuffle).kept))
    return asdict(stats.share(claims))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--judge", default="facebook/bart-large-mnli")
    parser.add_argument("--seed", type=int, default=2, help="1 and 100 were used in development.")
    parser.add_argument("--rules", default=HERE / "rules.txt", help="checks.yaml needs no judge")
    parser.add_argument("--out", type=Path, default=Path("runs/selection"))
    args = parser.parse_args()

    rows, dataset = (
        helpdesk.make_pairs(PAIRS, helpdesk.QUICKSTART, args.seed),
        args.out / "planted.jsonl",
    )
    write_jsonl(dataset, rows)
    command = ["select", "--rules", args.rules, "--dataset", dataset, "--judge", args.judge]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "autorule",
            *command,
            "--out",
            args.out,
        ],
        check=True,
    )

    config = Config.load(args.out / "config.yaml")
    reward, splits = Reward.from_config(config), load_splits(config.data, config.seed)
    kept = RuleSet.load(args.out / "select/rules.yaml").rules
    planted = {rule.id for rule in reward.rules.rules[:PLANTED_RULES]}
    select, test = (
        Evidence.gather(reward, part.pairs, "read") for part in (splits.select, splits.test)
    )
    results = {
        "judge": args.judge if reward.rules.needs_judge else "exact checks",
        "select_pairs": len(select.pairs),
        "planted_kept": [rule.text for rule in kept if rule.id in planted],
        "decoys_kept": [rule.text for rule in kept if rule.id not in planted],
        "accuracy": accuracy_on_true_labels(reward, test.for_rules(kept), rows),
        "false_claims": false_claims(select, config),
    }
    write_json(args.out / "results.json", results)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
