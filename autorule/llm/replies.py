"""What a server's reply means: an answer, a passing fault, a rejected request, or the end."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from autorule.core import secrets
from autorule.core.errors import AutoRuleError, RequestError

# What a reply of the wrong shape raises when it is indexed.
MALFORMED = (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError)

_SEARCHED_FOR_KEYS = 10_000
_BAD_KEY = re.compile(r"invalid_api_key|api key not valid", re.IGNORECASE)
_NO_CREDIT = re.compile(
    r"insufficient[_ ](quota|balance|credits)|balance is too low", re.IGNORECASE
)
_MODERATED = re.compile(r"moderation|flagged|content[_ ](filter|policy|management)", re.IGNORECASE)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION = r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|h)"
# As in "retryDelay": "34s", "try again in 1m30s" or "retry after 20 seconds".
_STATED_WAIT = re.compile(rf"(?i:retry_?delay\W+|(?:again|retry) (?:in|after) )((?:{_DURATION})+)")
_NO_MODEL = re.compile(
    r"model_not_found|(not a valid|unknown|invalid) model"
    r"|\bmodel\b[^,]{0,80}\b(not exist|not found)",
    re.IGNORECASE,
)


class PassingError(RequestError):
    """A failure that may be gone on the next try."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RateLimitError(PassingError):
    """Too many calls or tokens lately."""


class RejectedError(RequestError):
    """The server understood the request, and will not take it as it is."""


@dataclass(frozen=True)
class Reply:
    url: str
    status: int
    headers: Mapping[str, str]
    text: str
    keys: Sequence[str]  # Kept out of its messages.

    def answer(self, role: str) -> Any:
        """The JSON body. Raises as `Endpoint.post` describes."""
        status = self.status
        try:
            body = json.loads(self.text)
            # Some routers put errors inside a 200.
            inner = body.get("error") or (body.get("choices") or [{}])[0].get("error")
        except MALFORMED:
            body, inner = None, True
        if 200 <= status < 300:
            if not inner:
                return body
            code = str(inner.get("code")) if isinstance(inner, dict) else ""
            status = int(code) if re.fullmatch(r"[45]\d\d", code) else 500
        if status in (400, 403) and _MODERATED.search(self.text):  # It may quote the input.
            raise RequestError(str(self))
        if status == 403 and "logprob" in self.text.lower():
            raise RejectedError(str(self))
        self.stop_if_refused(role, status)
        if status == 404 or _NO_MODEL.search(self.text):
            raise AutoRuleError(
                f"{self.url} is not a known route or model ({self}). "
                f"Check {flag(role)} and {flag(role, 'url')}."
            )
        if status in (408, 429) or status >= 500:
            kind = RateLimitError if status == 429 else PassingError
            raise kind(str(self), self._retry_after())
        raise RejectedError(str(self))

    def stop_if_refused(self, role: str, status: int) -> None:
        refusal = f"The {role} at {self.url} refused the call ({self})"
        if status in (401, 403) or (status >= 400 and _BAD_KEY.search(self.text)):
            raise AutoRuleError(
                f"{refusal}. Export a valid key, and name its variable "
                f"with --set {'eval' if role == 'policy' else role}.api_key_env=NAME."
            )
        if status == 402 or (status >= 400 and _NO_CREDIT.search(self.text)):
            raise AutoRuleError(f"{refusal}. Add credit and run it again.")

    def __str__(self) -> str:
        text = secrets.hidden(self.text[:_SEARCHED_FOR_KEYS], self.keys)
        return f"HTTP {self.status}: {' '.join(text[:2000].split())[:300]}"

    def _retry_after(self) -> float:
        """From the header, in seconds or as a date; or else from the body."""
        value = self.headers.get("Retry-After", "").strip()
        if re.fullmatch(r"\d{1,9}(\.\d+)?", value):
            return float(value)
        try:
            return parsedate_to_datetime(value).timestamp() - time.time()
        except ValueError:
            stated = _STATED_WAIT.search(self.text[:_SEARCHED_FOR_KEYS])
            parts = re.findall(_DURATION, stated[1]) if stated else []
            return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def usage(reply: Any) -> tuple[int, int]:
    """The tokens read and written, or 0 where the server does not say."""
    counts = reply.get("usage") if isinstance(reply.get("usage"), dict) else {}
    details = counts.get("completion_tokens_details")
    counts = {**(details if isinstance(details, dict) else {}), **counts}
    read, written, total, reasoning = (
        found if type(found := counts.get(f"{name}_tokens")) is int else 0
        for name in ("prompt", "completion", "total", "reasoning")
    )
    # Some providers bill for reasoning, and leave it out of the completion's count.
    return read, max(written + reasoning * (reasoning > written), total - read)


def price_key(role: str) -> str:
    return f"{'eval' if role == 'policy' else role}.price"


def flag(role: str, key: str = "model") -> str:
    """How a user sets one of a role's keys."""
    if role in ("teacher", "judge", "evaluator"):
        return f"--{role}" if key == "model" else f"--{role}-{key}"
    return "--policy MODEL@URL" if role == "policy" else f"{role}.{key}"
