"""One rule, and the exact checks that settle it by looking at the reply, with no model call."""

import json
import math
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self
from unicodedata import normalize

import regex
from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    StringConstraints,
    field_validator,
    model_validator,
)

from autorule.core import words
from autorule.core.conversation import ToolCall
from autorule.core.files import digest
from autorule.core.schema import Schema
from autorule.rules.calculator import mistakes as wrong_calculations

_REGEX_SECONDS = 1.0
_MISTAKES_NAMED = 5
# A pattern has no time limit while it compiles, and counted repeats multiply its size.
_MAX_REPEAT_PRODUCT = 100_000

DEFAULT_THRESHOLD = 0.5
MAX_RULES = 5000
LIST_MARKER = re.compile(r"^\s*(?:[-*+\u2013\u2014•·◦▪]\s+|•|\(?\d{1,4}[.)]\s+)")
_FILLER_WORDS = re.compile(
    r"an?|the|reply|response|assistant|should|must|its?|is|does|that|to|of|in|on|for|with|where"
)
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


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

    @property
    def is_about_calls(self) -> bool:
        return self.tool is not None or self.arguments is not None

    def passes(self, said: str | ToolCall) -> bool:
        """Raises `TimeoutError` if the regular expression or the calculator runs too long."""
        call, text = (None, said) if isinstance(said, str) else (said, said.searchable)
        counts_words = self.min_words is not None or self.max_words is not None
        holds = (
            (not self.is_about_calls or (call is not None and self._is_the_call(call)))
            and (not counts_words or _within(words.count(text), self.min_words, self.max_words))
            and _within(len(text), self.min_chars, self.max_chars)
            and (self.contains is None or self._holds(self.contains, text))
            and (self.regex is None or self._finds(self.regex, text))
            and (self.valid_json is None or _is_json(text) == self.valid_json)
            and not (self.correct_calculations and wrong_calculations(text))
        )
        return holds != self.negate

    def _is_the_call(self, call: ToolCall) -> bool:
        names = [self.tool] if isinstance(self.tool, str) else self.tool or [call.name]
        fold = str.casefold if self.ignore_case else str
        if fold(call.name) not in map(fold, names):
            return False
        return self.arguments is None or self.arguments.passes(call.searchable_arguments)

    def _holds(self, wanted: str, text: str) -> bool:
        if not (wanted.isascii() and text.isascii()):
            return self._finds(regex.escape(wanted), text)
        return wanted.lower() in text.lower() if self.ignore_case else wanted in text

    def note(self, reply: str) -> str:
        """Why a reply failed, where the rule's text cannot say."""
        with suppress(TimeoutError):
            mistakes = wrong_calculations(reply) if self.correct_calculations else []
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


def rule_id(text: str) -> str:
    """A readable id that depends on the wording alone. Once in a file, it survives rewording."""
    words = re.findall(r"[a-z0-9]+", text.lower())
    words = [word for word in words if not _FILLER_WORDS.fullmatch(word)]
    return "-".join([*words[:3], digest(text.strip())[:4]])


Scope = Literal["answer", "any_turn", "tool_calls"]


class Rule(Schema):
    id: Text
    text: Text
    kind: Literal["reward", "penalty", "veto"] = "reward"
    scope: Scope | None = None
    when: Text | Check | None = None
    pinned: bool = False
    weight: PositiveFloat = 1.0
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    pass_rate: Annotated[float, Field(ge=0, le=1)] | None = None
    check: Check | None = None
    pairs: tuple[str, ...] = ()

    @property
    def passes_above(self) -> float:
        return self.threshold or DEFAULT_THRESHOLD

    @property
    def is_fault(self) -> bool:
        """Its statement is true of a bad reply."""
        return self.kind != "reward"

    @property
    def covers(self) -> Scope:
        """The part of a rollout that it is judged on."""
        if not self.scope and self.check and self.check.is_about_calls:
            return "tool_calls"
        return self.scope or ("any_turn" if self.is_fault else "answer")

    @property
    def is_pinned(self) -> bool:
        return self.pinned or self.kind == "veto"

    @property
    def needs_judge(self) -> bool:
        return self.check is None or isinstance(self.when, str)

    @property
    def unconditional(self) -> Self:
        return self.model_copy(update={"when": None}) if self.when else self

    @property
    def label(self) -> str:
        """Its text for a reader, who must also know its kind and its condition."""
        kind = f"{self.kind.capitalize()}: " if self.is_fault else ""
        when = (
            f"the user's message passes {self.when}" if isinstance(self.when, Check) else self.when
        )
        scope = f" (Scope: {self.scope.replace('_', ' ')})" if self.scope else ""
        return kind + self.text + scope + (f" (When: {when})" if when else "")

    @model_validator(mode="after")
    def _can_see_its_calls(self) -> Self:
        if self.scope == "answer" and self.check and self.check.is_about_calls:
            raise ValueError("an answer holds no tool call. Remove `scope`, or set tool_calls.")
        return self

    @field_validator("kind", "scope", mode="before")
    @classmethod
    def _in_any_case(cls, kind: Any) -> Any:
        return re.sub(r"[ -]", "_", kind.strip().lower()) if isinstance(kind, str) else kind

    @field_validator("weight", mode="before")
    @classmethod
    def _is_not_negative(cls, weight: Any) -> Any:
        if isinstance(weight, int | float) and weight < 0:
            raise ValueError("must be greater than 0. For a fault, write `kind: penalty`.")
        return weight

    @field_validator("when", mode="before")
    @classmethod
    def _is_statement_or_check(cls, when: Any) -> Any:
        """Told apart here, so that an error speaks of the one that was meant."""
        if isinstance(when, dict):
            return Check.model_validate(when["check"] if [*when] == ["check"] else when)
        if not (isinstance(when, Check | None) or (isinstance(when, str) and when.strip())):
            raise ValueError("give a statement about the conversation, or a check on it.")
        return when

    @model_validator(mode="before")
    @classmethod
    def _fill_in_id(cls, values: Any) -> Any:
        if isinstance(values, str):
            values = {"text": values}
        if isinstance(values, dict) and isinstance(values.get("text"), str):
            return {"id": rule_id(values["text"]), **values}
        return values
