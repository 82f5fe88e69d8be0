"""A window is the few symbols that one application of a rule can see."""

from typing import NamedTuple

BLANK = "_"  # A place where a number has no digit.
WORDINGS = 2


class Window(NamedTuple):
    rule: str
    symbols: str

    def prompt(self, wording: int) -> str:
        """Each rule is taught in two wordings, so that asking again is not rolling dice."""
        return (f"{self.rule} {self.symbols}:", f"{self.symbols} {self.rule}:")[wording]

    def __str__(self) -> str:
        return f"{self.rule} {self.symbols}"
