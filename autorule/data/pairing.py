"""Make a pair from a winner and a loser: find the prompt inside them, and take a template off."""

import os
import re
from typing import Any

from autorule.core import words
from autorule.core.conversation import Message, stored
from autorule.core.errors import UsageError
from autorule.data.pairs import (
    Dropped,
    PreferencePair,
    Turns,
    is_transcript,
    split_transcript,
    to_continuation,
    to_prompt,
)

_FEWEST_REPEATED_WORDS = 4
_INSTRUCTION_AND_OUTPUT = re.compile(r"Instruction: *(.*?)\n\nOutput: *(.*)", re.DOTALL)
# Where a prompt most likely ends: after a line, a sentence, or at least a word.
_PROMPT_ENDS = [re.compile(each) for each in (r"\n|[.?!:]\s|[\u3002\uff01\uff1f]", r"\s")]

_ROLE = "(system|user|assistant|model|tool)"
OPENS_TURN = re.compile(
    rf"<\|im_start\|>{_ROLE}\n|<\|start_header_id\|>{_ROLE}<\|end_header_id\|>\n\n"
    rf"|(?:<start_of_turn>|<\|turn>){_ROLE}\n|<\|start_of_role\|>{_ROLE}<\|end_of_role\|>"
    rf"|<[|\uff5c]{_ROLE}[|\uff5c]>\n?|\[(/?INST)\] ?",
    re.IGNORECASE,
)
_MARKER = r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</?s>|<end_of_turn>|<turn\|>|<[be]os>"
_ENDS_TURN = re.compile(rf"(?:{_MARKER})\s*\Z")
_BEGINS = re.compile(rf"\s*(?:(?:{_MARKER})\s*)??(?:{OPENS_TURN.pattern})", re.IGNORECASE)
_LLAMA_2_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>(.*)", re.DOTALL)
_MISTRAL_ROLES = {"inst": "user", "/inst": "assistant", "model": "assistant"}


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
    if prompt is None or winner[0].role in ("system", "user"):
        return _checked(_split_conversations(winner, loser, where))
    return _checked(PreferencePair(to_prompt(prompt, where), winner, loser))


def _without_template(prompt: Any, chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """One reply alone may speak of a marker, so both must have it, or the prompt."""
    has_template = is_templated(prompt)
    if isinstance(chosen, str) and isinstance(rejected, str):
        if is_templated(chosen) and is_templated(rejected):
            chosen, rejected = (conversation(s) or "" for s in (chosen, rejected))
        else:
            a, b = map(without_ending, (chosen, rejected))
            if has_template or (a != chosen and b != rejected):
                chosen, rejected = a.strip(), b.strip()
    return (conversation(prompt) or "") if has_template else prompt, chosen, rejected


def _repeat_the_prompt(prompt: Any, chosen: Any, rejected: Any) -> bool:
    """As a model's raw output does. Both replies may well open with a prompt like "Hello"."""
    if not (isinstance(prompt, str) and isinstance(chosen, str) and isinstance(rejected, str)):
        return False
    start = prompt.strip()
    if not (chosen.lstrip().startswith(start) and rejected.lstrip().startswith(start)):
        return False
    return start.endswith(("?", ":", "\uff1f")) or words.count(start) >= _FEWEST_REPEATED_WORDS


def _split_conversations(winner: Turns, loser: Turns, where: str) -> PreferencePair:
    limit = min(map(_last_reply, (winner, loser)))
    shared = next((at for at in range(limit) if winner[at].stored != loser[at].stored), limit)
    while shared and winner[shared - 1].is_policy:
        shared -= 1
    if not any(turn.role == "user" for turn in winner[:shared]):
        if min(len(winner), len(loser)) > 1:
            raise Dropped("whose two sides answer different prompts")
        raise _no_prompt(where)
    return PreferencePair(stored(winner[:shared]), winner[shared:], loser[shared:])


def _last_reply(turns: Turns) -> int:
    return max((at for at, turn in enumerate(turns) if turn.is_policy), default=0)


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
    chosen, rejected = ([t.written.strip() for t in side] for side in (pair.chosen, pair.rejected))
    if not (chosen[_last_reply(pair.chosen)] and rejected[_last_reply(pair.rejected)]):
        raise Dropped("with an empty reply")
    if chosen == rejected:
        raise Dropped("with identical replies")
    if not any(message["content"].strip() for message in pair.prompt):
        raise Dropped("with an empty prompt")
    return pair


def is_templated(text: object) -> bool:
    return isinstance(text, str) and _BEGINS.match(text) is not None


def turns(text: str) -> list[Message]:
    """Every turn that is opened, an empty one too."""
    openings = list(OPENS_TURN.finditer(text))
    ends = [*(opening.start() for opening in openings[1:]), len(text)]
    found: list[Message] = []
    for opening, end in zip(openings, ends, strict=False):
        role = opening[opening.lastindex or 0].lower()
        content = without_ending(text[opening.end() : end])
        found.append({"role": _MISTRAL_ROLES.get(role, role), "content": content})
    return found


def conversation(text: str) -> list[Message]:
    """Without the template's spacing, an empty system turn, or the invitation to reply."""
    found = turns(text)
    if found and (both := _LLAMA_2_SYSTEM.match(found[0]["content"].lstrip())):
        found[:1] = [{"role": "system", "content": both[1]}, {"role": "user", "content": both[2]}]
    return [{"role": m["role"], "content": said} for m in found if (said := m["content"].strip())]


def without_ending(text: str) -> str:
    if not text.rstrip().endswith(">"):  # As most text does not.
        return text
    end = len(text)
    while found := _ENDS_TURN.search(text, max(0, end - 64), end):
        end = found.start()
    return text[:end]
