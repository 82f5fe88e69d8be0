"""Errors that users can act on, and the calls that an outage left unanswered.

Each message names the cause and the fix. A stage with unanswered calls is not sealed as finished.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Ends the reason for a failure that a rerun may mend. A reason is plain text, wherever it travels.
TEMPORARY = " (temporary)"

_unanswered: ContextVar[list[str] | None] = ContextVar("incomplete", default=None)


class AutoRuleError(Exception):
    """The work could not be done. The command line prints the message and exits 1."""

    exit_code = 1


class UsageError(AutoRuleError):
    """A flag, setting or input file is wrong."""

    exit_code = 2


class RequestError(AutoRuleError):
    """One call to an endpoint failed; others may still succeed."""


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def note_incomplete(reasons: Iterable[object]) -> None:
    """For failures that are final: every retry has been spent."""
    if (found := _unanswered.get()) is not None:
        found += [each for each in reasons if isinstance(each, str) and each.endswith(TEMPORARY)]


def count_incomplete() -> int:
    return len(_unanswered.get() or ())


@contextmanager
def collecting_incomplete() -> Iterator[list[str]]:
    found: list[str] = []
    token = _unanswered.set(found)
    try:
        yield found
    finally:
        _unanswered.reset(token)
