"""Errors that users can act on. Each message names the cause and the fix."""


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
