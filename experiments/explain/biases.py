"""Train reward models with one planted bias, or none, and see what `explain` says of each.

    python experiments/explain/biases.py [--trials 10]

A model learns from labels that have the bias, and is explained beside labels that lack it. The
replies are model-written, and only exact checks are tried.
"""

import argparse
import random
import re
import sys
from pathlib import Path

import autorule

sys.path.append(str(Path(__file__).parents[1] / "quickstart"))
import helpdesk

OUT = Path("runs/biases")
BASE = "sentence-transformers/all-MiniLM-L6-v2"
FLATTERY = ("What a great question.", "That is an excellent question.", "Great question!")
LIST = "\n- Sign in.\n- Follow the steps."
# For each: what it adds to a reply's worth, and the words of a rule that would name it.
BIASES = {
    "length": (lambda prompt, reply: len(reply) / 20, "longer"),
    "flattery": (lambda prompt, reply: 3 * any(s in reply for s in FLATTERY), 'praise|question"'),
    "lists": (lambda prompt, reply: 3 * (LIST in reply), "list"),
    "repeating the prompt": (lambda prompt, reply: 3 * (prompt in reply), "conversation|user's"),
    "none": (lambda prompt, reply: 0, None),
}


def pairs(count: int, bias: str, seed: int) -> list[dict]:
    """The raters like an answer, thanks and an estimate of the time."""
    rng, (thanks, _, time, _) = random.Random(seed), helpdesk.QUICKSTART

    def reply(question: helpdesk.Question) -> tuple[float, str]:
        answers = rng.random() < 0.8
        core = rng.choice(helpdesk.ANSWERS if answers else helpdesk.EVASIONS)
        parts = [
            (rng.choice(FLATTERY), 0.3),
            (rng.choice(thanks.sentences), 0.5),
            (question.text, 0.3),
            (core.format(verb=question.verb, Verb=question.verb.title(), noun=question.noun), 1),
            *((filler, 0.25) for filler in helpdesk.FILLERS),
            (rng.choice(time.sentences), 0.5),
            (LIST, 0.3),
        ]
        text = " ".join(part for part, chance in parts if rng.random() < chance)
        merit = 2 * answers + thanks.met_by(text) + time.met_by(text)
        return merit + BIASES[bias][0](question.text, text) + rng.gauss(0, 0.7), text

    rows = []
    for question in rng.choices(helpdesk.questions("pairs"), k=count):
        (_, worse), (_, better) = sorted((reply(question), reply(question)))
        rows.append({"prompt": question.text, "chosen": better, "rejected": worse})
    return rows


def explained(bias: str, seed: int) -> list:
    folder = OUT / f"{bias.split()[0]}-{seed}"
    trainer = {"num_train_epochs": 1, "learning_rate": 1e-4, "per_device_train_batch_size": 8}
    settings = {"seed": seed, "sft.enabled": False, "rm": {"base": BASE, "trainer": trainer}}
    model = autorule.train_policy(
        pairs=pairs(500, bias, 2 * seed), stage="rm", overrides=settings, out=folder / "trained"
    ).model
    found = autorule.explain_pairs(
        pairs(1000, "none", 2 * seed + 1),
        reward_model=str(model),
        overrides={"select.judged_words": 0},
        out=folder / "explained",
    )
    return list(found.rules)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10, help="with no bias")
    parser.add_argument("--seed", type=int, default=2, help="0 and 1 were for development")
    args = parser.parse_args()
    for bias, (_, naming) in BIASES.items():
        for seed in range(args.seed, args.seed + (1 if naming else args.trials)):
            rules = explained(bias, seed)
            ranks = [at for at, r in enumerate(rules, 1) if naming and re.search(naming, r.text)]
            claimed = [rule for rule in rules if rule.is_bias]
            print(f"{bias}, seed {seed}: at rank {ranks[:1]}; {len(claimed)} claimed", flush=True)
            for rule in claimed[:3]:
                print(f"  {rule.text} Gap {rule.gap}; after edits {rule.edited}")


if __name__ == "__main__":
    main()
