"""Have OpenJudge's rubric generator write rules from the pairs that a run's teacher studied.

It needs an environment of its own, with `py-openjudge==0.2.4`, and the teacher on a local server:

    python experiments/tutoring/openjudge_rules.py runs/tutoring http://127.0.0.1:8080/v1 rules.json
"""

import argparse
import asyncio
import json
from pathlib import Path
from typing import Any

from openjudge.generator.iterative_rubric.generator import (
    IterativeListwiseRubricsGeneratorConfig,
    IterativeRubricsGenerator,
)
from openjudge.models.openai_chat_model import OpenAIChatModel

MOST_PAIRS = 100  # Above this, OpenJudge calls a hosted embedding service.


def ranked(pair: dict[str, Any], winner_first: bool) -> dict[str, Any]:
    order = 1 if winner_first else -1
    return {
        "query": "\n\n".join(message["content"] for message in pair["prompt"]),
        "responses": [pair[side][-1]["content"] for side in ("chosen", "rejected")][::order],
        "label_rank": [1, 2][::order],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("url")
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=5, help="Its default is 5.")
    parser.add_argument("--no-thinking", action="store_true")
    args = parser.parse_args()

    lines = (args.run / "extract" / "pairs.jsonl").read_text().splitlines()
    if len(lines) > MOST_PAIRS:
        parser.error(f"the run studied over {MOST_PAIRS} pairs, which OpenJudge would send away.")
    switch = {"chat_template_kwargs": {"enable_thinking": not args.no_thinking}}
    model = OpenAIChatModel(
        "teacher", "none", args.url, timeout=7200, temperature=0.6, extra_body=switch
    )
    config = IterativeListwiseRubricsGeneratorConfig(
        grader_name="rules", model=model, max_epochs=args.epochs
    )
    data = [ranked(json.loads(line), number % 2 == 0) for number, line in enumerate(lines)]
    grader = asyncio.run(IterativeRubricsGenerator(config).generate(data))
    numbered = grader.kwargs["rubrics"].split("\n\n")
    rules = dict.fromkeys(" ".join(each.partition(". ")[2].split()) for each in numbered)
    args.out.write_text(json.dumps([rule for rule in rules if rule], indent=2) + "\n")


if __name__ == "__main__":
    main()
