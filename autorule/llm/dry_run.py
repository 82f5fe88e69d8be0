"""A dry run is the real command, with a counter in each model's place.

Saved answers are read as usual. For any other, the counter gives a placeholder of a likely size, so
that the later calls can be counted too. Nothing that follows from one is saved, logged or returned.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from autorule.core.config import Price
from autorule.core.conversation import Message
from autorule.core.logs import logger
from autorule.core.tables import Tabular

BYTES_A_TOKEN = 4


@dataclass
class Step:
    name: str
    is_served: bool
    price: Price | None
    calls: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    most_output_tokens: int = 0

    @property
    def counts(self) -> tuple[int, int, int, int]:
        return self.calls, self.prompt_tokens, self.output_tokens, self.most_output_tokens

    def times(self, count: int) -> "Step":
        return Step(self.name, self.is_served, self.price, *(count * n for n in self.counts))

    @property
    def cost(self) -> float | None:
        """None where it has one that is not known."""
        if not self.is_served:
            return 0
        return self.price.of(self.prompt_tokens, self.output_tokens) if self.price else None


@dataclass
class CallEstimate(Tabular):
    """The calls that a command has yet to make."""

    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What cannot be known beforehand.
    # What would have gone into the cache, by table and key, so that nothing is counted twice.
    unsaved: dict[str, dict[str, Any]] = field(
        default_factory=lambda: defaultdict(dict), repr=False
    )

    def records(self) -> list[dict[str, Any]]:
        return [{**vars(step), "cost": step.cost} for step in self.steps]


class _Ended(Exception):
    pass


_estimate: ContextVar[CallEstimate | None] = ContextVar("estimate", default=None)
_step: ContextVar[str | None] = ContextVar("step", default=None)


@contextmanager
def counting() -> Iterator[CallEstimate]:
    def is_true(_: object) -> bool:
        """Until the first placeholder, which comes with a count or a note."""
        return _estimate.get() is not estimate or not (estimate.steps or estimate.notes)

    token = _estimate.set(estimate := CallEstimate())
    logger.addFilter(is_true)
    try:
        with going_on():
            yield estimate
    finally:
        logger.removeFilter(is_true)
        _estimate.reset(token)


def current() -> CallEstimate | None:
    return _estimate.get()


def end() -> None:
    """No call follows, so a dry run stops here. A real run goes on."""
    if current():
        raise _Ended


def going_on() -> AbstractContextManager[None]:
    """For a command that calls several functions, each of which would end its dry run."""
    return suppress(_Ended)


def note(text: str) -> None:
    if (estimate := current()) and text not in estimate.notes:
        estimate.notes.append(text)


@contextmanager
def step(name: str) -> Iterator[None]:
    """Names the row that the calls within are counted in."""
    token = _step.set(name)
    try:
        yield
    finally:
        _step.reset(token)


@dataclass(frozen=True)
class Meter:
    """Counts for one model."""

    role: str
    is_served: bool
    price: Price | None

    def add(self, calls: int, prompt_tokens: int, each_output: int, each_limit: int) -> None:
        estimate = current()
        assert estimate
        own = _step.get() or self.role, self.is_served, self.price
        if not (
            row := next((s for s in estimate.steps if (s.name, s.is_served, s.price) == own), None)
        ):
            estimate.steps.append(row := Step(*own))
        row.calls += calls
        row.prompt_tokens += prompt_tokens
        row.output_tokens += calls * each_output
        row.most_output_tokens += calls * each_limit


def tokens(messages: Sequence[Message], *more: str) -> int:
    texts = [*(message["content"] for message in messages), *more]
    return sum(len(text.encode()) for text in texts) // BYTES_A_TOKEN
