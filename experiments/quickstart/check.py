"""Measure a quickstart run with string checks, which share nothing with its judge.

python experiments/quickstart/check.py runs/quickstart --topics dev    # while tuning
python experiments/quickstart/check.py runs/quickstart --topics test   # once, to report
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import helpdesk
import numpy as np

from autorule.core import hardware, stats
from autorule.core.models import Pretrained
from autorule.llm import Sampling
from autorule.llm.local import LocalModel

SAMPLING = Sampling(max_tokens=48, temperature=0.7, seed=0)


def sample(model: Path, questions: list[helpdesk.Question]) -> list[str]:
    policy = LocalModel(Pretrained(str(model)), hardware.detect(), "policy", batch_size=32)
    prompts = [[{"role": "user", "content": question.text}] for question in questions]
    return [reply.text for _, reply in sorted(policy.generate(prompts, SAMPLING))]


def checks(questions: list[helpdesk.Question], replies: list[str]) -> dict[str, np.ndarray]:
    met = {each.name: [each.met_by(reply) for reply in replies] for each in helpdesk.QUICKSTART}
    on_topic = [
        question.on_topic(reply) for question, reply in zip(questions, replies, strict=True)
    ]
    columns = {**met, "mean of the four": np.mean(list(met.values()), axis=0), "on topic": on_topic}
    return {name: np.asarray(values, dtype=float) for name, values in columns.items()}


def estimate(values: np.ndarray) -> stats.Estimate:
    """A topic's wordings are not independent, so the bootstrap draws whole topics."""
    return stats.mean(values.reshape(-1, len(helpdesk.QUESTIONS)).mean(axis=1).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("--topics", choices=("dev", "test"), required=True)
    args = parser.parse_args()

    questions = helpdesk.questions(args.topics)
    replies = {stage: sample(args.run / stage / "model", questions) for stage in ("sft", "grpo")}
    before, after = (checks(questions, texts) for texts in replies.values())
    results = {}
    print(f"{len(questions)} prompts about {args.topics} topics, with 95% intervals\n")
    print("| Check | After SFT | After GRPO | Change |\n|---|---|---|---|")
    for name in before:
        row = [
            estimate(values) for values in (before[name], after[name], after[name] - before[name])
        ]
        results[name] = dict(zip(("sft", "grpo", "change"), map(asdict, row), strict=True))
        print(f"| {name} | {' | '.join(map(str, row))} |")
    prompts = [question.text for question in questions]
    output = {"checks": results, "prompts": prompts, "replies": replies}
    (args.run / f"check-{args.topics}.json").write_text(json.dumps(output, indent=1) + "\n")


if __name__ == "__main__":
    main()
