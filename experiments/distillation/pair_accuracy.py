"""How often does the rule mean prefer the chosen reply, from verdicts and from probabilities?"""

import argparse
from pathlib import Path

from autorule.core.config import Config
from autorule.core.files import read_jsonl
from autorule.core.stats import over_prompts, wins
from autorule.data import to_response
from autorule.judge.agreement import prompts_of
from autorule.reward import RuleReward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--rules", "--judge", "--pairs"):
        parser.add_argument(flag, required=True)
    args = parser.parse_args()

    rows = list(read_jsonl(Path(args.pairs)))
    chosen, rejected = (
        [to_response(row["prompt"], row[side], args.pairs) for row in rows]
        for side in ("chosen", "rejected")
    )
    prompts, won = prompts_of(chosen), {}
    for name, probabilities in {"verdicts": False, "probabilities": True}.items():
        settings = {"judge.model": args.judge, "reward.probabilities": probabilities}
        reward = RuleReward(Config.load(None, {"rules": args.rules, **settings}))
        won[name] = wins(reward.evaluate(chosen).rule_mean - reward.evaluate(rejected).rule_mean)
        print(f"From {name}: {over_prompts(won[name], prompts)!r}")
    print(f"Difference: {over_prompts(won['probabilities'] - won['verdicts'], prompts, -1)!r}")


if __name__ == "__main__":
    main()
