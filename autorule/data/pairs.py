"""Preference pairs, and their chat messages from the many ways that files write them."""

import json
import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from autorule.core.chat import ROLES, Message, Response, join_thinking
from autorule.core.errors import UsageError
from autorule.core.files import digest
from autorule.core.readers.cells import is_nan
from autorule.rules import Rule
from autorule.rules.checklists import to_checklist

Prompt = tuple[Message, ...]

Messages = tuple[Message, ...]

_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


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


def to_messages(value: Any, role_of_text: str, where: str) -> Messages:
    """From a list of messages, a single one, or bare text."""
    if isinstance(value, str) or type(value) in (int, float):
        value = {"role": role_of_text, "content": "" if is_nan(value) else str(value)}
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list | tuple):
        raise UsageError(
            f"{where}: expected text or a list of messages, not {reprlib.repr(value)}."
        )
    return tuple(_message(item, where) for item in value)


def to_prompt(value: Any, where: str) -> Messages:
    if not (prompt := to_messages(value, "user", f"{where}, prompt")):
        raise UsageError(f"{where}: the prompt has no messages. Add one, or remove the row.")
    return prompt


def to_continuation(value: Any, where: str) -> Messages:
    messages = to_messages(value, "assistant", where)
    if not messages or messages[-1]["role"] != "assistant":
        raise UsageError(f"{where}: the last message must be the assistant's. Fix that row.")
    return messages


def to_response(prompt: Any, response: Any, where: str, rules: Any = None) -> Response:
    """From a prompt and a reply, each a string or a list of messages, and the row's own rules."""
    try:
        turns = to_messages(_with_thinking_inline(response), "assistant", f"{where}, response")
        if turns and turns[-1]["role"] == "tool":  # It ended before it gave an answer.
            turns += ({"role": "assistant", "content": ""},)
        *earlier, reply = to_continuation(turns, f"{where}, response")
        conversation = to_prompt(prompt, where) + tuple(earlier)
        return Response(conversation, reply["content"], to_checklist(rules, where))
    except Dropped as reason:
        raise UsageError(f"{where}: cannot judge a row {reason}. Remove it.") from None


def _with_thinking_inline(response: Any) -> Any:
    """TRL and chat servers move a reply's thinking to a key of its own."""
    *earlier, last = response if isinstance(response, list | tuple) and response else [response]
    if not isinstance(last, dict):
        return response
    thinking = last.get("reasoning_content") or last.get("reasoning") or last.get("thinking")
    answer = _text(last.get("content") or "")
    if not isinstance(thinking, str) or answer is None:
        return response
    return [*earlier, {**last, "content": join_thinking(thinking, answer)}]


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


def _message(item: Any, where: str) -> Message:
    fields = item if isinstance(item, dict) else {}
    speaker = fields.get("role") or fields.get("from")
    role = ROLES.get(speaker.lower()) if isinstance(speaker, str) else None
    content = fields.get("content", fields.get("value", False))
    content = "" if content is None or is_nan(content) else _text(content)
    if calls := fields.get("tool_calls"):
        content = f"{content or ''}\n{json.dumps(calls, ensure_ascii=False, default=str)}".strip()
    if role is None or content is None:
        raise UsageError(
            f"{where}: a message needs a `role` (system, user, assistant, tool) and text as its "
            f"`content`, not {reprlib.repr(item)}."
        )
    # JSON can hold half of a surrogate pair, which tokenizers refuse.
    return {"role": role, "content": content.encode(errors="replace").decode()}


def _text(content: Any) -> str | None:
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    texts = []
    for part in content:
        fields = part if isinstance(part, dict) else {"text": part}
        if any(kind in str(fields.get("type")) for kind in ("image", "audio", "video", "file")):
            raise Dropped("with an image or another part that is not text")
        if not isinstance(text := fields.get("text", fields.get("value")), str):
            return None
        texts.append(text)
    return "\n".join(texts)
