"""Preference pairs, prompts and responses, from the cells that hold them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from autorule.core.conversation import Message, Messages, Response, Turn, stored
from autorule.core.errors import UsageError
from autorule.core.files import digest
from autorule.core.messages import ROLES, NotTextError, to_turns
from autorule.core.stats import prompt_numbers
from autorule.rules import Rule
from autorule.rules.checklists import to_checklist

Prompt = Messages
Turns = tuple[Turn, ...]


_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


class Dropped(Exception):
    """The row is well formed but states no usable preference. The message is the reason."""


@dataclass(frozen=True)
class PreferencePair:
    """Two continuations of one prompt. Each ends with a reply, and may hold earlier turns."""

    prompt: Prompt
    chosen: Turns
    rejected: Turns
    checklist: tuple[Rule, ...] = field(default=(), compare=False)
    group: float | None = field(default=None, compare=False)  # See `data.groups`.

    @cached_property
    def id(self) -> str:
        return digest([self.prompt, stored(self.chosen), stored(self.rejected)])[:12]

    @property
    def chosen_response(self) -> Response:
        return Response.of(self.prompt, self.chosen, self.checklist)

    @property
    def rejected_response(self) -> Response:
        return Response.of(self.prompt, self.rejected, self.checklist)

    @property
    def texts(self) -> list[str]:
        return [m["content"] for m in self.prompt] + [
            t.written for t in self.chosen + self.rejected
        ]

    @property
    def columns(self) -> dict[str, tuple[Message, ...]]:
        return {
            "prompt": self.prompt,
            "chosen": stored(self.chosen),
            "rejected": stored(self.rejected),
        }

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


def position(prompt: object, seed: int) -> float:
    """A seeded hash of the prompt, read as a number between 0 and 1."""
    return int(digest([seed, prompt]), 16) / 16**16


def to_messages(value: Any, role_of_text: str, where: str) -> Turns:
    try:
        return to_turns(value, role_of_text, where)
    except NotTextError as reason:
        raise Dropped(str(reason)) from None


def to_prompt(value: Any, where: str) -> Prompt:
    if not (prompt := stored(to_messages(value, "user", f"{where}, prompt"))):
        raise UsageError(f"{where}: the prompt has no messages. Add one, or remove the row.")
    return prompt


def to_continuation(value: Any, where: str) -> Turns:
    """It may end with the environment's message."""
    turns = to_messages(value, "assistant", where)
    if not any(turn.is_policy or turn.role == "tool" for turn in turns):
        raise UsageError(f"{where}: it has no message of the assistant's. Fix that row.")
    return turns


def to_response(prompt: Any, response: Any, where: str, rules: Any = None) -> Response:
    """From a prompt and a rollout, each a string or a list of messages, and the row's own rules."""
    with judgeable(where):
        turns = to_continuation(response, f"{where}, response")
        return Response.of(to_prompt(prompt, where), turns, to_checklist(rules, where))


@contextmanager
def judgeable(where: str) -> Iterator[None]:
    """A pair can be dropped, but every reply is owed its row."""
    try:
        yield
    except Dropped as reason:
        raise UsageError(f"{where}: cannot judge a row {reason}. Remove it.") from None


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "Assistant:" in value


def split_transcript(text: str) -> list[Message]:
    """Speakers take turns, and the assistant has the last. Any other marker is part of a reply."""
    _, *parts = _TRANSCRIPT_TURN.split("\n\n" + text.lstrip())
    spoken = list(zip(parts[::2], parts[1::2], strict=True))
    last_reply = max((at for at, (who, _) in enumerate(spoken) if who == "Assistant"), default=0)
    turns: list[list[str]] = []
    for at, (speaker, words) in enumerate(spoken):
        if turns and (speaker == turns[-1][0] or at > last_reply):
            turns[-1].append(f"\n\n{speaker}: {words}")
        else:
            turns.append([speaker, words])
    return [
        {"role": ROLES[speaker.lower()], "content": "".join(words).strip()}
        for speaker, *words in turns
    ]


def group_numbers(pairs: Iterable[PreferencePair]) -> np.ndarray:
    """Equal for pairs that are not independent."""
    return prompt_numbers([pair.prompt if pair.group is None else pair.group for pair in pairs])
