"""Find the calculations and unit conversions that a reply states, and verify them exactly.

`tokens` reads the text, `claims` finds what it asserts, and `verifying` works that out. Each
leaves alone what it cannot be sure of: a false alarm would punish a right answer.
"""

from autorule.rules.calculator.claims import claims
from autorule.rules.calculator.verifying import mistake


def mistakes(reply: str) -> list[str]:
    """A sentence for each wrong claim, with the right value."""
    return list(dict.fromkeys(found for claim in claims(reply) if (found := mistake(claim))))
