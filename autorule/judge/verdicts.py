"""What every judge takes and returns."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from autorule.core.chat import Response
from autorule.rules import Rule

# The probability that a rule is met, or the reason why there is none.
Cell = float | str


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
    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts: ...
