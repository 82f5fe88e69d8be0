"""Recover a conversation from OpenRLHF's strings, which have a chat template's tokens in them."""

import re
from contextlib import suppress
from typing import Any

from autorule.core.chat import THINK_OPEN, ChatEncoder, Message, Response
from autorule.core.errors import UsageError
from autorule.data import to_response

_ROLE = "(system|user|assistant|model|tool)"
_OPENS_TURN = re.compile(
    rf"<\|im_start\|>{_ROLE}\n|<\|start_header_id\|>{_ROLE}<\|end_header_id\|>\n\n"
    rf"|<start_of_turn>{_ROLE}\n|<\|start_of_role\|>{_ROLE}<\|end_of_role\|>"
    rf"|<[|\uff5c]{_ROLE}[|\uff5c]>\n?|\[(/?INST)\] ?",
    re.IGNORECASE,
)
_ENDS_TURN = re.compile(r"(?:<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</?s>|<end_of_turn>|<eos>)\s*\Z")
_MISTRAL_ROLES = {"inst": "user", "/inst": "assistant"}


def read_sample(query: Any, prompt: Any, policy: ChatEncoder | None, where: str) -> Response:
    """`query` is the prompt and the reply, decoded from tokens."""
    if not isinstance(query, str) or not isinstance(prompt, str):
        raise UsageError(f"{where}: each query and prompt must be a string.")
    openings = list(_OPENS_TURN.finditer(prompt))
    if (start := query.find(prompt)) >= 0:
        reply = query[start + len(prompt) :]
    # Decoding can change spacing. Counting turns is safe from those that a reply makes up.
    elif openings and len(again := list(_OPENS_TURN.finditer(query))) >= len(openings):
        reply = query[again[len(openings) - 1].end() :]
    else:
        raise UsageError(f"{where}: the query does not hold its prompt. Was the prompt cut?")
    messages = _turns(prompt, openings) or [{"role": "user", "content": prompt}]
    if policy and len(messages) > 1 and messages[0]["role"] == "system":
        with suppress(UsageError):  # A system message that the template wrote is not the user's.
            if policy.render(messages[1:], for_reply=True) == prompt:
                messages = messages[1:]
    if prompt.rstrip().endswith(THINK_OPEN):  # The template opened the reply's think block.
        reply = THINK_OPEN + reply
    return to_response(messages, _without_ending(reply), where)


def _turns(prompt: str, openings: list[re.Match[str]]) -> list[Message]:
    ends = [*(opening.start() for opening in openings[1:]), len(prompt)]
    turns: list[Message] = []
    for opening, end in zip(openings, ends, strict=False):
        role = opening[opening.lastindex or 0].lower()
        content = _without_ending(prompt[opening.end() : end])
        turns.append({"role": _MISTRAL_ROLES.get(role, role), "content": content})
    # The last one only invites the reply.
    return turns[:-1] if turns and turns[-1]["role"] in ("assistant", "model") else turns


def _without_ending(text: str) -> str:
    end = len(text)
    while found := _ENDS_TURN.search(text, max(0, end - 64), end):
        end = found.start()
    return text[:end]
