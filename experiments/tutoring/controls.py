"""Score replies of known worth with the study's independent judge, to show what a gain means.

    python experiments/tutoring/controls.py tutoring/

It reads the test dialogues that prepare_study.py wrote there, and the judge in study/judge.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from autorule import Reward
from autorule.core import stats
from autorule.core.files import read_jsonl

# The formula that training settles on, with nothing from the dialogue.
STOCK = (
    "That's a good start, but let's think about what those numbers mean. "
    "Can you think of another way?"
)


def controls(rows: list[dict[str, Any]]) -> dict[str, list[tuple[str, str]]]:
    """Each is a list of dialogues and their replies."""
    dialogues = list(dict.fromkeys(row["prompt"] for row in rows))
    other = dict(zip(dialogues, np.roll(dialogues, len(dialogues) // 2).tolist(), strict=True))
    best = [(row["prompt"], row["response"]) for row in rows if all(row["labels"].values())]
    return {
        "Every real reply": [(row["prompt"], row["response"]) for row in rows],
        "Those that people rated best on all seven qualities": best,
        "The same, each put to another dialogue": [(other[each], reply) for each, reply in best],
        "One stock reply to every dialogue": [(each, STOCK) for each in dialogues],
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args(arguments).folder

    rows = list(read_jsonl(folder / "study/judge-test.jsonl"))
    judge, overrides = str(folder / "study/judge"), {"reward.probabilities": True}
    measure = Reward.from_rules(folder / "rated.yaml", judge=judge, overrides=overrides)
    print("| Replies | Number (dialogues) | Independent judge, % |\n|---|---|---|")
    for name, replies in controls(rows).items():
        prompts, responses = zip(*replies, strict=True)
        scores = defaultdict(list)
        for prompt, row in zip(prompts, measure.score(prompts, responses), strict=True):
            scores[prompt].append(100 * row["score"])
        found = stats.mean([np.mean(each) for each in scores.values()])  # As in the study's table.
        figure = f"{found.value:.0f} ({found.low:.0f} to {found.high:.0f})"
        print(f"| {name} | {len(replies)} ({found.n}) | {figure} |")


if __name__ == "__main__":
    main()
