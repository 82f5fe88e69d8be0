"""What a judge is asked and what it returns. A rule's condition never looks at the reply."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from autorule.core.conversation import Response
from autorule.core.logs import logger
from autorule.rules import Rule

# The probability that a rule's statement is true, or the reason why there is none.
Cell = float | str | None  # None where the rule does not apply.
Answer = tuple[Cell, bool]  # With whether the conversation was cut to get it.
Answers = dict[tuple[int, int], Answer]  # By the numbers of the response and the rule.
Asked = tuple[Response, Sequence[Rule]]
_FEWEST_FOR_A_PATTERN = 20
_EDGE = 1e-12

_CONJUNCTION = re.compile(r"^(?:only )?(?:when(?:ever)?|if)\s+", re.IGNORECASE)


class Verdicts:
    """Responses x rules. A failed cell is NaN and has a reason; it is never 0."""

    def __init__(
        self,
        rules: Sequence[Rule],
        cells: Sequence[Sequence[Cell]],
        shortened: Sequence[bool],
        notes: Sequence[dict[str, str]] = (),
        checklists: Sequence["Verdicts | None"] = (),
    ) -> None:
        self.rules = tuple(rules)
        self.cells = [list(map(finite, row)) for row in cells]
        self.shortened = list(shortened)  # For each response: did a model miss a part of it?
        self.notes = list(notes) or [{} for _ in cells]  # Why a check failed, by rule id.
        self.checklists = list(checklists) or [None] * len(cells)  # Each one's own, as one row.
        flat, shape = [cell for row in self.cells for cell in row], (len(cells), len(self.rules))
        numbers = [None if isinstance(cell, str) else cell for cell in flat]
        self.probabilities = np.array(numbers, dtype=float).reshape(shape)
        self.applies: np.ndarray = np.array(
            [cell is not None for cell in flat], dtype=bool
        ).reshape(shape)

    @classmethod
    def stacked(cls, rules: Sequence[Rule], parts: Sequence["Verdicts"]) -> "Verdicts":
        return cls(
            rules,
            [row for part in parts for row in part.cells],
            [cut for part in parts for cut in part.shortened],
            [row for part in parts for row in part.notes],
            [row for part in parts for row in part.checklists],
        )

    @classmethod
    def collected(cls, rules: Sequence[Rule], count: int, parts: Iterable[Answers]) -> "Verdicts":
        found = {place: answer for part in parts for place, answer in part.items()}
        rows = [[found[row, at] for at in range(len(rules))] for row in range(count)]
        cuts = [any(cut for _, cut in row) for row in rows]
        return cls(rules, [[cell for cell, _ in row] for row in rows], cuts)

    @property
    def answers(self) -> Answers:
        rows = enumerate(zip(self.cells, self.shortened, strict=True))
        return {
            (row, at): (cell, cut) for row, (cells, cut) in rows for at, cell in enumerate(cells)
        }

    def row(self, at: int) -> "Verdicts":
        return Verdicts(self.rules, [self.cells[at]], [self.shortened[at]], [self.notes[at]])

    def for_rules(self, rules: Sequence[Rule]) -> "Verdicts":
        """Some columns, by id. The given rules' thresholds and weights replace the old ones."""
        numbers = {rule.id: at for at, rule in enumerate(self.rules)}
        cells = [[row[numbers[rule.id]] for rule in rules] for row in self.cells]
        notes = [{r.id: row[r.id] for r in rules if r.id in row} for row in self.notes]
        return Verdicts(rules, cells, self.shortened, notes, self.checklists)

    @property
    def passed(self) -> np.ndarray:
        """1 where the statement is true, 0 where it is false, and otherwise NaN."""
        thresholds = [rule.passes_above for rule in self.rules]
        return np.where(np.isnan(self.probabilities), np.nan, self.probabilities > thresholds)

    def degrees(self, by_probability: bool = False) -> np.ndarray:
        """How much each rule counts, from 0 to 1. For most, that is its verdict."""
        found = self.probabilities.copy() if by_probability else self.passed
        for at, rule in enumerate(self.rules):
            if rule.is_graded:
                found[:, at] = graded(self.probabilities[:, at], rule.scale)
        return found

    @property
    def merits(self) -> np.ndarray:
        """As `degrees`, but 1 is always the better: a fault's is reversed."""
        degrees = self.degrees()
        return np.where([rule.is_fault for rule in self.rules], 1 - degrees, degrees)

    @property
    def missing(self) -> np.ndarray:
        return np.isnan(self.probabilities) & self.applies

    @property
    def failures(self) -> Counter[str]:
        rows = self.cells + [own.cells[0] for own in self.checklists if own]
        return Counter(cell for row in rows for cell in row if isinstance(cell, str))


def log_odds(probabilities: np.ndarray | Sequence[float]) -> np.ndarray:
    clipped = np.clip(probabilities, _EDGE, 1 - _EDGE)
    return np.log(clipped) - np.log1p(-clipped)


def graded(probabilities: np.ndarray, scale: tuple[float, float] | None) -> np.ndarray:
    return np.interp(log_odds(probabilities), scale, (0, 1)) if scale else probabilities


def finite(cell: Cell) -> Cell:
    if cell is None or isinstance(cell, str) or math.isfinite(cell):
        return cell
    return "the judge's output is not finite"


def warn_of_constant_rules(rules: Sequence[Rule], passed: np.ndarray) -> None:
    """An exact check cannot be mistaken, and a fault may well never be found."""
    for rule, column in zip(rules, passed.T, strict=True):
        known = column[~np.isnan(column)]
        if rule.is_fault and not known.any():
            continue
        if not rule.check and len(known) >= _FEWEST_FOR_A_PATTERN and np.ptp(known) == 0:
            logger.warning(
                f'"{rule.text}" {"always" if known[0] else "never"} passes, in {len(known)} '
                "replies. If it should not, the judge cannot read it or needs another threshold: "
                "see `autorule judge check`."
            )


class Judge(Protocol):
    """A back end. It is given no rule with a check or a `when`."""

    cache_name: str  # Hashed into every stored verdict's key, so it never changes.

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts: ...

    def reads_whole(self, response: Response, rules: Sequence[Rule]) -> bool:
        """Would it read all of this reply, in one piece?"""
        ...


@runtime_checkable
class ServedJudge(Judge, Protocol):
    """Its answers may be paid for, so each is handed over as it arrives."""

    def arriving(self, asked: Sequence[Asked]) -> Iterator[Answers]:
        """Each response has rules of its own, and all are in flight together."""
        ...


class Condition(Rule):
    """A rule's `when`, as a back end is asked it."""

    @classmethod
    def of(cls, statement: str) -> "Condition":
        return cls.model_validate(_CONJUNCTION.sub("", statement))


def conditions_of(rules: Iterable[Rule]) -> dict[str, Condition]:
    """Those that need a model, by their wording."""
    return {rule.when: Condition.of(rule.when) for rule in rules if isinstance(rule.when, str)}


def judged_rules(rules: Iterable[Rule]) -> list[Rule]:
    """Those that no exact check settles, as a model is asked them."""
    return [rule.unconditional for rule in rules if rule.check is None]


def questions_of(rules: Sequence[Rule]) -> list[Rule]:
    """All that a model is asked for these rules."""
    return [*judged_rules(rules), *conditions_of(rules).values()]
