"""Count the calls that an outage left unanswered, so that their stage is not sealed as finished."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Ends the reason for a failure that a rerun may mend. A reason is plain text, wherever it travels.
TEMPORARY = " (temporary)"

_found: ContextVar[list[str] | None] = ContextVar("gaps", default=None)


def note(reasons: Iterable[object]) -> None:
    """For failures that are final: every retry has been spent."""
    if (found := _found.get()) is not None:
        found += [each for each in reasons if isinstance(each, str) and each.endswith(TEMPORARY)]


def any_so_far() -> bool:
    return bool(_found.get())


@contextmanager
def collected() -> Iterator[list[str]]:
    found: list[str] = []
    token = _found.set(found)
    try:
        yield found
    finally:
        _found.reset(token)
