"""What `data inspect` reports, how much so many pairs can prove, and pairs in TRL's form."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from autorule.core import stats
from autorule.core.config import SelectConfig
from autorule.data.columns import Row, beside
from autorule.data.pairs import Example, PreferencePair
from autorule.data.splits import Split, Splits
from autorule.rules.checklists import as_rows

# A usual rule set: this many rules, each of which tells this share of pairs apart.
_RULES, _COVERAGE = 20, 0.5
_GOOD_AGREEMENT = 0.8  # Few real rules do better.
_CORRELATION = 0.5  # Between the pairs of one prompt.

TRL_COLUMNS = ("prompt", "chosen", "rejected", "messages", "completion", "label")


@dataclass(frozen=True)
class Inspection:
    """`data inspect --json` has the same fields."""

    name: str
    layouts: dict[str, int]
    unused_columns: list[str]
    rows: int
    pairs: int
    prompts: int
    splits: dict[str, int]
    dropped: dict[str, int]
    longer_wins: stats.Estimate | None
    sample: dict[str, Any]
    characters: dict[str, dict[str, int]]
    power: "Power | None"


def inspect(splits: Splits, settings: SelectConfig) -> Inspection:
    entries = [entry for part in splits.parts.values() for entry in part.entries]
    chosen = np.array([entry.chosen_characters for entry in entries])
    rejected = np.array([entry.rejected_characters for entry in entries])
    lengths = {"prompt": np.array([entry.characters for entry in entries]) - chosen - rejected}
    part = next(part for part in splits.parts.values() if part)
    earliest = min(entry.row for entry in part.entries)
    sample = part.where(lambda entry: entry.row == earliest)
    report: dict[str, Any] = {
        "name": splits.name,
        "layouts": dict(splits.layouts),
        "unused_columns": list(splits.unused.names),
        "rows": len(entries) + splits.dropped.total(),
        "pairs": len(entries) if splits.has_pairs else 0,
        "prompts": len({entry.position for entry in entries}),
        "splits": {name: len(part) for name, part in splits.parts.items()},
        "dropped": dict(splits.dropped),
        "longer_wins": None,
        "sample": {"prompt": sample.prompts[0]},
    }
    if splits.has_pairs:
        lengths |= {"chosen": chosen, "rejected": rejected}
        report["longer_wins"] = stats.share(stats.wins(chosen - rejected).tolist())
        report["sample"] |= sample.pairs[0].columns
    points = {"median": 50, "p95": 95, "longest": 100}
    report["characters"] = {
        name: {point: int(np.percentile(values, q)) for point, q in points.items()}
        for name, values in lengths.items()
    }
    return Inspection(**report, power=Power.of(splits, settings) if splits.has_pairs else None)


@dataclass(frozen=True)
class Power:
    select_pairs: int
    test_pairs: int
    provable_agreement: float | None  # Of the weakest rule that `select` keeps half of the time.
    accuracy_margin: float | None  # Half of the test accuracy's 95% interval.
    select_pairs_needed: int  # To prove a good rule.
    may_keep_nothing: bool

    @classmethod
    def of(cls, splits: Splits, settings: SelectConfig) -> "Power":
        select, test = _effective_size(splits.select), _effective_size(splits.test)
        z = NormalDist().inv_cdf(1 - settings.significance / _RULES)
        agreement = 0.5 + z / 2 / math.sqrt(select * _COVERAGE) if select else math.inf
        needed = (z / 2 / (_GOOD_AGREEMENT - 0.5)) ** 2 / _COVERAGE
        return cls(
            select_pairs=len(splits.select),
            test_pairs=len(splits.test),
            provable_agreement=agreement if agreement <= 1 else None,
            accuracy_margin=min(0.5, 0.98 / math.sqrt(test)) if test else None,
            select_pairs_needed=math.ceil(needed * (len(splits.select) / select if select else 1)),
            may_keep_nothing=settings.enabled and settings.strict and select < needed,
        )

    def __str__(self) -> str:
        proves, measures = "no rule", "nothing"
        if self.provable_agreement:
            proves = f"a rule that is right at least {self.provable_agreement:.0%} of the time"
        if self.accuracy_margin:
            measures = f"accuracy to about {100 * self.accuracy_margin:.0f} points either way"
        text = (
            f"{self.select_pairs:,} select pairs can prove {proves}, "
            f"and {self.test_pairs:,} test pairs measure {measures}."
        )
        if self.may_keep_nothing:
            text += (
                f"\nThat is too few: `select` needs about {self.select_pairs_needed}, and may keep "
                "no rule. Add pairs, or raise data.select_share and data.test_share in a run's "
                "first command, or pass --set select.strict=false to keep unproven rules."
            )
        return text


def _effective_size(split: Split) -> float:
    """As many independent pairs, by Kish's design effect."""
    if not split:
        return 0
    pairs_a_prompt = len(split) / len({entry.group for entry in split.entries})
    return len(split) / (1 + (pairs_a_prompt - 1) * _CORRELATION)


def exported(splits: Splits, parts: Sequence[Split]) -> Iterator[Row]:
    for scan in splits.scans:
        entries = [entry for part in parts if part.source is scan for entry in part.entries]
        for raw, example in scan.reread(entries):
            yield as_trl(example, splits.unused.of(raw), splits)


def as_trl(example: Example, own: Row, splits: Splits) -> Row:
    row: dict[str, Any] = (
        example.columns if isinstance(example, PreferencePair) else {"prompt": example}
    )
    if splits.checklist_inputs:
        row["rules"] = as_rows(splits.checklist(row["prompt"]))
    return beside(own, row, TRL_COLUMNS)
