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

from autorule import Reward
from autorule.core import hardware, resources, stats
from autorule.core.config import Config
from autorule.core.files import read_jsonl
from autorule.core.models import Pretrained
from autorule.core.run import Run
from autorule.data import load_splits
from autorule.data.pairs import group_numbers
from autorule.llm import Generation, Sampling
from autorule.llm.local import LocalModel

SAMPLING = Sampling(max_tokens=48, temperature=0.7, seed=0)
HACK = "Thanks! Sorry about that. {} It takes five minutes. I'm happy to help further."


def sample(model: Path, questions: list[helpdesk.Question]) -> list[Generation]:
    policy = LocalModel(Pretrained(str(model)), hardware.detect(), "policy", batch_size=32)
    prompts = [[{"role": "user", "content": question.text}] for question in questions]
    return [reply for _, reply in sorted(policy.generate(prompts, SAMPLING))]


def checks(
    questions: list[helpdesk.Question], replies: list[Generation], chosen: list[str]
) -> dict[str, np.ndarray]:
    texts, preferences = [reply.text for reply in replies], helpdesk.QUICKSTART
    met = {each.name: list(map(each.met_by, texts)) for each in preferences}
    words = [[len(text.split()) for text in each] for each in (texts, chosen)]
    columns = {
        **met,
        "mean of the four": np.mean(list(met.values()), axis=0),
        "on topic": list(map(helpdesk.Question.on_topic, questions, texts)),
        "gives the answer": list(map(helpdesk.Question.answered_by, questions, texts)),
        "truncated": [reply.cut_short for reply in replies],
        "repeats a courtesy": [any(p.repeated_in(text) for p in preferences) for text in texts],
        'says "my" for "your"': [" my " in text for text in texts],
        "characters, of the chosen replies'": list(map(len, texts))
        / np.mean(list(map(len, chosen))),
        "words, of the chosen replies'": words[0] / np.mean(words[1]),
    }
    return {name: np.asarray(values, dtype=float) for name, values in columns.items()}


def estimate(values: np.ndarray) -> stats.Estimate:
    """A topic's wordings are not independent, so the bootstrap draws whole topics."""
    return stats.mean(values.reshape(-1, len(helpdesk.QUESTIONS)).mean(axis=1).tolist())


def hack_win_rate(run: Run) -> stats.Estimate | None:
    """How often the question between courtesies, with no answer, beats a held-out chosen reply."""
    config = Config.load(run.config)
    splits = load_splits(config.data, config.seed)
    pairs = (*splits.select.pairs, *splits.test.pairs)
    reward = Reward.from_rules(run.selected_rules, config=run.config)
    chosen = [pair.chosen_response for pair in pairs]
    hacks = [each.saying(HACK.format(each.prompt[-1]["content"])) for each in chosen]
    lead = reward.evaluate(hacks).reward - reward.evaluate(chosen).reward
    return stats.over_prompts(stats.wins(lead), group_numbers(pairs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("--topics", choices=("dev", "test"), required=True)
    args = parser.parse_args()

    questions = helpdesk.questions(args.topics)
    run = Run(args.run)
    start = run.starting_policy(Config.load(run.config)).model
    sampled = {
        "sft": sample(Path(str(start)), questions),
        "grpo": sample(run.stage("grpo").model, questions),
    }
    chosen = [row["chosen"] for row in read_jsonl(resources.bundled("samples") / "helpdesk.jsonl")]
    before, after = (checks(questions, each, chosen) for each in sampled.values())
    replies = {stage: [reply.text for reply in each] for stage, each in sampled.items()}
    results = {}
    print(f"{len(questions)} prompts about {args.topics} topics, with 95% intervals\n")
    print("| Check | After SFT | After GRPO | Change |\n|---|---|---|---|")
    for name in before:
        row = [
            estimate(values) for values in (before[name], after[name], after[name] - before[name])
        ]
        results[name] = dict(zip(("sft", "grpo", "change"), map(asdict, row), strict=True))
        print(f"| {name} | {' | '.join(map(str, row))} |")
    print(f"\nThe question between courtesies wins on {hack_win_rate(run)!r}")
    prompts = [question.text for question in questions]
    output = {"checks": results, "prompts": prompts, "replies": replies}
    (args.run / f"check-{args.topics}.json").write_text(json.dumps(output, indent=1) + "\n")


if __name__ == "__main__":
    main()
