"""One rule: a statement about a reply, with how it is judged and how much it counts."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    StringConstraints,
    field_validator,
    model_validator,
)

from autorule.core.files import digest
from autorule.core.schema import Schema
from autorule.rules.checks import Check

DEFAULT_THRESHOLD = 0.5
PROVENANCE = ("pairs", "source", "second_judge")
MAX_RULES = 5000
LIST_MARKER = re.compile(r"^\s*(?:[-*+\u2013\u2014•·◦▪]\s+|•|\(?\d{1,4}[.)]\s+)")
_FILLER_WORDS = re.compile(
    r"an?|the|reply|response|assistant|should|must|its?|is|does|that|to|of|in|on|for|with|where"
)
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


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
    # The judge's log-odds at which it counts not at all, and in full. Between, it counts in part.
    scale: tuple[float, float] | None = None
    reads_prompt: bool = False  # For an entailment judge, which otherwise reads the reply alone.
    # These record where it came from, and change no score.
    pairs: tuple[str, ...] = ()
    source: Literal["teacher", "library", "pairs", "user"] | None = None
    second_judge: Annotated[float, Field(ge=0, le=1)] | None = None  # Its agreement, as an AUC.

    @property
    def is_graded(self) -> bool:
        return bool(self.scale or (self.check and self.check.is_graded))

    @property
    def unfitted(self) -> Self:
        """Without what was fitted to one judge."""
        return self.model_copy(update={"threshold": None, "pass_rate": None, "scale": None})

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

    @field_validator("check", mode="before")
    @classmethod
    def _may_be_a_function(cls, check: Any) -> Any:
        return Check.calling(check) if callable(check) else check

    @field_validator("scale")
    @classmethod
    def _rises(cls, scale: tuple[float, float] | None) -> tuple[float, float] | None:
        if scale and scale[0] >= scale[1]:
            raise ValueError("give the lower end first.")
        return scale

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
