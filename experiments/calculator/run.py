"""Count the calculator's false alarms on real replies, and the planted errors that it catches.

See docs/results.md. A hash of the prompt puts each reply in the `dev` or the `report` half.
"""

import argparse
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from autorule.core import stats
from autorule.core.config import DataConfig
from autorule.core.files import digest
from autorule.data import load_splits
from autorule.rules.calculator import mistakes

LABELS = Path(__file__).with_name("labels.json")
PAIR_FILES = ("ultrafeedback/*.jsonl", "hh_helpful/*.jsonl", "llama_factory/dpo*.json")
# Crude on purpose, and sharing nothing with the calculator. Each ends at a result's digits.
_RESULT = r"(\d[\d,]*(?:\.\d+)?)"
_OPERATORS = r"[-+*/^\u00d7÷x]|times|frac|div|plus|minus|% of"
_WORDS = r"[ -]?[A-Za-z°][A-Za-z° /]{0,22}"
SITES = {
    "calculation": rf"\d[^=\n]{{0,30}}(?:{_OPERATORS})[^=\n]{{0,30}}"
    rf"\d[^=\n]{{0,25}}(?:=|≈|equals|approx)[\s$\\*-]{{0,5}}{_RESULT}",
    "conversion": rf"\d{_WORDS}(?:\((?:about |approximately |or )?|[=≈] ?)-?{_RESULT}{_WORDS}",
}


class Site(NamedTuple):
    kind: str
    reply: str
    start: int
    end: int

    @property
    def id(self) -> str:
        return f"{digest(self.reply)[:8]}:{self.start}"

    def planted(self) -> str:
        """The reply, with one digit of this result changed at random."""
        rng = random.Random(self.id)
        at = rng.choice([at for at in range(self.start, self.end) if self.reply[at].isdigit()])
        digit = rng.choice(sorted(set("123456789") - {self.reply[at]}))
        return self.reply[:at] + digit + self.reply[at + 1 :]

    def __str__(self) -> str:
        text = self.reply
        marked = f"{text[max(0, self.start - 60) : self.start]}«{text[self.start : self.end]}»"
        return f"{self.id} {(marked + text[self.end : self.end + 20])!r}"


def prompts_and_replies(data: Path) -> Iterator[tuple[str, str]]:
    for pattern in PAIR_FILES:
        splits = load_splits(DataConfig(source=str(data / pattern)), 0, for_training=False)
        for pair in (pair for part in splits.parts.values() for pair in part.pairs):
            for response in (pair.chosen_response, pair.rejected_response):
                yield pair.prompt[0]["content"], response.text
    for file in sorted([*data.glob("llmbar/*.json"), *data.glob("alpaca_eval/gpt*.json")]):
        for row in json.loads(file.read_text()):
            for side in ("output_1", "output_2"):
                yield row.get("input") or row["instruction"], row[side]


def replies_in(half: str, data: Path) -> list[str]:
    prompts = {reply: prompt for prompt, reply in prompts_and_replies(data) if reply.strip()}
    parity = ("dev", "report").index(half)
    return [reply for reply, prompt in prompts.items() if int(digest(prompt), 16) % 2 == parity]


def sites_in(replies: list[str]) -> list[Site]:
    """At most two from a reply, so that one long table does not decide the count."""
    sites = []
    for reply in replies:
        found = {
            match.start(1): Site(kind, reply, *match.span(1))
            for kind, pattern in reversed(SITES.items())
            for match in re.finditer(pattern, reply)
        }
        sites += random.Random(reply).sample(list(found.values()), min(2, len(found)))
    return sites


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="The folder of data sets")
    parser.add_argument("--half", choices=("dev", "report"), default="report")
    parser.add_argument("--show", choices=("sites", "alarms", "misses"), help="To label or study")
    args = parser.parse_args()

    replies = replies_in(args.half, args.data)
    sites = sites_in(replies)
    if args.show == "sites":
        print(*sites, sep="\n")
        return
    labels = json.loads(LABELS.read_text())[args.half]
    alarms = {digest(reply)[:8]: found for reply in replies if (found := mistakes(reply))}
    false = [key not in labels["replies_with_a_real_error"] for key in alarms]
    rate = stats.share([True] * sum(false) + [False] * (len(replies) - sum(false)))
    print(f"{len(replies):,} replies, {len({site.reply for site in sites})} with a candidate site")
    print(f"Flagged: {len(alarms)}. False alarms: {sum(false)}, {rate.value:.2%}", end=" ")
    print(f"({rate.low:.2%} to {rate.high:.2%})")
    if args.show == "alarms":
        print(*(f"{key} {found[:2]}" for key, found in alarms.items()), sep="\n")
    for kind in SITES:
        claims = [s for s in sites if s.kind == kind and s.id not in labels["not_a_claim"]]
        caught = [bool({*mistakes(site.planted())} - {*mistakes(site.reply)}) for site in claims]
        print(f"Planted in a {kind}: {sum(caught)} of {len(caught)} caught, {stats.share(caught)}")
        if args.show == "misses":
            for site in (site for site, found in zip(claims, caught, strict=True) if not found):
                print(" ", site._replace(reply=site.planted()))


if __name__ == "__main__":
    main()
