"""Recover a conversation from OpenRLHF's strings, which have a chat template's tokens in them."""

from contextlib import suppress
from typing import Any

from autorule.core.chat import THINK_OPEN, ChatEncoder, Response
from autorule.core.errors import UsageError
from autorule.data import templates, to_response


def read_sample(query: Any, prompt: Any, policy: ChatEncoder | None, where: str) -> Response:
    """`query` is the prompt and the reply, decoded from tokens."""
    if not isinstance(query, str) or not isinstance(prompt, str):
        raise UsageError(f"{where}: each query and prompt must be a string.")
    openings = list(templates.OPENS_TURN.finditer(prompt))
    if (start := query.find(prompt)) >= 0:
        reply = query[start + len(prompt) :]
    # Decoding can change spacing. Counting turns is safe from those that a reply makes up.
    elif openings and len(again := list(templates.OPENS_TURN.finditer(query))) >= len(openings):
        reply = query[again[len(openings) - 1].end() :]
    else:
        raise UsageError(f"{where}: the query does not hold its prompt. Was the prompt cut?")
    messages = templates.turns(prompt)
    if messages and messages[-1]["role"] == "assistant":  # That one only invites the reply.
        messages.pop()
    messages = messages or [{"role": "user", "content": prompt}]
    if policy and len(messages) > 1 and messages[0]["role"] == "system":
        with suppress(UsageError):  # A system message that the template wrote is not the user's.
            if policy.render(messages[1:], for_reply=True) == prompt:
                messages = messages[1:]
    if prompt.rstrip().endswith(THINK_OPEN):  # The template opened the reply's think block.
        reply = THINK_OPEN + reply
    return to_response(messages, templates.without_ending(reply), where)
