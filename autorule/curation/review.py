"""Hold each pair's label against the rules, to find the labels that are likely wrong."""

import json
import math
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import tee
from typing import Any, Literal

import numpy as np

from autorule.core import stats
from autorule.core.config import FORM_TERMS, Config, GrpoConfig, RewardConfig, RewardModelConfig
from autorule.core.errors import UsageError
from autorule.core.files import json_line
from autorule.core.tables import Table
from autorule.curation.inspection import as_trl
from autorule.data import PreferencePair, Splits, columns
from autorule.data.columns import Row
from autorule.data.pairs import both_sides
from autorule.reward import RuleReward
from autorule.reward.reward import Shortfall
from autorule.rules import RuleSet

Outcome = Literal["agree", "disagree", "tied", "unscored"]

_SIDE = re.compile("chosen|rejected")


@dataclass
class Group:
    """The rows that share a value in one column."""

    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def accuracy(self) -> stats.Estimate | None:
        credit = {"agree": 1, "tied": 0.5, "disagree": 0}
        scored = [credit[each] for each in self.outcomes if each in credit]
        return stats.share(scored) if scored else None


@dataclass
class ReviewResult(Table):
    whole: Group = field(default_factory=Group, repr=False)
    groups: dict[str, dict[str, Group]] = field(default_factory=dict, repr=False)  # By column.

    @property
    def counts(self) -> Counter[Outcome]:
        """Of all rows, written or not."""
        return Counter(self.whole.outcomes)


class Review:
    """A pair is tied unless one side leads by more than 0, and by at least `min_margin`."""

    def __init__(
        self, config: Config, rules: RuleSet, splits: Splits, min_margin: float, by: Sequence[str]
    ) -> None:
        splits.require_pairs("A review")
        # A reward model may have learnt these very labels.
        plain = config.reward.model_copy(update=RewardConfig().model_dump(include=set(FORM_TERMS)))
        rules_alone = {"reward_model": RewardModelConfig(), "reward": plain, "grpo": GrpoConfig()}
        self._config = config.model_copy(update={**rules_alone, "out": None})
        self._splits, self._min_margin = splits, min_margin
        self._rules, self._shortfall = rules, Shortfall()
        for name in by:
            if all(_cell(raw, name) is columns.ABSENT for raw, _ in self._rows()):
                known = ", ".join(splits.unused.names) or "none"
                raise UsageError(f"--by names {name}, which no row has. Columns to try: {known}.")
        self.whole = Group()
        self.groups: dict[str, dict[str, Group]] = {name: defaultdict(Group) for name in by}

    def rows(self, keep: Collection[str], relabel: bool) -> Iterator[Row]:
        """The lowest margin first. Rows wait on disk, so any number can be sorted."""
        places = []
        with tempfile.TemporaryFile() as spool:
            for raw, pair, found in self._reviewed():
                outcome = self._count(raw, found["margin"])
                if keep and outcome not in keep:
                    continue
                if relabel:
                    if isinstance(pair, str):
                        continue
                    raw = self._labelled(raw, pair, swap=outcome == "disagree")
                    found["relabelled"] = outcome == "disagree"
                places.append(
                    (math.inf if outcome == "unscored" else found["margin"], spool.tell())
                )
                spool.write(json_line(columns.beside(raw, found)).encode() + b"\n")
            for _, place in sorted(places):
                spool.seek(place)
                yield json.loads(spool.readline())
        shortfall = self._shortfall
        shortfall.check(shortfall.had_outage or bool(keep and shortfall.unscored))

    def _rows(self) -> Iterator[tuple[Row, Any]]:
        rows = (each for scan in self._splits.scans for each in scan.as_written())
        return ((raw, example) for raw, example in rows if raw is not None)

    def _reviewed(self) -> Iterator[tuple[Row, PreferencePair | str, Row]]:
        reward, (rows, ahead) = RuleReward(self._config, self._rules), tee(self._rows())
        groups = ([] if isinstance(pair, str) else both_sides([pair]) for _, pair in ahead)
        for (scores, place), (raw, pair) in zip(
            reward.evaluate_groups(groups, "review", self._shortfall), rows, strict=True
        ):
            if isinstance(pair, str):
                yield raw, pair, {"margin": None, "deciding_rules": [], "unscored": pair}
                continue
            chosen, rejected = place.start, place.start + 1
            margin = round(float(scores.rule_mean[chosen] - scores.rule_mean[rejected]), 9) + 0.0
            if np.isnan(margin):
                yield raw, pair, {"margin": None, "deciding_rules": [], "unscored": scores.failure}
                continue
            sides = (chosen, rejected) if margin > 0 else (rejected, chosen)
            deciding = scores.deciding_rules(*sides) if margin else []
            yield raw, pair, {"margin": margin, "deciding_rules": deciding}

    def _count(self, raw: Row, margin: float | None) -> Outcome:
        outcome: Outcome = "unscored" if margin is None else "tied"
        if margin and abs(margin) >= self._min_margin:
            outcome = "agree" if margin > 0 else "disagree"
        self.whole.outcomes.append(outcome)
        for name, groups in self.groups.items():
            value = _cell(raw, name)
            is_blank = value is columns.ABSENT or value is None or not str(value).strip()
            groups["(none)" if is_blank else str(value).strip()].outcomes.append(outcome)
        return outcome

    def _labelled(self, raw: Row, pair: PreferencePair, swap: bool) -> Row:
        """In one form, since layouts say who won in many ways. `chosen_model` follows its reply."""
        own = self._splits.unused.of(raw)
        if swap:
            names = {str(name).lower(): name for name in own}
            twins = {
                name: names.get(_SIDE.sub(_other_side, low), name) for low, name in names.items()
            }
            pair, own = pair.swapped(), {name: own[twins.get(name, name)] for name in own}
        return as_trl(pair, own, self._splits)


def _other_side(side: re.Match[str]) -> str:
    return "rejected" if side[0] == "chosen" else "chosen"


def _cell(raw: Row, path: str) -> Any:
    return columns.look_up(columns.by_plain_names(raw), path)
