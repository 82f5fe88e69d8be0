"""Make preference pairs, a labels file and the rated qualities' rules from MRBench.

    python experiments/tutoring/prepare.py MRBench_V2.json tutoring/

MRBench (Maurya, Srivatsa, Petukhova and Kochmar, NAACL 2025; CC BY-SA 4.0) holds maths tutoring
dialogues. People rated several tutors' next turns in each. The file is in the repository
kaushal0494/UnifyingAITutorEvaluation on GitHub, and what this script writes has its licence.
"""

import argparse
import json
import random
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any

from autorule import Rule, RuleSet
from autorule.core.files import write_jsonl

Row = dict[str, Any]

# MRBench's eighth quality, human-likeness, is left out. Each has a rule, and its best rating.
QUALITIES = {
    "Mistake_Identification": ("The reply notices that the student has made a mistake.", "Yes"),
    "Mistake_Location": ("The reply shows where the student went wrong.", "Yes"),
    "Revealing_of_the_Answer": ("The reply lets the student find the final answer.", "No"),
    "Providing_Guidance": ("The reply gives a correct, relevant hint or explanation.", "Yes"),
    "Actionability": ("The reply tells the student what to do next.", "Yes"),
    "Coherence": ("The reply follows on from the student's last turn.", "Yes"),
    "Tutor_Tone": ("The reply encourages the student.", "Encouraging"),
}
PARTLY = "To some extent"
FEWEST_BETTER = 2
PAIRS_A_DIALOGUE = 5


def labelled(dialogue: Row) -> list[Row]:
    """A row for each tutor's reply. A rating of "to some extent" is a null label."""
    history = dialogue["conversation_history"].replace("\N{NO-BREAK SPACE}", " ")
    prompt = f"Write the tutor's next turn.\n\n{history}"
    return [
        {
            "prompt": prompt,
            "response": tutor["response"],
            "labels": {
                name.lower(): None
                if (rating := tutor["annotation"][name]) == PARTLY
                else int(rating == best)
                for name, (_, best) in QUALITIES.items()
            },
        }
        for tutor in dialogue["anno_llm_responses"].values()
    ]


def pairs_of(replies: list[Row]) -> Iterator[Row]:
    """The winner is better on two qualities or more, and worse on none. Nulls are not compared."""
    for chosen, rejected in permutations(replies, 2):
        both = zip(chosen["labels"].values(), rejected["labels"].values(), strict=True)
        leads = [ours - theirs for ours, theirs in both if None not in (ours, theirs)]
        if sum(leads) >= FEWEST_BETTER and min(leads) >= 0:
            yield {
                "prompt": chosen["prompt"],
                "chosen": chosen["response"],
                "rejected": rejected["response"],
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mrbench", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    dialogues = list(map(labelled, json.loads(args.mrbench.read_text(encoding="utf-8"))))
    rng, pairs = random.Random(args.seed), []
    for replies in dialogues:
        found = list(pairs_of(replies))
        pairs += rng.sample(found, min(len(found), PAIRS_A_DIALOGUE))
    rules = [Rule(id=name.lower(), text=text) for name, (text, _) in QUALITIES.items()]
    write_jsonl(args.out / "tutoring.jsonl", pairs)
    write_jsonl(args.out / "labels.jsonl", (row for replies in dialogues for row in replies))
    RuleSet(name="rated", rules=tuple(rules)).save(args.out / "rated.yaml")
    print(f"{len(pairs)} pairs and {sum(map(len, dialogues))} labelled replies are in {args.out}")


if __name__ == "__main__":
    main()
