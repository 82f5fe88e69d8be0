"""The base of everything that users write in YAML, and its errors in plain words."""

import difflib
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from autorule.core.errors import UsageError


def suggestion(key: str, known: list[str]) -> str:
    if nearest := difflib.get_close_matches(key, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"The keys here are: {', '.join(known)}." if len(known) < 20 else "Remove it."


class Schema(BaseModel):
    """Frozen, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                hint = suggestion(str(key), list(cls.model_fields))
                raise ValueError(f"unknown key {key!r}. {hint}")
        return values

    def changed(self, *ignored: str) -> dict[str, Any]:
        """Values that differ from their defaults. A hash of these survives new keys."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=set(ignored))

    @classmethod
    def parse(cls, values: Any, where: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [_describe(problem) for problem in error.errors()[:5]]
            raise UsageError(f"{where}: " + "\n  ".join(problems)) from None


def _describe(problem: Any) -> str:
    place = ".".join(map(str, problem["loc"]))
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        message = "this key is required."
    elif problem["type"] == "model_type":
        message = f"expected a mapping of keys to values, not {problem['input']!r:.60}."
    else:
        message = f"{problem['msg']}, not {problem['input']!r:.60}."
    return f"{place}: {message}" if place else message
