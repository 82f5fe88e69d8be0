"""The calls that a command has yet to make, counted without making one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autorule.core.chat import Message
from autorule.core.config import Price, ServedModelConfig
from autorule.core.files import read_jsonl
from autorule.llm.generation import Generation
from autorule.llm.journal import Call, Row, whole

_BYTES_PER_TOKEN = 4
_USUAL_ANSWER_TOKENS = 400


@dataclass
class Step:
    name: str
    is_served: bool
    price: Price | None
    calls: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    most_output_tokens: int = 0

    def add(self, calls: int, prompt_tokens: int, each_output: int, each_limit: int) -> None:
        self.calls += calls
        self.prompt_tokens += prompt_tokens
        self.output_tokens += calls * each_output
        self.most_output_tokens += calls * each_limit

    @property
    def counts(self) -> tuple[int, int, int, int]:
        return self.calls, self.prompt_tokens, self.output_tokens, self.most_output_tokens

    def times(self, count: int) -> "Step":
        return Step(self.name, self.is_served, self.price, *(count * n for n in self.counts))

    @property
    def cost(self) -> float | None:
        """None where it has one that is not known."""
        if not self.is_served:
            return 0
        return self.price.of(self.prompt_tokens, self.output_tokens) if self.price else None


@dataclass
class Forecast:
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What cannot be known beforehand.

    def step(self, name: str, model: ServedModelConfig) -> Step:
        if not (found := next((each for each in self.steps if each.name == name), None)):
            self.steps.append(found := Step(name, bool(model.url), model.price))
        return found

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class Rehearsal:
    """In a `Journal`'s place. For an answer that is not saved, it gives filler of a likely size."""

    forecast: Forecast
    model: ServedModelConfig

    def ask(self, calls: Sequence[Call], file: Path, label: str) -> list[Row | str]:
        rows = saved_rows(file)
        for call in calls:
            if call.key not in rows:
                limit = call.sampling.max_tokens
                likely = min(limit, _USUAL_ANSWER_TOKENS)
                self.forecast.step(label, self.model).add(1, tokens(call.messages), likely, limit)
                rows[call.key] = whole(Generation(call.key.ljust(likely * _BYTES_PER_TOKEN, ".")))
        return [rows[call.key] for call in calls]


def saved_rows(file: Path) -> dict[str, Row]:
    """A journal's, by key. The file is left as it is."""
    return {row["key"]: row for row in read_jsonl(file)} if file.exists() else {}


def tokens(messages: Sequence[Message], *more: str) -> int:
    texts = [*(message["content"] for message in messages), *more]
    return sum(len(text.encode()) for text in texts) // _BYTES_PER_TOKEN
