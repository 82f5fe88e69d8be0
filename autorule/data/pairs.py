"""Preference pairs, and the bare prompts that stand in for them in prompt-only data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from autorule.core.chat import Message, Response
from autorule.core.files import digest
from autorule.rules import Rule

Prompt = tuple[Message, ...]


class Dropped(Exception):
    """The row is well formed but states no usable preference. The message is the reason."""


@dataclass(frozen=True)
class PreferencePair:
    """Two continuations of one prompt. Each ends with a reply, and may hold earlier turns."""

    prompt: Prompt
    chosen: tuple[Message, ...]
    rejected: tuple[Message, ...]
    checklist: tuple[Rule, ...] = field(default=(), compare=False)

    @cached_property
    def id(self) -> str:
        return digest([self.prompt, self.chosen, self.rejected])[:12]

    @property
    def chosen_response(self) -> Response:
        return Response(self.prompt + self.chosen[:-1], self.chosen[-1]["content"], self.checklist)

    @property
    def rejected_response(self) -> Response:
        return Response(
            self.prompt + self.rejected[:-1], self.rejected[-1]["content"], self.checklist
        )

    @property
    def texts(self) -> list[str]:
        return [message["content"] for message in self.prompt + self.chosen + self.rejected]

    @property
    def columns(self) -> dict[str, tuple[Message, ...]]:
        return {"prompt": self.prompt, "chosen": self.chosen, "rejected": self.rejected}

    def swapped(self) -> "PreferencePair":
        return PreferencePair(self.prompt, self.rejected, self.chosen)


Example = PreferencePair | Prompt


def both_sides(pairs: Iterable[PreferencePair]) -> list[Response]:
    """Each pair's chosen response, then its rejected one."""
    return [each for pair in pairs for each in (pair.chosen_response, pair.rejected_response)]


def prompt_of(example: Example) -> Prompt:
    return example.prompt if isinstance(example, PreferencePair) else example


def id_of(example: Example) -> str:
    return example.id if isinstance(example, PreferencePair) else digest(example)


def position(prompt: Prompt, seed: int) -> float:
    """A seeded hash of the prompt, read as a number between 0 and 1."""
    return int(digest([seed, prompt]), 16) / 16**16
