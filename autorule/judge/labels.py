"""Labels files: replies, and whether each meets each rule, as someone decided."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autorule.core.conversation import Response
from autorule.core.errors import UsageError
from autorule.core.files import digest
from autorule.core.logs import logger
from autorule.core.readers import Source, name_of, read_records
from autorule.core.readers.cells import number, plain
from autorule.core.schema import suggestion
from autorule.data.replies import response_in
from autorule.rules import Rule, RuleSet

FEWEST_ROWS = 10

_WORDS = {"y": 1, "n": 0, "pass": 1, "fail": 0, "met": 1, "not_met": 0}
_BLANKS = {"", "-", "?", "null", "none", "nan", "na", "n/a", "#n/a"}


@dataclass(frozen=True)
class Labels:
    name: str
    rules: tuple[Rule, ...]
    responses: list[Response]
    values: np.ndarray  # Responses x rules: 1, 0, or NaN where there is no label.
    places: list[str]  # Where each response stands in the file.
    are_hardest: bool = False  # Most were picked for being the judge's least certain.

    @classmethod
    def read(cls, source: Source, rule_set: RuleSet) -> "Labels":
        """Rows without a label are left out, as are labels for rules that `select` dropped."""
        path = name_of(source)
        rules, selection = rule_set.rules, rule_set.selection
        names = _Names(rules, {rule.id for rule in selection.dropped} if selection else set())
        responses, rows, places, hardest = [], [], [], 0
        for where, row in read_records(source, "prompt", "response"):
            if not np.isnan(values := names.labels_of(row, where)).all():
                responses.append(response_in(row, where))
                rows.append(values)
                places.append(where)
                hardest += row.get("picked") == "least certain"
        if names.unused:
            logger.warning(
                f"{path}: these columns are no rule's id, and are not used: "
                f"{', '.join(sorted(names.unused))}."
            )
        if not rows:
            raise UsageError(
                f"{path} holds no label for these rules. Give each row `labels`, a map from rule "
                f"id to 1, 0 or null; or give a sheet a column for each id, such as {rules[0].id}."
            )
        if len(rows) < FEWEST_ROWS:
            raise UsageError(
                f"{path} has too few labelled rows: {len(rows)}. "
                f"Label at least {FEWEST_ROWS}, and 100 or more for figures that mean something."
            )
        return cls(path, rules, responses, np.array(rows), places, 2 * hardest > len(rows))

    @property
    def hash(self) -> str:
        return digest([response.messages for response in self.responses])

    def problems(self, fewest: int = 1) -> dict[Rule, str]:
        """The rules that lack `fewest` labels of each class."""
        problems = {}
        for rule, column in zip(self.rules, self.values.T, strict=True):
            ones, zeros = int((column == 1).sum()), int((column == 0).sum())
            if not ones + zeros:
                problems[rule] = f"{rule.id} has no labels"
            elif not (ones and zeros):
                problems[rule] = f"{rule.id} has one class only: every label is {int(ones > 0)}"
            elif min(ones, zeros) < fewest:
                problems[rule] = f"{rule.id} has too few of one class: {ones} pass, {zeros} fail"
        return problems

    def measurable(self, fewest: int = 1) -> "Labels":
        """Without the rules that have problems, each of which is named."""
        problems = self.problems(fewest)
        fix = f"Each rule needs at least {fewest} that pass and {fewest} that fail; label more."
        if len(problems) == len(self.rules):
            lines = "".join(f"\n  {each}" for each in list(problems.values())[:10])
            raise UsageError(f"No rule can be measured on {self.name}:{lines}\n{fix}")
        for problem in problems.values():
            logger.warning(f"{problem}, so it is left out. {fix}")
        kept = [at for at, rule in enumerate(self.rules) if rule not in problems]
        rules = tuple(self.rules[at] for at in kept)
        return replace(self, rules=rules, values=self.values[:, kept])


class _Names:
    """Finds a rule by its id or its text, in any letter case or punctuation."""

    def __init__(self, rules: Sequence[Rule], dropped: set[str]) -> None:
        self._dropped = dropped
        self._ids = [rule.id for rule in rules]
        self._exact = {rule.id: at for at, rule in enumerate(rules)}
        self._loose: dict[str, set[int]] = {}
        for at, rule in enumerate(rules):
            for name in (rule.id, f"labels {rule.id}", rule.text):
                self._loose.setdefault(plain(name), set()).add(at)
        self.unused: set[str] = set()

    def labels_of(self, row: dict[str, Any], where: str) -> np.ndarray:
        values = np.full(len(self._ids), np.nan)
        if "labels" in row:
            for name, value in _mapping(row["labels"], where).items():
                if (at := self._find(name, where)) is not None:
                    values[at] = _label(value, name, where)
                elif name not in self._dropped:
                    raise UsageError(
                        f"{where}: unknown rule id {name!r}; the rule file has no such rule. "
                        f"{suggestion(str(name), self._ids)}"
                    )
            return values
        for name in row.keys() - {
            "prompt",
            "response",
            "system",
            "system_prompt",
            "input",
            "context",
        }:
            if (at := self._find(name, where)) is None:
                self.unused.add(name)
            else:
                values[at] = _label(row[name], name, where)
        return values

    def _find(self, name: str, where: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        if len(found := self._loose.get(plain(name), set())) > 1:
            raise UsageError(f"{where}: {name!r} fits several rules. Give them distinct ids.")
        return next(iter(found), None)


def _mapping(labels: Any, where: str) -> dict[str, Any]:
    if isinstance(labels, str):  # A sheet holds the map as JSON.
        with suppress(ValueError, RecursionError):
            labels = json.loads(labels.strip() or "null")
    if not isinstance(labels, dict | None):
        raise UsageError(f'{where}: `labels` must map rule ids to labels, as in {{"polite": 1}}.')
    return labels or {}


def _label(value: Any, name: str, where: str) -> float:
    if (found := _WORDS.get(plain(value), number(value))) in (0, 1):
        return float(found)
    if str(value).strip().lower() in _BLANKS:
        return np.nan
    raise UsageError(f"{where}: {name} is {value!r:.40}. A label is 1, 0, or empty where unknown.")
