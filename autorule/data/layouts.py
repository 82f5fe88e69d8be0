"""Turn one row, in any of TRL's layouts, into a pair or a bare prompt."""

import os
import re
from typing import Any

from autorule.chat import Message, Response
from autorule.data.pairs import Example, PreferencePair, Prompt
from autorule.errors import UsageError

_ROLES = ("system", "user", "assistant", "tool")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


class Dropped(Exception):
    """The row is well formed but states no preference. The message is the reason."""


def to_example(row: Any, where: str) -> Example:
    if not isinstance(row, dict):
        raise UsageError(f"{where}: expected an object with prompt, chosen and rejected.")
    if "chosen" in row and "rejected" in row:
        return _to_pair(row, where)
    if set(row) & {"chosen", "rejected"} or "prompt" not in row:
        raise UsageError(
            f"{where}: found the columns {', '.join(map(str, row))}. Pairs need `chosen` and "
            "`rejected`, and prompt-only data needs `prompt`. Rename them; see docs/data.md."
        )
    return to_prompt(row["prompt"], where)


def to_prompt(value: Any, where: str) -> Prompt:
    if not (prompt := _messages(value, "user", f"{where}, prompt")):
        raise UsageError(f"{where}: the prompt has no messages. Add one, or remove the row.")
    return prompt


def to_response(prompt: Any, response: Any, where: str) -> Response:
    """From a prompt and a reply, each a string or a list of messages."""
    *earlier, reply = _continuation(response, f"{where}, response")
    return Response(to_prompt(prompt, where) + tuple(earlier), reply["content"])


def pair_of_conversations(chosen: Any, rejected: Any, where: str) -> PreferencePair:
    """Two whole conversations: the prompt is the turns that they share."""
    winner = _continuation(chosen, f"{where}, chosen")
    loser = _continuation(rejected, f"{where}, rejected")
    limit = min(len(winner), len(loser)) - 1
    shared = next((turn for turn in range(limit) if winner[turn] != loser[turn]), limit)
    while shared and winner[shared - 1]["role"] == "assistant":
        shared -= 1
    if not shared:
        raise UsageError(f"{where}: chosen and rejected share no prompt. Add a `prompt` column.")
    return _checked(PreferencePair(winner[:shared], winner[shared:], loser[shared:]))


def _to_pair(row: dict[str, Any], where: str) -> PreferencePair:
    _require_higher_score(row)
    chosen, rejected, prompt = row["chosen"], row["rejected"], row.get("prompt")
    if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        if not chosen.startswith("\n\nHuman:"):
            return _pair_of_texts(chosen, rejected, where)
        chosen, rejected = _parse_transcript(chosen), _parse_transcript(rejected)
    winner = _continuation(chosen, f"{where}, chosen")
    # UltraFeedback has a prompt column, and repeats the prompt inside both sides.
    if prompt is None or winner[0]["role"] in ("system", "user"):
        return pair_of_conversations(chosen, rejected, where)
    loser = _continuation(rejected, f"{where}, rejected")
    return _checked(PreferencePair(to_prompt(prompt, where), winner, loser))


def _require_higher_score(row: dict[str, Any]) -> None:
    chosen, rejected = row.get("score_chosen"), row.get("score_rejected")
    if isinstance(chosen, int | float) and isinstance(rejected, int | float) and chosen <= rejected:
        raise Dropped("tied" if chosen == rejected else "with a lower score for the chosen reply")


def _pair_of_texts(chosen: str, rejected: str, where: str) -> PreferencePair:
    if chosen == rejected:
        raise Dropped("with identical replies")
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (text, not paths)
    # Back up to a space, so that no word is split between the prompt and the reply.
    cut = max(shared.rfind(" "), shared.rfind("\n"), 0) or len(shared)
    if not shared[:cut].strip():
        raise UsageError(f"{where}: chosen and rejected share no prompt. Add a `prompt` column.")
    sides = {"chosen": chosen[cut:].strip(), "rejected": rejected[cut:].strip()}
    return _to_pair({"prompt": shared[:cut].strip(), **sides}, where)


def _parse_transcript(text: str) -> list[Message]:
    _, *parts = _TRANSCRIPT_TURN.split(text)
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": content.strip()}
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def _checked(pair: PreferencePair) -> PreferencePair:
    if pair.chosen == pair.rejected:
        raise Dropped("with identical replies")
    if not (pair.chosen[-1]["content"].strip() and pair.rejected[-1]["content"].strip()):
        raise Dropped("with an empty reply")
    return pair


def _continuation(value: Any, where: str) -> tuple[Message, ...]:
    messages = _messages(value, "assistant", where)
    if not messages or messages[-1]["role"] != "assistant":
        raise UsageError(f"{where}: the last message must be the assistant's. Fix that row.")
    return messages


def _messages(value: Any, role_of_text: str, where: str) -> tuple[Message, ...]:
    if isinstance(value, str):
        value = [{"role": role_of_text, "content": value}]
    if not isinstance(value, list | tuple):
        raise UsageError(f"{where}: expected text or a list of messages, not {value!r:.60}.")
    return tuple(_message(item, where) for item in value)


def _message(item: Any, where: str) -> Message:
    fields = item if isinstance(item, dict) else {}
    role, content = fields.get("role"), fields.get("content")
    if role not in _ROLES or not isinstance(content, str):
        raise UsageError(
            f"{where}: a message needs a `role` ({', '.join(_ROLES)}) and text as its `content`, "
            f"not {item!r:.80}."
        )
    # JSON can hold half of a surrogate pair, which tokenizers refuse.
    return {"role": role, "content": content.encode(errors="replace").decode()}
