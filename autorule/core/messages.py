"""From the many ways that APIs, trainers and data sets write messages, to turns."""

import json
import reprlib
from dataclasses import dataclass, field
from typing import Any

from autorule.core.conversation import ToolCall, Turn, join_thinking
from autorule.core.errors import UsageError
from autorule.core.markup import parsed_arguments, read_reply

ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "ipython": "tool",
    "environment": "user",
}  # fmt: skip
CONTENT_KEYS = ("content", "value", "parts")
_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking", "reasoning_details")
_CALL_KEYS = ("tool_calls", "function_call")
_LABEL_KEYS = ("role", "from", "type", "name", "id", "tool_call_id", "status", "model", "channel")
KNOWN_KEYS = frozenset({*CONTENT_KEYS, *_THINKING_KEYS, *_CALL_KEYS, *_LABEL_KEYS, "refusal"})
_MEDIA = ("image", "audio", "video", "file")
_DEEPEST = 8


class NotTextError(UsageError):
    """A message holds an image or the like."""


def to_turns(value: Any, role_of_text: str, where: str) -> tuple[Turn, ...]:
    """From a list of messages, a single one, or bare text."""
    if isinstance(value, str) or type(value) in (int, float):
        return (_of_text(role_of_text, "" if value != value else str(value)),)
    if isinstance(value, dict):
        value = value.get("messages", [value])
    value = value.tolist() if hasattr(value, "tolist") else value  # Parquet gives NumPy arrays.
    if not isinstance(value, list | tuple):
        raise UsageError(
            f"{where}: expected text or a list of messages, not {reprlib.repr(value)}."
        )
    return tuple(to_turn(item, where) for item in value)


def to_turn(item: Any, where: str, between_parts: str = "\n") -> Turn:
    if isinstance(item, Turn):
        return item
    fields = item if isinstance(item, dict) else {}
    speaker = str(fields.get("role") or fields.get("from") or "").lower()
    role, content = (
        ROLES.get(speaker),
        next((fields[k] for k in CONTENT_KEYS if k in fields), False),
    )
    if role and type(content) is str and len(fields) == 2 and speaker != "function_call":
        return _of_text(role, content)

    parts = _Parts()
    try:
        if speaker or not fields.get("type"):
            parts.add_message(fields, content)
        else:  # The Responses API lists calls, results and reasoning beside its messages.
            role = "assistant"
            parts.add([fields])
    except ValueError:
        role = None
    if role is None:
        raise UsageError(
            f"{where}: a message needs a `role` (system, user, assistant, tool) and text as its "
            f"`content`, not {reprlib.repr(item)}."
        )
    return parts.as_turn(role, speaker == "function_call", between_parts)


def _of_text(role: str, text: str) -> Turn:
    text = _valid(text)
    return read_reply(text) if role == "assistant" else Turn.plain(role, text)


def _valid(text: str) -> str:
    """JSON can hold half of a surrogate pair, which tokenizers refuse."""
    return text if text.isascii() else text.encode(errors="replace").decode()


