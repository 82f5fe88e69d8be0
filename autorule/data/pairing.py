"""Make a pair from a winner and a loser, finding the prompt inside them where there is no other."""

import os
import re
from typing import Any

from autorule.core import words
from autorule.core.errors import UsageError
from autorule.data import templates
from autorule.data.messages import (
    Messages,
    is_transcript,
    split_transcript,
    to_continuation,
    to_prompt,
)
from autorule.data.pairs import Dropped, PreferencePair

_FEWEST_REPEATED_WORDS = 4
_INSTRUCTION_AND_OUTPUT = re.compile(r"Instruction: *(.*?)\n\nOutput: *(.*)", re.DOTALL)
# Where a prompt most likely ends: after a line, a sentence, or at least a word.
_PROMPT_ENDS = [re.compile(each) for each in (r"\n|[.?!:]\s|[\u3002\uff01\uff1f]", r"\s")]


def make_pair(prompt: Any, chosen: Any, rejected: Any, where: str) -> PreferencePair:
    """Each is text or messages. With no `prompt`, it is what the two sides share."""
    if any(side is None or side in ("", []) for side in (chosen, rejected)):
        raise Dropped("with an empty reply")
    if chosen == rejected:
        raise Dropped("with identical replies")
    prompt, chosen, rejected = _without_template(prompt, chosen, rejected)
    if is_transcript(chosen) and is_transcript(rejected):
        chosen, rejected = split_transcript(chosen), split_transcript(rejected)
    elif prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        prompt, chosen, rejected = _split_texts(chosen, rejected, where)
    elif is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:"):
        prompt = split_transcript(prompt)[:-1]
    elif _repeat_the_prompt(prompt, chosen, rejected):
        chosen, rejected = (
            side.lstrip()[len(prompt.strip()) :].lstrip() for side in (chosen, rejected)
        )
    winner = to_continuation(chosen, f"{where}, chosen")
    loser = to_continuation(rejected, f"{where}, rejected")
    # UltraFeedback has a prompt column, and repeats the prompt inside both sides.
    if prompt is None or winner[0]["role"] in ("system", "user"):
        return _checked(_split_conversations(winner, loser, where))
    return _checked(PreferencePair(to_prompt(prompt, where), winner, loser))


def _without_template(prompt: Any, chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """One reply alone may speak of a marker, so both must have it, or the prompt."""
    is_templated = templates.is_templated(prompt)
    if isinstance(chosen, str) and isinstance(rejected, str):
        if templates.is_templated(chosen) and templates.is_templated(rejected):
            chosen, rejected = (templates.conversation(s) or "" for s in (chosen, rejected))
        else:
            a, b = map(templates.without_ending, (chosen, rejected))
            if is_templated or (a != chosen and b != rejected):
                chosen, rejected = a.strip(), b.strip()
    return (templates.conversation(prompt) or "") if is_templated else prompt, chosen, rejected


def _repeat_the_prompt(prompt: Any, chosen: Any, rejected: Any) -> bool:
    """As a model's raw output does. Both replies may well open with a prompt like "Hello"."""
    if not (isinstance(prompt, str) and isinstance(chosen, str) and isinstance(rejected, str)):
        return False
    start = prompt.strip()
    if not (chosen.lstrip().startswith(start) and rejected.lstrip().startswith(start)):
        return False
    return start.endswith(("?", ":", "\uff1f")) or words.count(start) >= _FEWEST_REPEATED_WORDS


def _split_conversations(winner: Messages, loser: Messages, where: str) -> PreferencePair:
    limit = min(len(winner), len(loser)) - 1
    shared = next((turn for turn in range(limit) if winner[turn] != loser[turn]), limit)
    while shared and winner[shared - 1]["role"] == "assistant":
        shared -= 1
    if not any(message["role"] == "user" for message in winner[:shared]):
        if min(len(winner), len(loser)) > 1:
            raise Dropped("whose two sides answer different prompts")
        raise _no_prompt(where)
    return PreferencePair(winner[:shared], winner[shared:], loser[shared:])


def _split_texts(chosen: str, rejected: str, where: str) -> tuple[str, str, str]:
    first, second = map(_INSTRUCTION_AND_OUTPUT.fullmatch, (chosen, rejected))
    if first and second and first[1] == second[1]:
        return first[1], first[2], second[2]
    # One side may be a prefix of the other, and it too must be left a reply.
    shared = os.path.commonprefix([chosen.rstrip()[:-1], rejected.rstrip()[:-1]])  # noqa: RUF071
    ends = ([match.end() for match in pattern.finditer(shared)] for pattern in _PROMPT_ENDS)
    cut = next((each[-1] for each in ends if each), len(shared) if not shared.isascii() else 0)
    if not shared[:cut].strip():
        raise _no_prompt(where)
    return shared[:cut].strip(), chosen[cut:].strip(), rejected[cut:].strip()


def _no_prompt(where: str) -> UsageError:
    return UsageError(
        f"{where}: the two replies share no prompt. Name its column with --map prompt=COLUMN."
    )


def _checked(pair: PreferencePair) -> PreferencePair:
    def stripped(side: Messages) -> list[str]:
        return [message["content"].strip() for message in side]

    if not (stripped(pair.chosen)[-1] and stripped(pair.rejected)[-1]):
        raise Dropped("with an empty reply")
    if stripped(pair.chosen) == stripped(pair.rejected):
        raise Dropped("with identical replies")
    if not any(stripped(pair.prompt)):
        raise Dropped("with an empty prompt")
    return pair
