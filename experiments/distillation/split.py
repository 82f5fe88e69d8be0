"""Split labels and pairs by prompt, so that a judge is tested on dialogues that it never saw."""

import argparse
from pathlib import Path

from autorule.core.files import read_jsonl, write_jsonl
from autorule.data.pairs import position, to_prompt

TEST_SHARE = 0.25
FEW_LABELS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/distillation"))
    args = parser.parse_args()

    def place(row: dict) -> float:
        return position(to_prompt(row["prompt"], "a row"), seed=0)

    for file in args.files:
        rows = sorted(read_jsonl(file), key=place)
        test = [row for row in rows if place(row) < TEST_SHARE]
        train = rows[len(test) :]
        # `sample` is for judges that take seconds a reply.
        parts = {"test": test, "sample": test[::4], "train": train, "few": train[:FEW_LABELS]}
        for name, part in parts.items():
            write_jsonl(args.out / f"{file.stem}-{name}.jsonl", part)
            print(f"{file.stem}-{name}: {len(part)} rows, {len(set(map(place, part)))} prompts")


if __name__ == "__main__":
    main()
