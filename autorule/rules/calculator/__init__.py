"""Find the calculations and unit conversions that a reply states, and verify them exactly.

`tokens` reads the text, `claims` finds what it asserts, and `verifying` works that out. Each
leaves alone what it cannot be sure of: a false alarm would punish a right answer.
"""

import time

from autorule.rules.calculator.claims import claims, sentences
from autorule.rules.calculator.verifying import mistake

MAX_SECONDS = 3  # Of this thread's own work, so that a busy machine changes no verdict.
MAX_SENTENCE_CHARACTERS = 50_000


def mistakes(reply: str) -> list[str]:
    """A sentence for each wrong claim, with the right value. Raises `TimeoutError`."""
    deadline = time.thread_time() + MAX_SECONDS
    found: list[str] = []
    for sentence in dict.fromkeys(sentences(reply)):
        if len(sentence) > MAX_SENTENCE_CHARACTERS or time.thread_time() > deadline:
            raise TimeoutError("the reply is too long for the calculator, which ran out of time")
        found += filter(None, map(mistake, claims(sentence)))
    return list(dict.fromkeys(found))
