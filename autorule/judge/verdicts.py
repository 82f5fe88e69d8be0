"""What every judge returns, and the cheapest way to each verdict: a check, the cache, a model."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from autorule.core.chat import Response
from autorule.core.files import digest
from autorule.core.logs import logger, progress_bar
from autorule.judge.cache import VerdictCache
from autorule.rules import Rule

# The probability that a rule is met, or the reason why there is none.
Cell = float | str
# Bounds what a back end holds in memory, and what a kill can lose.
_RESPONSES_A_CALL = 256
_RESPONSES_A_TICK = 64
_FEWEST_FOR_A_PATTERN = 20


class Verdicts:
    """Responses x rules. A failed cell is NaN and has a reason; it is never 0."""

    def __init__(
        self,
        rules: Sequence[Rule],
        cells: Sequence[Sequence[Cell]],
        shortened: Sequence[bool],
        notes: Sequence[dict[str, str]] = (),
    ) -> None:
        self.rules = tuple(rules)
        self.cells = [[_finite(cell) for cell in row] for row in cells]
        self.shortened = list(shortened)  # For each response: was it cut to fit the judge?
        self.notes = list(notes) or [{} for _ in cells]  # Why a check failed, by rule id.
        self.probabilities = np.array(
            [[np.nan if isinstance(cell, str) else cell for cell in row] for row in self.cells],
            dtype=float,
        ).reshape(len(self.cells), len(self.rules))

    @classmethod
    def stacked(cls, rules: Sequence[Rule], parts: Sequence["Verdicts"]) -> "Verdicts":
        cells = [row for part in parts for row in part.cells]
        notes = [row for part in parts for row in part.notes]
        return cls(rules, cells, [cut for part in parts for cut in part.shortened], notes)

    def for_rules(self, rules: Sequence[Rule]) -> "Verdicts":
        """Some columns, by id. The given rules' thresholds and weights replace the old ones."""
        numbers = {rule.id: at for at, rule in enumerate(self.rules)}
        cells = [[row[numbers[rule.id]] for rule in rules] for row in self.cells]
        notes = [{r.id: row[r.id] for r in rules if r.id in row} for row in self.notes]
        return Verdicts(rules, cells, self.shortened, notes)

    @property
    def passed(self) -> np.ndarray:
        """1, 0 or NaN."""
        thresholds = [rule.passes_above for rule in self.rules]
        return np.where(np.isnan(self.probabilities), np.nan, self.probabilities > thresholds)

    def reasons(self, row: int) -> dict[str, str]:
        """Why each of one response's missing verdicts is missing, by rule id."""
        cells = zip(self.rules, self.cells[row], strict=True)
        return {rule.id: cell for rule, cell in cells if isinstance(cell, str)}

    @property
    def failures(self) -> Counter[str]:
        return Counter(cell for row in self.cells for cell in row if isinstance(cell, str))


def _finite(cell: Cell) -> Cell:
    return (
        cell if isinstance(cell, str) or math.isfinite(cell) else "the judge's output is not finite"
    )


def warn_of_constant_rules(rules: Sequence[Rule], passed: np.ndarray) -> None:
    """An exact check is left alone: it cannot be mistaken."""
    for rule, column in zip(rules, passed.T, strict=True):
        known = column[~np.isnan(column)]
        if not rule.check and len(known) >= _FEWEST_FOR_A_PATTERN and np.ptp(known) == 0:
            logger.warning(
                f'"{rule.text}" {"always" if known[0] else "never"} passes, in {len(known)} '
                "replies. If it should not, the judge cannot read it or needs another threshold: "
                "see `autorule judge check`."
            )


class Judge(Protocol):
    cache_name: str  # Hashed into every stored verdict's key, so it never changes.

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts: ...


@dataclass(frozen=True)
class RuleJudge:
    """What holds for every back end. `back_end` is None only if every rule has a check."""

    back_end: Judge | None
    fingerprint: str = ""  # Of all that can change a verdict, but for the conversation and rule.
    cache: VerdictCache | None = None
    is_remote: bool = False
    is_generative: bool = False  # A chat model, not a classifier.
    cached_as: Callable[[str], str] = str  # From a rule's text.
    reads_cache: bool = True

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        conversations = [digest(response.messages) for response in responses]
        distinct = {
            conversation: response
            for conversation, response in zip(conversations, responses, strict=True)
            if response.text.strip()
        }
        keys = {
            rule.text: digest([self.fingerprint, self.cached_as(rule.text)])
            for rule in rules
            if rule.check is None
        }
        judged = self._by_model(distinct, [rule for rule in rules if rule.check is None], keys)

        def settle(conversation: str, reply: str, rule: Rule) -> tuple[Cell, bool]:
            if conversation not in distinct:  # Or silence would pass every "avoid X" rule.
                return 0.0, False
            if rule.check is None:
                return judged[conversation + keys[rule.text]]
            try:
                return float(rule.check.passes(reply)), False
            except TimeoutError:
                return "the check's regular expression ran out of time", False

        rows = [
            [settle(conversation, response.text, rule) for rule in rules]
            for conversation, response in zip(conversations, responses, strict=True)
        ]
        shortened = [any(cut for _, cut in row) for row in rows]
        cells = [[cell for cell, _ in row] for row in rows]
        notes = [_notes(each.text, rules, row) for each, row in zip(responses, cells, strict=True)]
        return Verdicts(rules, cells, shortened, notes)

    def judge_with_progress(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        parts = []
        with progress_bar("judge", len(responses)) as bar:
            for start in range(0, len(responses), _RESPONSES_A_TICK):
                parts.append(self.judge(responses[start : start + _RESPONSES_A_TICK], rules))
                bar.update(len(parts[-1].cells))
        return Verdicts.stacked(rules, parts)

    def _by_model(
        self, responses: dict[str, Response], rules: list[Rule], keys: dict[str, str]
    ) -> dict[str, tuple[Cell, bool]]:
        """A verdict's key is its conversation's hash, followed by its rule's from `keys`."""
        known: dict[str, tuple[Cell, bool]] = {}
        if self.cache and self.reads_cache:
            known |= self.cache.read([each + key for each in responses for key in keys.values()])
        lacking = defaultdict(list)
        for conversation in responses:
            if missing := tuple(r for r in rules if conversation + keys[r.text] not in known):
                lacking[missing].append(conversation)
        for missing, conversations in lacking.items():
            assert self.back_end, "opened for rules that all have checks"
            for start in range(0, len(conversations), _RESPONSES_A_CALL):
                batch = conversations[start : start + _RESPONSES_A_CALL]
                verdicts = self.back_end.judge([responses[each] for each in batch], missing)
                new = {
                    conversation + keys[rule.text]: (cell, cut)
                    for conversation, row, cut in zip(
                        batch, verdicts.cells, verdicts.shortened, strict=True
                    )
                    for rule, cell in zip(missing, row, strict=True)
                }
                known |= new
                if self.cache:  # Failures are left out, so that they are asked again.
                    self.cache.write(
                        {k: (p, cut) for k, (p, cut) in new.items() if not isinstance(p, str)}
                    )
        return known


def _notes(reply: str, rules: Sequence[Rule], cells: Sequence[Cell]) -> dict[str, str]:
    return {
        rule.id: note
        for rule, cell in zip(rules, cells, strict=True)
        if rule.check and cell == 0 and (note := rule.check.note(reply))
    }
