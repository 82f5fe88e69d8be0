"""Measure `data review` on flipped labels, and `rank` against people's labels.

Give it pairs and labels from dialogues that the judge was not distilled on.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from autorule.core import stats
from autorule.core.files import digest, read_jsonl, write_jsonl

Row = dict[str, Any]

FLIPPED_SHARE, DRAWS_OF_FLIPS = 0.15, 20
COUNTING = ("--probabilities", "--verdicts")


def autorule(*command: str, rows: list[Row]) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        write_jsonl(file := Path(folder, "rows.jsonl"), rows)
        arguments = [sys.executable, "-m", "autorule", *command, str(file)]
        printed = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in printed.splitlines()]


def with_flips(pairs: list[Row]) -> list[Row]:
    """Several draws, since one has few flips."""
    rows = []
    for draw in range(DRAWS_OF_FLIPS):
        flipped = np.random.default_rng(draw).permutation(len(pairs)) < FLIPPED_SHARE * len(pairs)
        for pair, is_flipped in zip(pairs, flipped.tolist(), strict=True):
            chosen, rejected = (pair["chosen"], pair["rejected"])[:: -1 if is_flipped else 1]
            sides = {"prompt": pair["prompt"], "chosen": chosen, "rejected": rejected}
            rows.append({**sides, "draw": draw, "flipped": is_flipped})
    return rows


def auc_of_flips(rows: list[Row], margins: list[float]) -> stats.Estimate:
    """The mean over draws. The interval is over dialogues."""
    flipped, draws = (np.array([row[key] for row in rows]) for key in ("flipped", "draw"))
    suspicion = -np.array(margins)

    def auc(draw: int, weights: np.ndarray) -> float:
        own = draws == draw
        return roc_auc_score(flipped[own], suspicion[own], sample_weight=weights[own])

    def mean_auc(weights: np.ndarray) -> float:
        return float(np.mean([auc(draw, weights) for draw in range(DRAWS_OF_FLIPS)]))

    prompts = np.array([digest(row["prompt"]) for row in rows])
    resampled = np.array([*map(mean_auc, stats.prompt_weights(prompts, 400)[0])])
    return stats.from_draws(mean_auc(np.ones(len(rows))), resampled, len(rows) // DRAWS_OF_FLIPS)


def candidates(labels: list[Row]) -> list[Row]:
    """`met` is the share of its labels that each reply meets."""
    groups = defaultdict(list)
    for row in labels:
        if known := [each for each in row["labels"].values() if each is not None]:
            groups[digest(row["prompt"])].append(row | {"met": float(np.mean(known))})
    return [
        {
            "prompt": group[0]["prompt"],
            "responses": [row["response"] for row in group],
            "met": [row["met"] for row in group],
        }
        for group in groups.values()
    ]


def print_gain(name: str, groups: list[Row], picks: list[int]) -> None:
    picked = [group["met"][at] for group, at in zip(groups, picks, strict=True)]
    chance = [np.mean(group["met"]) for group in groups]
    gain = stats.mean(np.subtract(picked, chance).tolist())
    print(f"  {name}: {np.mean(picked):.0%} against {np.mean(chance):.0%}, a gain of {gain}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("--rules", "--judge", "--pairs", "--labels"):
        parser.add_argument(name, required=True)
    args = parser.parse_args()
    judged = ["--rules", args.rules, "--judge", args.judge]

    pairs = list(read_jsonl(Path(args.pairs)))
    print(f"The AUC of finding flips, in {len(pairs)} pairs:")
    for counting in COUNTING:
        rows = autorule("data", "review", *judged, counting, rows=with_flips(pairs))
        print(f"  {counting}: {auc_of_flips(rows, [row['margin'] for row in rows]).as_decimal()}")
    lengths = [len(row["chosen"]) - len(row["rejected"]) for row in rows]
    print(f"  length: {auc_of_flips(rows, lengths).as_decimal()}")

    groups = candidates(list(read_jsonl(Path(args.labels))))
    print(f"Labels met by the pick, in {len(groups)} dialogues:")
    for counting in COUNTING:
        rows = autorule("rank", *judged, counting, "--input", rows=groups)
        print_gain(counting, groups, [row["best"] for row in rows])
    print_gain("length", groups, [int(np.argmax([*map(len, g["responses"])])) for g in groups])


if __name__ == "__main__":
    main()
