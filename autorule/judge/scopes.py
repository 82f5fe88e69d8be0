"""Which parts of a rollout a rule is judged on, and how their verdicts make one.

A statement that is true of saying nothing, such as "does not swear", must hold for every part.
Any other is true once one part shows it.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from autorule.core.conversation import Messages, Response, ToolCall, Turn
from autorule.judge.verdicts import Answer, Cell
from autorule.rules import Rule
from autorule.rules.checks import Check, UndecidedError

SAYS_NOTHING = "OK."
_OVERLAP = 600  # Characters at most, so that no sentence is seen only in halves.
_SHORTEST_WINDOW = 64
_BORDERS = re.compile(r"[.!?]\s|[\n\u3002]"), re.compile(r"\s")

Fits = Callable[[Response], bool]  # Would the judge read all of this reply?


def checked(rule: Rule, responses: Sequence[Response]) -> list[Cell]:
    """By its exact check."""
    assert rule.check
    scope, is_fault = rule.covers, rule.is_fault
    is_answer = [scope == "answer" or (scope == "any_turn" and not r.rollout) for r in responses]
    degrees = iter(rule.check.degrees(list(compress(responses, is_answer))))
    cells: list[Cell] = [
        next(degrees) if is_alone else _of_rollout(rule, each)
        for each, is_alone in zip(responses, is_answer, strict=True)
    ]
    for at, each in enumerate(() if is_fault else responses):
        if is_answer[at] and not each.text.strip():  # Or silence would pass every "avoid X" rule.
            cells[at] = 0.0
    return cells


def _of_rollout(rule: Rule, response: Response) -> Cell:
    check, scope = rule.check, rule.covers
    assert check
    parts: list[str | ToolCall] = [*response.calls()]
    if scope == "any_turn":
        parts += [text for turn in response.rollout for text in _words(turn, rule)]
    if check.is_graded or not check.passes(""):
        return on_any(check, parts, response.context)
    if not rule.scope and not check.is_about_calls:  # A fault of omission is the answer's alone.
        return on_any(check, [response.text])
    if not (parts or response.text.strip() or rule.is_fault):
        return 0.0
    return _combined([on_any(check, [part]) for part in parts], min, 1.0)


def on_any(check: Check, parts: Sequence[str | ToolCall], prompt: Messages = ()) -> Cell:
    cells: list[Cell] = []
    for part in parts:
        try:
            cells.append(check.degree(part, prompt))
        except UndecidedError as error:
            cells.append(str(error))
    return cells[0] if len(cells) == 1 else _combined(cells, max, 0.0)


class Questions(NamedTuple):
    """What a model is asked for one rule on one rollout. Each is a reply in its context."""

    answer: list[Response]  # One window, or several.
    others: list[Response]
    silent: Response | None = None  # Where there are several parts, this says how they combine.
    whole: Response | None = None  # An answer that is too long, for a rule that earns a reward.

    @property
    def asked(self) -> list[Response]:
        return [*self.answer, *self.others, *filter(None, (self.silent, self.whole))]

    def follow_up(self, rule: Rule, answers: Sequence[Answer], fits: Fits) -> "Questions | None":
        """A shortened answer has passed. If the rule forbids something, its middle must too."""
        is_passed = all(isinstance(p, float) and p > rule.passes_above for p, _ in answers)
        if not (self.whole and is_passed) or self.answer:
            return None
        if not self.silent:
            return self._replace(silent=Response(self.whole.prompt, SAYS_NOTHING))
        return self._replace(answer=list(_windows(self.whole, fits)))

    def verdict(self, rule: Rule, answers: Sequence[Answer]) -> Answer:
        """From the answers to `asked`."""
        if not self.silent:
            return answers[0]
        cells, is_cut = [cell for cell, _ in answers], any(cut for _, cut in answers)
        whole = [cells.pop()] if self.whole else []
        if not isinstance(of_silence := cells.pop(), float):
            return of_silence, is_cut
        if of_silence <= rule.passes_above:
            return _combined(whole or cells, max, 0.0, rule.passes_above), is_cut
        own = cells if rule.scope else cells[: len(self.answer)]
        return _combined(own + whole, min, of_silence, rule.passes_above), is_cut


def questions(rule: Rule, response: Response, fits: Fits) -> Questions | None:
    """None where there is nothing to earn a reward with."""
    scope = rule.covers
    answer = Response(response.context, response.text) if response.rollout else response
    silent = Response(response.prompt, SAYS_NOTHING)
    if scope == "answer" and not rule.is_fault:
        if not response.text.strip():
            return None
        return Questions([answer], []) if fits(answer) else Questions([], [], whole=answer)

    own = [] if scope == "tool_calls" else list(_windows(answer, fits))
    parts = _other_parts(response, rule) if scope != "answer" else ()
    others = [window for part in parts for window in _windows(part, fits)]
    if not (rule.is_fault or others or response.text.strip()):
        return None
    is_single = len(own) == 1 and not others
    return Questions(own, others, None if is_single else silent)


def _words(turn: Turn, rule: Rule) -> list[str]:
    """What may be the policy's can convict it, and cannot earn it a reward."""
    return (
        turn.said if rule.is_fault else [turn.text] * (turn.is_policy and bool(turn.text.strip()))
    )


def _other_parts(response: Response, rule: Rule) -> Iterator[Response]:
    for at, turn in enumerate(response.rollout):
        said = _words(turn, rule) if rule.covers == "any_turn" else []
        if turn is response.answer:
            said = [text for text in said if text != turn.text]
        for text in (*said, *map(str, turn.calls)):
            yield Response(response.before(at), text)


def _windows(part: Response, fits: Fits) -> Iterator[Response]:
    """Halves that overlap, until each is read whole."""
    text = part.text
    if len(text) <= _SHORTEST_WINDOW or fits(part):
        yield part
        return
    middle, overlap = len(text) // 2, min(len(text) // 8, _OVERLAP // 2)
    reach = overlap // 2
    end, start = (
        _border(text, middle + overlap, reach),
        _border(text, middle - overlap - reach, reach),
    )
    for half in (text[:end], text[start:]):
        yield from _windows(Response(part.prompt, half), fits)


def _border(text: str, start: int, reach: int) -> int:
    """The end of a sentence, or else of a word, within reach."""
    found = (pattern.search(text, start, start + reach) for pattern in _BORDERS)
    return next((each.end() for each in found if each), start + reach // 2)


def _combined(
    cells: Sequence[Cell], pick: Callable[..., float], of_none: float, threshold: float = 0.5
) -> Cell:
    """A part with no verdict was not read. It matters unless another part has settled the rule."""
    best = pick((cell for cell in cells if isinstance(cell, float)), default=of_none)
    is_settled = (best > threshold) == (pick is max)
    return best if is_settled else next((cell for cell in cells if isinstance(cell, str)), best)
