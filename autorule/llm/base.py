"""What every language model takes and returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from autorule.chat import Message


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Generation:
    text: str = ""
    reasoning: str = ""
    cut_short: bool = False  # It reached the token limit.
    error: str | None = None  # Why there is no output.
    tokens: tuple[int, int] = (0, 0)  # Read and written, where the model says.


class LanguageModel(Protocol):
    def generate(
        self, conversations: Sequence[Sequence[Message]], sampling: Sampling
    ) -> Iterator[tuple[int, Generation]]:
        """Yield each conversation's index and reply as it finishes, so callers can save it."""
        ...


def split_reasoning(output: str) -> tuple[str, str]:
    """The reasoning and the visible text. The opening tag may have been in the prompt."""
    output = output.strip()
    reasoning, closed, text = output.removeprefix("<think>").partition("</think>")
    if closed or output.startswith("<think>"):
        return reasoning.strip(), text.strip()
    return "", output
