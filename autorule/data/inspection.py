"""What `data inspect` reports, from the entries alone."""

from dataclasses import asdict
from typing import Any

import numpy as np

from autorule import stats
from autorule.data.splits import Splits


def inspect(splits: Splits) -> dict[str, Any]:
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
        report["longer_wins"] = asdict(stats.share(stats.wins(chosen - rejected).tolist()))
        report["sample"] |= {"chosen": sample.pairs[0].chosen, "rejected": sample.pairs[0].rejected}
    points = {"median": 50, "p95": 95, "longest": 100}
    report["characters"] = {
        name: {point: int(np.percentile(values, q)) for point, q in points.items()}
        for name, values in lengths.items()
    }
    return report
