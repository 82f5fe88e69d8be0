"""The one conversation type: turns, and a policy's response made of them.

`core.messages` reads them from every message format, and `core.markup` from a model's raw text.
Nothing after those two looks for a tag.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypedDict

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class Message(TypedDict):
    """A turn as plain text, for a model to read or a file to hold."""

    role: str
    content: str


Messages = tuple[Message, ...]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any  # Parsed, if they were valid JSON.
    written: str = ""  # Where it stood in the text.

    def __str__(self) -> str:
        return self.written or _json({"name": self.name, "arguments": self.arguments})

    @property
    def searchable(self) -> str:
        return _unescaped(str(self), self.arguments)

    @property
    def searchable_arguments(self) -> str:
        arguments = self.arguments
        return _unescaped(arguments if isinstance(arguments, str) else _json(arguments), arguments)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _unescaped(text: str, value: Any) -> str:
    """The text, then each string in `value` that JSON's escapes hide in it."""
    lines, waiting = [text], [value]
    while waiting:
        if isinstance(each := waiting.pop(), dict):
            waiting += [*each, *each.values()]
        elif isinstance(each, list | tuple):
            waiting += each
        elif isinstance(each, str) and each not in text:
            lines.append(each)
    return "\n".join(lines)


class Turn(NamedTuple):
    """What cannot be told for sure earns no reward, and is still searched for faults."""

    role: str
    written: str  # All of it as one text. A pair's id and SFT go by this.
    text: str  # The answer, a tool's result, or what the user says.
    thinking: str = ""
    calls: tuple[ToolCall, ...] = ()
    # How the thinking was set apart: by a field, by both its tags, or by a closing tag alone.
    marked_by: Literal["field", "tags", "closing"] = "field"
    shows_thinking: bool = False  # A user may be shown it, since the policy may be no thinker.
    unsure: str = ""  # More text that may be the policy's, such as a tool's result in raw text.
    steps: tuple["Turn", ...] = ()  # Earlier turns that were found inside its text.

    @classmethod
    def plain(cls, role: str, text: str) -> "Turn":
        return cls(role, text, text)

    @property
    def is_policy(self) -> bool:
        return self.role == "assistant"

    @property
    def stored(self) -> Message:
        return {"role": self.role, "content": self.written}

    @property
    def message(self) -> Message:
        """Without its thinking."""
        return {"role": self.role, "content": _lines(self.text, *map(str, self.calls))}

    @property
    def said(self) -> list[str]:
        """Each text that is, or may be, the policy's own word to the user."""
        if not self.is_policy:
            return [self.unsure] * bool(self.unsure)
        texts = (self.thinking * self.shows_thinking, self.text, self.unsure)
        return [text for text in texts if text.strip()]

    def thinking_aloud(self) -> "Turn":
        if not self.thinking:
            return self
        is_inline = self.marked_by != "field" and not (self.calls or self.steps)
        text = self.written if is_inline else join_thinking(self.thinking, self.text)
        return self._replace(text=text, thinking="")


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def join_thinking(thinking: str, answer: str) -> str:
    return f"{THINK_OPEN}{thinking}{THINK_CLOSE}{answer}" if thinking else answer


def last_user_message(prompt: Sequence[Message]) -> str:
    return next((each["content"] for each in reversed(prompt) if each["role"] == "user"), "")


def stored(turns: Iterable[Turn]) -> Messages:
    return tuple(turn.stored for turn in turns)


@dataclass(frozen=True)
class Response:
    """A prompt, and a policy's answer to it."""

    prompt: Messages
    text: str
    checklist: tuple[Any, ...] = ()  # The rules that hold for this prompt alone.
    rollout: tuple[Turn, ...] = ()  # All that followed the prompt, if that is more than `text`.
    sampled_tokens: int | None = None  # Only a trainer knows this,
    is_truncated: bool = False  # and that it stopped the reply before its end.

    @classmethod
    def of(cls, prompt: Messages, turns: Sequence[Turn], checklist: Any = ()) -> "Response":
        """The answer is the policy's last turn. There is none if that turn awaited a tool."""
        if len(turns) == 1 and turns[0] == Turn.plain("assistant", turns[0].written):
            return cls(prompt, turns[0].text, checklist)
        rollout = [each for turn in turns for each in (*turn.steps, turn._replace(steps=()))]
        if rollout[-1].role == "tool" or not any(turn.is_policy for turn in rollout):
            rollout.append(Turn.plain("assistant", ""))
        answer = next(turn for turn in reversed(rollout) if turn.is_policy)
        return cls(prompt, answer.text, checklist, tuple(rollout))

    @property
    def turns(self) -> tuple[Turn, ...]:
        return self.rollout or (Turn.plain("assistant", self.text),)

    @property
    def answer(self) -> Turn:
        return self.turns[self._answer_at]

    @property
    def context(self) -> Messages:
        """All that came before the answer."""
        return self.before(self._answer_at) if self.rollout else self.prompt

    @property
    def messages(self) -> list[Message]:
        """Up to the answer, and any call that came with it."""
        return [*self.context, self.answer.message]

    @property
    def written(self) -> str:
        """The policy's last turn, with its thinking."""
        last = self.answer
        is_apart = last.marked_by == "field" and last.thinking not in last.written
        return join_thinking(last.thinking, last.written) if is_apart else last.written

    def before(self, turn: int) -> Messages:
        return self.prompt + tuple(each.message for each in self.rollout[:turn])

    def saying(self, text: str) -> "Response":
        """Another answer, in the same context."""
        return Response(self.context, text, self.checklist)

    def with_turns(self, turns: Iterable[Turn]) -> "Response":
        other = Response.of(self.prompt, tuple(turns))
        return replace(self, text=other.text, rollout=other.rollout)

    def calls(self) -> Iterator[ToolCall]:
        return (call for turn in self.rollout if turn.is_policy for call in turn.calls)

    @property
    def _answer_at(self) -> int:
        return max((at for at, turn in enumerate(self.rollout) if turn.is_policy), default=0)


def as_scored(responses: Iterable[Response], include_thinking: bool) -> list[Response]:
    if not include_thinking:
        return list(responses)
    return [each.with_turns(turn.thinking_aloud() for turn in each.turns) for each in responses]
