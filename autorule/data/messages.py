"""Chat messages from the many ways that files write them."""

import ast
import json
import re
import reprlib
from contextlib import suppress
from typing import Any

from autorule.core.chat import Message, Response, join_thinking
from autorule.core.errors import UsageError
from autorule.data.checklists import to_checklist
from autorule.data.pairs import Dropped

Messages = tuple[Message, ...]

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool",
}  # fmt: skip
_HOLDS_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["']\w+["']\s*:""")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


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


def is_nan(value: Any) -> bool:
    """What pandas has for an empty cell."""
    return isinstance(value, float) and value != value


def decoded(cell: Any) -> Any:
    """Messages reach a text column as JSON, or as Python prints them. Other JSON stays text."""
    if isinstance(cell, str) and _HOLDS_MESSAGES.match(cell):
        value = literal(cell)
        inner = value.get("messages", [value]) if isinstance(value, dict) else value
        if isinstance(inner, list) and inner and all(map(_is_message, inner)):
            return value
    return cell


def literal(cell: str) -> Any:
    """The list or mapping that some text spells, or else None."""
    # NumPy prints an array of messages without commas.
    for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return value if isinstance(value := parse(cell.strip()), list | dict) else None
    return None


def _is_message(item: Any) -> bool:
    if not (isinstance(item, dict) and item.keys() & {"content", "value", "tool_calls"}):
        return False
    return str(item.get("role") or item.get("from")).lower() in _ROLES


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
        {"role": _ROLES[speaker.lower()], "content": "".join(words).strip()}
        for speaker, *words in turns
    ]


def _message(item: Any, where: str) -> Message:
    fields = item if isinstance(item, dict) else {}
    speaker = fields.get("role") or fields.get("from")
    role = _ROLES.get(speaker.lower()) if isinstance(speaker, str) else None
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
