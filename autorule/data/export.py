"""Pairs in TRL's conversational form, with the user's own columns beside them."""

from collections.abc import Iterator, Sequence
from typing import Any

from autorule.data.checklists import as_rows
from autorule.data.columns import Row, beside
from autorule.data.pairs import Example, PreferencePair
from autorule.data.splits import Split, Splits

TRL_COLUMNS = ("prompt", "chosen", "rejected", "messages", "completion", "label")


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
