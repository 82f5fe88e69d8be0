"""Take a chat template off text that it was already applied to."""

import re

from autorule.core.chat import Message

_ROLE = "(system|user|assistant|model|tool)"
OPENS_TURN = re.compile(
    rf"<\|im_start\|>{_ROLE}\n|<\|start_header_id\|>{_ROLE}<\|end_header_id\|>\n\n"
    rf"|<start_of_turn>{_ROLE}\n|<\|start_of_role\|>{_ROLE}<\|end_of_role\|>"
    rf"|<[|\uff5c]{_ROLE}[|\uff5c]>\n?|\[(/?INST)\] ?",
    re.IGNORECASE,
)
_MARKER = r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</?s>|<end_of_turn>|<[be]os>"
_ENDS_TURN = re.compile(rf"(?:{_MARKER})\s*\Z")
_BEGINS = re.compile(rf"\s*(?:(?:{_MARKER})\s*)??(?:{OPENS_TURN.pattern})", re.IGNORECASE)
_LLAMA_2_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>(.*)", re.DOTALL)
_MISTRAL_ROLES = {"inst": "user", "/inst": "assistant", "model": "assistant"}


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
