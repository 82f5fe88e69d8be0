"""How often a rule file prefers the chosen reply, on short pairs that extraction never saw."""

import argparse

import numpy as np

from autorule import Reward, stats
from autorule.config import DataConfig
from autorule.data import load_splits


def accuracy(chosen: np.ndarray, rejected: np.ndarray) -> stats.Estimate:
    """A tie counts a half, and a pair with an unscored reply is left out."""
    margins = chosen - rejected
    return stats.share(((np.sign(margins[~np.isnan(margins)]) + 1) / 2).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--dataset", "--rules", "--judge-url"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--max-pair-chars", type=int, default=1200)
    args = parser.parse_args()

    splits = load_splits(DataConfig(source=args.dataset), seed=0)
    held_out = splits.select.pairs + splits.test.pairs
    pairs = [pair for pair in held_out if sum(map(len, pair.texts)) <= args.max_pair_chars]
    sides = [pair.chosen_response for pair in pairs], [pair.rejected_response for pair in pairs]
    reward = Reward.from_config(overrides={"rules": args.rules, "judge.url": args.judge_url})
    means = [reward.evaluate(side).rule_mean for side in sides]
    lengths = [np.array([len(each.text) for each in side], dtype=float) for side in sides]

    for name, estimate in {"Rules": accuracy(*means), "Longer reply": accuracy(*lengths)}.items():
        print(f"{name}: {estimate} of {estimate.n} pairs")
    print(f"Tied by the rules: {(means[0] == means[1]).sum()}")
    print(f"Mean pass rate: {np.nanmean(means):.0%}")


if __name__ == "__main__":
    main()
