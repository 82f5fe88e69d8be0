"""What every language model takes and returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from autorule.core.chat import Message
from autorule.core.logs import progress_bar

OnToken = Callable[[], None]  # Told of each token that is written in this process.


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    thinking: bool | None = None  # For a model that can do either. None leaves it to the model.
    thinking_tokens: int | None = None  # A chain is closed here, and the answer must follow.

    @property
    def key(self) -> dict[str, float]:
        """What a saved answer is filed under. Unset fields are left out, so old keys still fit."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Generation:
    text: str = ""
    reasoning: str = ""
    cut_short: bool = False  # It reached the token limit.
    error: str | None = None  # Why there is no output.
    tokens: tuple[int, int] = (0, 0)  # Read and written, where the model says.


class LanguageModel(Protocol):
    def generate(
        self,
        conversations: Sequence[Sequence[Message]],
        sampling: Sampling,
        on_token: OnToken = ...,
    ) -> Iterator[tuple[int, Generation]]:
        """Yield each conversation's index and reply as it finishes, so callers can save it."""
        ...


def generate_with_progress(
    model: LanguageModel, conversations: Sequence[Sequence[Message]], sampling: Sampling, label: str
) -> Iterator[tuple[int, Generation]]:
    """The bar counts tokens too, since a batch of long answers takes minutes to finish any."""
    written = count(1)
    with progress_bar(label, len(conversations)) as bar:

        def on_token() -> None:
            bar.set_postfix_str(f"{next(written):,} tokens written", refresh=False)
            bar.update(0)

        for answer in model.generate(conversations, sampling, on_token):
            yield answer
            bar.update()
