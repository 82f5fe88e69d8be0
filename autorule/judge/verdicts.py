"""What every judge returns, and the cheapest way to each verdict: a check, the cache, a model."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from autorule.core.chat import Response
from autorule.core.files import digest
from autorule.judge.cache import VerdictCache
from autorule.rules import Rule

# The probability that a rule is met, or the reason why there is none.
Cell = float | str
# Bounds what a back end holds in memory, and what a kill can lose.
_RESPONSES_A_CALL = 256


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
        cell if isinstance(cell, str) or np.isfinite(cell) else "the judge's output is not finite"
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
    is_generative: bool = False  # A chat model, not an entailment one.

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        conversations = [digest(response.messages) for response in responses]
        distinct = {
            conversation: response
            for conversation, response in zip(conversations, responses, strict=True)
            if response.text.strip()
        }
        judged = self._by_model(distinct, [rule for rule in rules if rule.check is None])

        def settle(conversation: str, reply: str, rule: Rule) -> tuple[Cell, bool]:
            if conversation not in distinct:  # Or silence would pass every "avoid X" rule.
                return 0.0, False
            if rule.check is None:
                return judged[self._key(conversation, rule)]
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

    def _by_model(
        self, responses: dict[str, Response], rules: list[Rule]
    ) -> dict[str, tuple[Cell, bool]]:
        keys = [self._key(conversation, rule) for conversation in responses for rule in rules]
        known: dict[str, tuple[Cell, bool]] = {**self.cache.read(keys)} if self.cache else {}
        lacking = defaultdict(list)
        for conversation in responses:
            if missing := tuple(r for r in rules if self._key(conversation, r) not in known):
                lacking[missing].append(conversation)
        for missing, conversations in lacking.items():
            assert self.back_end, "opened for rules that all have checks"
            for start in range(0, len(conversations), _RESPONSES_A_CALL):
                batch = conversations[start : start + _RESPONSES_A_CALL]
                verdicts = self.back_end.judge([responses[each] for each in batch], missing)
                new = {
                    self._key(conversation, rule): (cell, cut)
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

    def _key(self, conversation: str, rule: Rule) -> str:
        return conversation + digest([self.fingerprint, rule.text])


def _notes(reply: str, rules: Sequence[Rule], cells: Sequence[Cell]) -> dict[str, str]:
    return {
        rule.id: note
        for rule, cell in zip(rules, cells, strict=True)
        if rule.check and cell == 0 and (note := rule.check.note(reply))
    }
