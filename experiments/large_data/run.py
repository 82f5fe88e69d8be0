"""Time `data inspect` and extraction's sampling on large files. It needs 3 GB of disk."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

COMMANDS = {
    "data inspect": ["data", "inspect"],
    "extract --dry-run": ["extract", "--dry-run", "--dataset"],
}


def write_copies(source: Path, target: Path, count: int) -> None:
    """UltraFeedback's rows over and over, each with a prompt of its own."""
    rows = [json.loads(line) for line in source.open(encoding="utf-8")]
    with target.open("w") as file:
        for number, row in zip(range(count), cycle(rows)):
            prompt = {"role": "user", "content": f"{number}. {row['prompt']}"}
            sides = {side: [prompt, row[side][-1]] for side in ("chosen", "rejected")}
            file.write(json.dumps({**row, "prompt": prompt["content"], **sides}) + "\n")


def measure(arguments: list[str]) -> tuple[float, float]:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "autorule", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024  # Linux counts kilobytes.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ultrafeedback", type=Path, help="A JSONL file of its rows")
    args = parser.parse_args()

    print("| Command | Rows | File | Seconds | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "large.jsonl"
        for count in (60_000, 600_000):
            write_copies(args.ultrafeedback, file, count)
            for name, command in COMMANDS.items():
                seconds, megabytes = measure([*command, str(file)])
                size = f"{file.stat().st_size / 1e9:.1f} GB"
                print(f"| `{name}` | {count:,} | {size} | {seconds:.0f} | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main()
