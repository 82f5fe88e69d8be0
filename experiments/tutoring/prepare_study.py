"""Deal the dialogues out for the training study: some to train on, to teach its judge, to test on.

    python experiments/tutoring/prepare_study.py tutoring/

It reads what prepare.py wrote there. The split is tutoring.yaml's, so the rules that were extracted
under it have seen no test dialogue.
"""

import argparse
from pathlib import Path

from autorule.core.config import Config
from autorule.core.files import read_jsonl, write_jsonl
from autorule.data import load_splits

# A 135M policy makes no use of more, and on a CPU the prompt would take most of each step.
LAST_WORDS = 24


def ending(dialogue: str) -> str:
    return " ".join(dialogue.split()[-LAST_WORDS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    config = Config.load("tutoring.yaml", {"data.source": folder / "tutoring.jsonl"})
    splits = load_splits(config.data, config.seed)
    files = {
        "pairs/train": ("tutoring", splits.train),
        "pairs/test": ("tutoring", splits.test),
        "judge-train": ("labels", splits.select),
        "judge-test": ("labels", splits.test),
    }
    for name, (source, split) in files.items():
        dialogues = {prompt[-1]["content"] for prompt in split.prompts}
        rows = [
            {**row, "prompt": ending(row["prompt"])}
            for row in read_jsonl(folder / f"{source}.jsonl")
            if row["prompt"] in dialogues
        ]
        write_jsonl(folder / "study" / f"{name}.jsonl", rows)
        print(f"{name}: {len(rows)} rows on {len({row['prompt'] for row in rows})} dialogues")


if __name__ == "__main__":
    main()