@dataclass
class _Parts:
    """One message's parts, sorted by what they are. One that cannot be read raises `ValueError`."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    apart: str = ""  # Thinking in a field of its own.

    def add_message(self, fields: dict[str, Any], content: Any) -> None:
        self.apart = next(filter(None, (_text_in(fields.get(k)) for k in _THINKING_KEYS)), "")
        for calls in (fields.get(key) for key in _CALL_KEYS):
            calls = parsed_arguments(calls.tolist() if hasattr(calls, "tolist") else calls)  # type: ignore[union-attr]
            self.calls += calls if isinstance(calls, list) else [calls] * bool(calls)
        if isinstance(refusal := fields.get("refusal"), str) and refusal:
            self.texts.append(refusal)
        content = content.tolist() if hasattr(content, "tolist") else content
        is_absent = content is False and (self.apart or self.calls or self.texts)
        if fields.get("role") == "tool" and isinstance(content, dict | int | float) and content:
            content = json.dumps(content, ensure_ascii=False, default=str)
        if not (is_absent or content is None or content != content):
            self.add(content if isinstance(content, list) else [content])
        if fields.get("channel") == "analysis" and not self.calls:
            self.thoughts, self.texts = self.thoughts + self.texts, []

    def add(self, parts: list[Any]) -> None:
        for part in parts:
            given = part.items() if isinstance(part, dict) else [("text", part)]
            fields = {key: value for key, value in given if value is not None}  # Arrow adds nulls.
            kind = str(fields.get("type", "")).lower()
            if "thinking" in kind or kind.startswith("reasoning") or fields.get("thought") is True:
                self.thoughts.append(_text_in(fields))
            elif result := fields.get("functionResponse") or fields.get("function_response"):
                self.results.append(json.dumps(result, ensure_ascii=False, default=str))
            elif kind.endswith(("tool_result", "call_output", "tool_response")):
                self.results.append(_text_in(fields.get("output") or fields))
            elif kind.endswith(("tool_use", "_call")) or fields.keys() & {"functionCall"}:
                self.calls.append(
                    fields.get("functionCall") or parsed_arguments(fields.get("value", fields))
                )
            elif "function_call" in fields:
                self.calls.append(fields["function_call"])
            elif any(each in kind for each in _MEDIA):
                raise NotTextError("with an image or another part that is not text")
            elif isinstance(
                text := fields.get("text", fields.get("value", fields.get("refusal"))), str
            ):
                self.texts.append(text)
            else:
                raise ValueError(kind)

    def as_turn(self, role: str, is_call: bool, between: str) -> Turn:
        text, results = _valid(between.join(self.texts)), _valid("\n".join(self.results))
        if self.results and not (self.texts or self.calls or self.thoughts):
            return Turn.plain("tool", results)
        written = join_thinking(_valid(between.join(self.thoughts)), text)
        if self.calls:
            listed = json.dumps(self.calls, ensure_ascii=False, default=str)
            written = _valid(f"{written}\n{listed}".strip())
        if role != "assistant":
            return Turn.plain(role, f"{results}\n{written}" if results else written)
        if is_call:  # ShareGPT writes the calls as the text.
            found = parsed_arguments(text)
            self.calls, text = found if isinstance(found, list) else [found], ""
        turn = read_reply(text)
        if thinking := _valid(self.apart or between.join(self.thoughts)):
            # With its thinking elsewhere, a tag in the text is no sure sign of more.
            unsure = turn.thinking * (turn.thinking not in thinking)
            turn = turn._replace(thinking=thinking, marked_by="field", shows_thinking=False)
            turn = turn._replace(unsure=f"{turn.unsure}\n{unsure}".strip())
        return turn._replace(written=written, calls=turn.calls + tuple(map(_call, self.calls)))


def _call(written: Any) -> ToolCall:
    if not isinstance(written, dict):
        return ToolCall("", written)
    inner = (written[key] for key in ("function", "custom") if isinstance(written.get(key), dict))
    fields = next(inner, written)
    keys = (key for key in ("arguments", "input", "args", "parameters") if key in fields)
    arguments = parsed_arguments(fields[key]) if (key := next(keys, None)) else fields
    return ToolCall(str(fields.get("name") or fields.get("type") or ""), arguments)


def _text_in(value: Any, depth: int = _DEEPEST) -> str:
    """A thought or a result holds its text under one of many names, perhaps as more parts."""
    if isinstance(value, dict):
        keys = ("thinking", "reasoning", "text", "value", "content", "summary")
        value = next((value[key] for key in keys if value.get(key)), None)
    elif not isinstance(value, list):
        return value if isinstance(value, str) else ""
    inner = value if isinstance(value, list) else [value]
    return "".join(_text_in(each, depth - 1) for each in inner) if depth else ""
