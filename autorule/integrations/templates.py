"""Take a chat template off a prompt, by the marks that the template itself is seen to write."""

import re
from contextlib import suppress

from autorule.core.chat import ChatEncoder, thinking_switch
from autorule.core.conversation import Message
from autorule.core.errors import UsageError

_SLOT = "\ue000"  # No template writes it.
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]{2} \d{4}")
_MOST_EXCHANGES = 256


def messages_in(prompt: str, encoder: ChatEncoder) -> list[Message] | None:
    """None if the template did not write it. With a system message only where one is needed."""
    for has_system in (False, True):
        for options in ({}, thinking_switch(False), thinking_switch(True)):
            with suppress(UsageError):  # Some refuse a system message.
                if found := _read(prompt, encoder, has_system, options):
                    return found
    return None


def _read(
    prompt: str, encoder: ChatEncoder, has_system: bool, options: dict[str, bool]
) -> list[Message] | None:
    """The most turns that fit, since a turn's text could hold those that follow it."""
    found = None
    for exchanges in range(_MOST_EXCHANGES):
        roles = ["system"] * has_system + ["user", "assistant"] * exchanges + ["user"]
        blank: list[Message] = [{"role": role, "content": _SLOT} for role in roles]
        marks = encoder.render(blank, for_reply=True, **options).split(_SLOT)
        if len(marks) != len(roles) + 1 or (texts := _between(marks, prompt, encoder)) is None:
            break
        found = [Message(role=role, content=text) for role, text in zip(roles, texts, strict=True)]
    return found


def _between(marks: list[str], prompt: str, encoder: ChatEncoder) -> list[str] | None:
    first, *inner, last = marks
    start_token = encoder.tokenizer.bos_token or ""
    # A template may write today's date, and a trainer may leave out the start token.
    opening = ".{8,11}".join(map(re.escape, _DATE.split(first.removeprefix(start_token))))
    opened = re.match(f"(?:{re.escape(start_token)})?{opening}", prompt)
    if not (opened and prompt.endswith(last) and all(inner)):
        return None
    rest, texts = prompt[opened.end() : len(prompt) - len(last)], []
    for mark in inner:
        text, is_found, rest = rest.partition(mark)
        if not is_found:
            return None
        texts.append(text)
    return [*texts, rest]
