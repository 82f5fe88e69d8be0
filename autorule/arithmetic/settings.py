"""The size of the arithmetic model, and how it trains."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from autorule.core import resources
from autorule.core.errors import UsageError
from autorule.core.files import check_format, read_text
from autorule.core.schema import Schema, parse_yaml


class Settings(Schema):
    format: Literal[1] = 1
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    seed: NonNegativeInt = 0
    hidden_size: PositiveInt = 96
    intermediate_size: PositiveInt = 256
    layers: PositiveInt = 2
    heads: PositiveInt = 4
    steps: NonNegativeInt = 3000
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 3e-3

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.hidden_size % (2 * self.heads):
            raise ValueError("hidden_size must be a multiple of twice the number of heads.")
        return self

    @classmethod
    def load(cls, file: str | None, overrides: dict[str, Any]) -> Self:
        where = file or "--set"
        text = read_text(resources.resolve(file, "pipelines")) if file else ""
        if not isinstance(values := parse_yaml(text, where) or {}, dict):
            raise UsageError(f"{where} must map settings to values, as in `steps: 3000`.")
        check_format(values.get("format", 1), 1, where)
        return cls.parse(values | overrides, where)
