"""The cheapest way to each verdict: a rule's condition, its check, the cache, then a model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autorule.core.chat import Response
from autorule.core.errors import note_incomplete
from autorule.core.files import digest
from autorule.core.logs import progress_bar
from autorule.core.resources import Template
from autorule.judge.cache import VerdictCache
from autorule.judge.verdicts import (
    Answer,
    Answers,
    Cell,
    Condition,
    Judge,
    ServedJudge,
    Verdicts,
    conditions_of,
    finite,
    last_user_message,
)
from autorule.rules import Rule
from autorule.rules.rule import DEFAULT_THRESHOLD, Check

# Bounds what a back end holds in memory, and what a kill can lose.
_RESPONSES_A_CALL = 256
_RESPONSES_A_TICK = 64


@dataclass(frozen=True)
class RuleJudge:
    """What holds for every back end. `back_end` is None only if no rule needs a model."""

    back_end: Judge | None
    fingerprint: str = ""  # Of all that can change a verdict, but for the conversation and rule.
    cache: VerdictCache | None = None
    is_remote: bool = False
    is_generative: bool = False  # A chat model, not a classifier.
    cached_as: Callable[[str], str] = str  # From a rule's text.
    reads_cache: bool = True
    can_sample: bool = False  # A chat server, which may give words and no probabilities.

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        rows = [
            [_settled(rule, each.text) if holds is True else (holds, False)
             for rule, holds in zip(rules, conditions, strict=True)]
            for each, conditions in zip(responses, self._conditions(responses, rules), strict=True)
        ]  # fmt: skip
        plain = [rule.unconditional for rule in rules]
        wanted = [[plain[at] for at, each in enumerate(row) if not each] for row in rows]
        answers = map(iter, self._by_model(responses, wanted))
        full = [[each or next(new) for each in row] for row, new in zip(rows, answers, strict=True)]
        cells = [[cell for cell, _ in row] for row in full]
        notes = [_notes(each.text, rules, row) for each, row in zip(responses, cells, strict=True)]
        return Verdicts(rules, cells, [any(cut for _, cut in row) for row in full], notes)

    def judge_with_progress(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        parts = []
        with progress_bar("judge", len(responses)) as bar:
            for start in range(0, len(responses), _RESPONSES_A_TICK):
                parts.append(self.judge(responses[start : start + _RESPONSES_A_TICK], rules))
                bar.update(len(parts[-1].cells))
        return Verdicts.stacked(rules, parts)

    def for_draw(self, number: int) -> "RuleJudge":
        """The same judge at temperature 1. Each draw is cached apart."""
        back_end: Any = self.back_end
        fingerprint = f"{self.fingerprint}, draw {number}"
        return replace(self, back_end=back_end.sampling(), fingerprint=fingerprint)

    def _conditions(self, responses: Sequence[Response], rules: Sequence[Rule]) -> list[list[Cell]]:
        """True where a rule applies, None where it does not, and else why that is unknown."""
        stated = conditions_of(rules)
        unwritten = Template("judge/condition").text(part="reply") if stated else ""
        bare = [Response(each.prompt, unwritten) for each in responses]
        judged = self._by_model(bare, [[*stated.values()]] * len(bare))

        def holds(when: str | Check | None, response: Response, found: dict[str, Answer]) -> Cell:
            if when is None:
                return True
            asked = last_user_message(response.prompt)
            cell = _checked(when, asked) if isinstance(when, Check) else found[when][0]
            if cell is None or isinstance(cell, str):
                return f"its condition is unknown: {cell}"
            return True if cell > DEFAULT_THRESHOLD else None

        by_wording = (dict(zip(stated, row, strict=True)) for row in judged)
        return [
            [holds(rule.when, response, found) for rule in rules]
            for response, found in zip(responses, by_wording, strict=True)
        ]

    def _by_model(
        self, responses: Sequence[Response], wanted: Sequence[Sequence[Rule]]
    ) -> list[list[Answer]]:
        """Each response's wanted rules. A key is a conversation's hash, then a rule's."""
        by_identity = {id(rule): rule for row in wanted for rule in row}  # Hashing a rule is slow.
        rule_keys = {identity: self._key(rule) for identity, rule in by_identity.items()}
        rules = {rule_keys[identity]: rule for identity, rule in by_identity.items()}
        keys = [[rule_keys[id(rule)] for rule in row] for row in wanted]
        hashes = [digest(r.messages) if row else "" for r, row in zip(responses, keys, strict=True)]
        asked = dict(zip(hashes, zip(responses, keys, strict=True), strict=True))

        known: dict[str, Answer] = {}
        if rules and self.cache and self.reads_cache:
            known |= self.cache.read([h + key for h, (_, row) in asked.items() for key in row])
        lacking = defaultdict(list)
        for conversation, (_, row) in asked.items():
            if missing := tuple(dict.fromkeys(k for k in row if conversation + k not in known)):
                lacking[missing].append(conversation)
        for missing, conversations in lacking.items():
            for start in range(0, len(conversations), _RESPONSES_A_CALL):
                batch = conversations[start : start + _RESPONSES_A_CALL]
                for part in self._ask([asked[h][0] for h in batch], [rules[k] for k in missing]):
                    new = {batch[row] + missing[at]: each for (row, at), each in part.items()}
                    known |= self._saved(new)
        return [[known[h + key] for key in row] for h, row in zip(hashes, keys, strict=True)]

    def _ask(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Iterable[Answers]:
        assert self.back_end, "opened for rules that need no model"
        if isinstance(self.back_end, ServedJudge):
            return self.back_end.arriving(responses, rules)
        return [self.back_end.judge(responses, rules).answers]

    def _saved(self, answers: dict[str, Answer]) -> dict[str, Answer]:
        """Failures are left out of the cache, so that they are asked again."""
        note_incomplete(cell for cell, _ in answers.values())
        if self.cache:
            found = ((key, finite(cell), cut) for key, (cell, cut) in answers.items())
            self.cache.write({key: (p, cut) for key, p, cut in found if isinstance(p, float | int)})
        return answers

    def _key(self, rule: Rule) -> str:
        framing = "condition" if isinstance(rule, Condition) else "fault" if rule.is_fault else None
        framed = [Template(f"judge/{framing}").hash] if framing else []
        return digest([self.fingerprint, self.cached_as(rule.text), *framed])


def _settled(rule: Rule, reply: str) -> Answer | None:
    """None where a model must be asked."""
    if not (reply.strip() or rule.is_fault):  # Or silence would pass every "avoid X" rule.
        return 0.0, False
    return (_checked(rule.check, reply), False) if rule.check else None


def _checked(check: Check, text: str) -> Cell:
    try:
        return float(check.passes(text))
    except TimeoutError as error:
        return str(error)


def _notes(reply: str, rules: Sequence[Rule], cells: Sequence[Cell]) -> dict[str, str]:
    return {
        rule.id: note
        for rule, cell in zip(rules, cells, strict=True)
        if rule.check and cell == rule.is_fault and (note := rule.check.note(reply))
    }
