"""Check `autorule arithmetic solve` against Python's integers. See docs/results.md."""

import argparse
import json
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from autorule.core import stats

Cases = list[tuple[str, object]]
_OPERATORS = {"plus": "+", "minus": "-", "times": "*"}


def published_sets(folder: Path) -> Iterator[tuple[str, Cases]]:
    """The GPT-3 paper's files, whose rows ask "What is 98 plus 45?"."""
    for file in sorted(folder.glob("*.jsonl")):
        cases: Cases = []
        for row in map(json.loads, file.read_text().splitlines()):
            left, word, right = re.findall(r"What is (\S+) (\w+) (\S+)\?", row["context"])[0]
            cases.append((f"{left} {_OPERATORS[word]} {right}", row["completion"].strip()))
        yield file.stem.replace("_", " "), cases


def drawn_sets() -> Iterator[tuple[str, Cases]]:
    rng = random.Random(0)

    def numbers(digits: int, count: int) -> list[int]:
        return [rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(count)]

    def sums(pairs: list[list[int]]) -> Cases:
        return [(f"{a} + {b}", a + b) for a, b in pairs]

    def differences(pairs: list[list[int]]) -> Cases:
        return [(f"{a} - {b}", a - b) for a, b in pairs]

    for digits in (10, 20, 100):
        yield f"sums, {digits} digits", sums([numbers(digits, 2) for _ in range(1000)])
        yield (
            f"differences, {digits} digits",
            differences([numbers(digits, 2) for _ in range(1000)]),
        )
    lengths = [*range(1, 101), 1000]
    yield "carry chains", sums([[10**n - 1, 1] for n in lengths])
    yield "borrow chains", differences([[10**n, 1] for n in lengths])
    stems = [10 * numbers(n, 1)[0] for n in lengths]
    close = [[stem + digit for digit in rng.sample(range(10), 2)] for stem in stems]
    yield "equal but for the last digit", differences(close)
    unequal = [numbers(n + rng.randint(1, 50), 1) + numbers(n, 1) for n in lengths]
    yield "unequal lengths", sums(unequal) + differences(unequal)
    yield "negative results", differences([sorted(numbers(n + 1, 2)) for n in lengths])
    factors = [numbers(10, 2) for _ in range(200)]
    yield "products, 10 digits", [(f"{a} * {b}", a * b) for a, b in factors]
    vectors = [[rng.randint(-99_999, 99_999) for _ in range(6)] for _ in range(200)]
    yield (
        "cross products",
        [
            (f"{a, b, c} x {d, e, f}", (b * f - c * e, c * d - a * f, a * e - b * d))
            for a, b, c, d, e, f in vectors
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", type=Path, help="A folder of the GPT-3 paper's sets")
    args, flags = parser.parse_known_args()  # The rest, such as --model, go to `solve`.

    sets = [*(published_sets(args.published) if args.published else ()), *drawn_sets()]
    lines = "".join(f"{expression}\n" for _, cases in sets for expression, _ in cases)
    command = [sys.executable, "-m", "autorule", "arithmetic", "solve", *flags, "-"]
    done = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=False)
    if not done.stdout:
        sys.exit(done.returncode)
    answers = iter(done.stdout.splitlines())
    for name, cases in sets:
        right = [next(answers) == str(expected) for _, expected in cases]
        print(f"{name}: {sum(right)} of {len(right)} (at least {stats.share(right).low:.1%})")


if __name__ == "__main__":
    main()
