"""Exact checks, which settle a rule by looking at the text, with no model call."""

import inspect
import json
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Literal, Self
from unicodedata import normalize

import regex
from pydantic import NonNegativeInt, field_validator, model_validator

from autorule.core import words
from autorule.core.conversation import Messages, Response, ToolCall
from autorule.core.errors import UsageError, first_line
from autorule.core.files import digest
from autorule.core.schema import Schema
from autorule.rules import measures
from autorule.rules.calculator import mistakes as wrong_calculations

_REGEX_SECONDS = 1.0
_MISTAKES_NAMED = 5
# A pattern has no time limit while it compiles, and counted repeats multiply its size.
_MAX_REPEAT_PRODUCT = 100_000
# The functions that this process was given. A rule file holds only a name, and so runs no code.
functions: dict[str, Callable[..., Any]] = {}


class UndecidedError(Exception):
    """The check has no verdict on this reply. The message is the reason."""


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
    tool: str | tuple[str, ...] | None = None  # The name of a call, or any of several.
    arguments: "Check | None" = None  # On that call's arguments.
    measure: measures.Name | None = None  # It is met by degrees: not at `low`, fully at `high`.
    low: float = 0
    high: float = 1
    function: str | None = None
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
        given = self.model_dump(exclude={"ignore_case", "negate", "low", "high"}, exclude_none=True)
        if not given:
            raise ValueError("a check needs a condition, such as max_words, contains or regex.")
        alone = {"measure", "regex"} if self.measure == "rate" else {"measure"}
        if self.measure and given.keys() != alone:
            raise ValueError(
                "a measure takes `low` and `high`, and `rate` a `regex`. Nothing else."
            )
        if self.function and len(given) > 1:
            raise ValueError("a function takes no other condition.")
        if self.low >= self.high or ((self.low, self.high) != (0, 1) and not self.measure):
            raise ValueError("`low` and `high` are the range of a `measure`, from low to high.")
        return self

    @classmethod
    def calling(cls, function: Callable[..., Any]) -> Self:
        """It takes the reply, and the prompt's messages if it has a second parameter."""
        parameters = inspect.signature(function).parameters.values()
        takes_prompt = sum(each.default is each.empty for each in parameters) > 1
        code = getattr(function, "__code__", None)
        held = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        parts = (
            [code.co_code.hex(), code.co_names, code.co_consts, function.__defaults__]
            if code
            else [function]
        )
        name = f"{getattr(function, '__name__', 'function')}@{digest(repr([parts, held]))[:8]}"
        functions[name] = function if takes_prompt else partial(_of_reply, function)
        return cls(function=name)

    def __str__(self) -> str:
        return json.dumps(self.changed(), ensure_ascii=False)

    @property
    def is_about_calls(self) -> bool:
        return self.tool is not None or self.arguments is not None

    @property
    def is_graded(self) -> bool:
        return bool(self.measure or self.function)

    @property
    def is_about_length(self) -> bool:
        limits = {"min_words", "max_words", "min_chars", "max_chars", "negate"}
        return self.measure == "length" or self.changed().keys() <= limits

    def degree(self, said: str | ToolCall, prompt: Messages = ()) -> float:
        """From 0 to 1. Raises `UndecidedError` where it runs too long, or its function fails."""
        try:
            if not self.is_graded:
                return float(self.passes(said))
            value = (self.measured(str(said), prompt) - self.low) / (self.high - self.low)
        except TimeoutError as error:
            raise UndecidedError(error) from None
        return abs(self.negate - min(1.0, max(0.0, value)))

    def measured(self, text: str, prompt: Messages) -> float:
        """On its own scale, before `low` and `high`."""
        if self.measure:
            matches = len(self._search("findall", self.regex, text)) if self.regex else 0
            return measures.measure(self.measure, text, prompt, matches)
        if self.function not in functions:
            raise UsageError(
                f"A rule's check is the Python function {self.function}, and a rule file runs no "
                "code. Give the rule from Python, with the function as its `check`."
            )
        try:
            value = float(functions[self.function](text, prompt))
        except Exception as error:  # It is the user's code.
            raise UndecidedError(f"{self.function} failed: {first_line(error)}") from None
        if not 0 <= value <= 1:
            raise UndecidedError(
                f"{self.function} must return true, false, or a number from 0 to 1"
            )
        return value

    def passes(self, said: str | ToolCall) -> bool:
        """Raises `TimeoutError` if the regular expression or the calculator runs too long."""
        if self.is_graded:
            return self.degree(said) > 0.5
        call, text = (None, said) if isinstance(said, str) else (said, said.searchable)
        is_wanted = not self.is_about_calls or (call is not None and self._is_the_call(call))
        return (is_wanted and self._text_test()(text)) != self.negate

    def degrees(self, replies: Sequence[Response]) -> list[float | str]:
        """As `degree` of each one's answer, or the reason why there is none."""
        is_plain = not (self.is_graded or self.is_about_calls)
        test, negate = self._text_test(), self.negate
        found: list[float | str] = []
        for each in replies:
            try:
                found.append(
                    float(test(each.text) != negate)
                    if is_plain
                    else self.degree(each.text, each.context)
                )
            except (TimeoutError, UndecidedError) as error:
                found.append(str(error))
        return found

    def _text_test(self) -> Callable[[str], bool]:
        """Of the conditions that are set, the cheapest first."""
        tests: list[Callable[[str], bool]] = []
        if self.min_chars is not None or self.max_chars is not None:
            tests.append(lambda text: _within(len(text), self.min_chars, self.max_chars))
        if self.contains is not None:
            wanted = _folded(self.contains, ignore_case := self.ignore_case)
            tests.append(lambda text: wanted in _folded(text, ignore_case))
        if self.min_words is not None or self.max_words is not None:
            tests.append(lambda text: _within(words.count(text), self.min_words, self.max_words))
        if (pattern := self.regex) is not None:
            tests.append(lambda text: self._search("search", pattern, text) is not None)
        if self.valid_json is not None:
            tests.append(lambda text: _is_json(text) == self.valid_json)
        if self.correct_calculations:
            tests.append(lambda text: not wrong_calculations(text))
        return tests[0] if len(tests) == 1 else lambda text: all(test(text) for test in tests)

    def _is_the_call(self, call: ToolCall) -> bool:
        names = [self.tool] if isinstance(self.tool, str) else self.tool or [call.name]
        fold = str.casefold if self.ignore_case else str
        if fold(call.name) not in map(fold, names):
            return False
        return self.arguments is None or self.arguments.passes(call.searchable_arguments)

    def note(self, reply: str) -> str:
        """Why a reply failed, where the rule's text cannot say."""
        with suppress(TimeoutError):
            mistakes = wrong_calculations(reply) if self.correct_calculations else []
            return " ".join(mistakes[:_MISTAKES_NAMED])
        return ""

    def _search(self, method: str, pattern: str, reply: str) -> Any:
        search = getattr(_compiled(pattern, self.ignore_case), method)
        try:
            return search(normalize("NFC", reply), timeout=_REGEX_SECONDS)
        except TimeoutError:
            raise TimeoutError("the check's regular expression ran out of time") from None

    def excerpt(self, reply: str, size: int) -> str:
        """The part of a reply that shows the match, or else its start."""
        pattern = self.regex or (self.contains and regex.escape(self.contains))
        found = self._search("search", pattern, reply) if pattern else None
        start = max(0, min(found.start() - size // 2, len(reply) - size)) if found else 0
        return (
            "..." * bool(start) + reply[start : start + size] + "..." * (start + size < len(reply))
        )


def functions_of(checks: Iterable[Check | None]) -> dict[str, Callable[..., Any]]:
    named = {check.function for check in checks if check}
    return {name: function for name, function in functions.items() if name in named}


def _of_reply(function: Callable[[str], Any], reply: str, _: Messages) -> Any:
    return function(reply)


@lru_cache(maxsize=256)  # A batch of replies meets one check after another.
def _folded(text: str, ignore_case: bool) -> str:
    """In one Unicode form. Lower case has two sigmas, and gives a dotted I two characters."""
    text = normalize("NFC", text)
    return text.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3") if ignore_case else text


@lru_cache(maxsize=8192)
def _compiled(pattern: str, ignore_case: bool) -> Any:
    """In one Unicode form, since é has two spellings."""
    return regex.compile(normalize("NFC", pattern), regex.IGNORECASE if ignore_case else 0)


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
