"""Exact checks: rules that are settled by looking at the reply, with no model call."""

import json
import math
from contextlib import suppress
from typing import Literal, Self
from unicodedata import normalize

import regex
from pydantic import NonNegativeInt, field_validator, model_validator

from autorule.core import words
from autorule.core.schema import Schema
from autorule.rules import calculator

_REGEX_SECONDS = 1.0
_MISTAKES_NAMED = 5
# A pattern has no time limit while it compiles, and counted repeats multiply its size.
_MAX_REPEAT_PRODUCT = 100_000


class Check(Schema):
    """Conditions that must all hold. Data only, so that a shared rule file cannot run code."""

    min_words: NonNegativeInt | None = None
    max_words: NonNegativeInt | None = None
    min_chars: NonNegativeInt | None = None
    max_chars: NonNegativeInt | None = None
    contains: str | None = None
    regex: str | None = None
    valid_json: bool | None = None
    correct_calculations: Literal[True] | None = None
    ignore_case: bool = False
    negate: bool = False

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            _require_compilable(pattern)
        return pattern

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not self.model_dump(exclude={"ignore_case", "negate"}, exclude_none=True):
            raise ValueError("a check needs a condition, such as max_words, contains or regex.")
        return self

    def __str__(self) -> str:
        return json.dumps(self.changed(), ensure_ascii=False)

    def passes(self, reply: str) -> bool:
        """Raises `TimeoutError` if the regular expression or the calculator runs too long."""
        holds = (
            _within(words.count(reply), self.min_words, self.max_words)
            and _within(len(reply), self.min_chars, self.max_chars)
            and (self.contains is None or self._finds(regex.escape(self.contains), reply))
            and (self.regex is None or self._finds(self.regex, reply))
            and (self.valid_json is None or _is_json(reply) == self.valid_json)
            and not (self.correct_calculations and calculator.mistakes(reply))
        )
        return holds != self.negate

    def note(self, reply: str) -> str:
        """Why a reply failed, where the rule's text cannot say."""
        with suppress(TimeoutError):
            mistakes = calculator.mistakes(reply) if self.correct_calculations else []
            return " ".join(mistakes[:_MISTAKES_NAMED])
        return ""

    def _finds(self, pattern: str, reply: str) -> bool:
        flags = regex.IGNORECASE if self.ignore_case else 0
        # é has two spellings.
        pattern, reply = normalize("NFC", pattern), normalize("NFC", reply)
        try:
            return regex.search(pattern, reply, flags, timeout=_REGEX_SECONDS) is not None
        except TimeoutError:
            raise TimeoutError("the check's regular expression ran out of time") from None


def _require_compilable(pattern: str) -> None:
    on_groups = [max(1, int(count)) for count in regex.findall(r"\)\s*\{(\d+)", pattern)]
    on_atoms = [int(count) for count in regex.findall(r"(?<!\))\{(\d+)", pattern)]
    if math.prod(on_groups) * max([1, *on_atoms]) > _MAX_REPEAT_PRODUCT:
        raise ValueError("its counted repeats are too large. Use + or *, with max_chars.")
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"not a valid regular expression ({error}).") from None


def _within(value: int, low: int | None, high: int | None) -> bool:
    return (low is None or value >= low) and (high is None or value <= high)


def _is_json(text: str) -> bool:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is Python's, not JSON's")

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True
