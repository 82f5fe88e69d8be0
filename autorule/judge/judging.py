"""The cheapest way to each verdict: a rule's condition, its check, the cache, then a model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autorule.core.conversation import Messages, Response, last_user_message
from autorule.core.errors import note_incomplete
from autorule.core.files import digest
from autorule.core.logs import progress_bar
from autorule.core.resources import Template
from autorule.judge import scopes
from autorule.judge.cache import VerdictCache
from autorule.judge.scopes import Questions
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
)
from autorule.rules import Rule
from autorule.rules.rule import DEFAULT_THRESHOLD

# Bounds what a back end holds in memory, and what a kill can lose.
_RESPONSES_A_CALL = 256
_RESPONSES_A_TICK = 64

_Place = tuple[int, int]  # The numbers of a response and a rule.
_Text = tuple[int, int, str]  # Those of a response and a turn, and a part of what that says.


@dataclass(frozen=True)
class RuleJudge:
    """What holds for every back end. `back_end` is None only if no rule needs a model."""

    back_end: Judge | None
    fingerprint: str = ""  # Of all that can change a verdict, but for the conversation and rule.
    cache: VerdictCache | None = None
    is_remote: bool = False
    is_generative: bool = False  # A chat model, not a classifier.
    cached_as: Callable[[str], str] = str  # From a rule's text.
    key_prefix: str = ""  # Of its keys in the cache.
    reads_cache: bool = True
    has_failed_check: bool = False  # At start-up, on plain cases.
    can_sample: bool = False  # A chat server, which may give words and no probabilities.

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        plain, found = [rule.unconditional for rule in rules], {}
        alike = defaultdict(list)  # A judge may read less at once for some kinds of rule.
        for rule in (rule for rule in plain if not rule.check):
            alike[_kind(rule)].append(rule)
        cases: dict[_Place, Questions] = {}
        for row, holding in enumerate(self._conditions(responses, rules)):
            response, fits = (
                responses[row],
                {kind: self._fitting(each) for kind, each in alike.items()},
            )
            for at, (rule, holds) in enumerate(zip(plain, holding, strict=True)):
                if holds is not True:
                    found[row, at] = holds, False
                elif rule.check:
                    found[row, at] = scopes.checked(rule, response), False
                elif asked := scopes.questions(rule, response, fits[_kind(rule)]):
                    cases[row, at] = asked
                else:
                    found[row, at] = 0.0, False
        known: dict[str, Answer] = {}
        while cases:
            answers, asking, cases = self._answers(cases, plain, known), cases, {}
            for (row, at), case in asking.items():
                fitting = self._fitting(alike[_kind(plain[at])])
                if more := case.follow_up(plain[at], answers[row, at], fitting):
                    cases[row, at] = more
                else:
                    found[row, at] = case.verdict(plain[at], answers[row, at])
        verdicts = Verdicts.collected(rules, len(responses), [found])
        if any(rule.check and rule.check.correct_calculations for rule in rules):
            cells = zip(responses, verdicts.cells, strict=True)
            verdicts.notes = [_notes(each.text, rules, row) for each, row in cells]
        return verdicts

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

    def _fitting(self, rules: Sequence[Rule]) -> scopes.Fits:
        """A rollout's rules all ask this of the same texts."""
        known: dict[tuple[int, str], bool] = {}

        def fits(part: Response) -> bool:
            assert self.back_end, "opened for rules that need no model"
            if (key := (len(part.prompt), part.text)) not in known:
                known[key] = self.back_end.reads_whole(part, rules)
            return known[key]

        return fits

    def _answers(
        self, cases: dict[_Place, Questions], rules: Sequence[Rule], known: dict[str, Answer]
    ) -> dict[_Place, list[Answer]]:
        wanted: dict[_Text, tuple[Response, dict[int, Rule]]] = {}
        for (row, at), case in cases.items():
            for part in case.asked:
                wanted.setdefault(_text(row, part), (part, {}))[1][at] = rules[at]
        found = self._by_model(
            [part for part, _ in wanted.values()],
            [[*own.values()] for _, own in wanted.values()],
            known,
        )
        by_text = {
            key: dict(zip(own, answers, strict=True))
            for (key, (_, own)), answers in zip(wanted.items(), found, strict=True)
        }
        return {
            (row, at): [by_text[_text(row, part)][at] for part in case.asked]
            for (row, at), case in cases.items()
        }

    def _conditions(self, responses: Sequence[Response], rules: Sequence[Rule]) -> list[list[Cell]]:
        """True where a rule applies, None where it does not, and else why that is unknown."""
        if not any(rule.when for rule in rules):
            return [[True] * len(rules)] * len(responses)
        stated = conditions_of(rules)
        unwritten = Template("judge/condition").text(part="reply") if stated else ""
        bare = [Response(_others_words(each), unwritten) for each in responses]
        judged = self._by_model(bare, [[*stated.values()]] * len(bare), {})

        def holds(rule: Rule, response: Response, found: dict[str, Answer]) -> Cell:
            if (when := rule.when) is None:
                return True
            if isinstance(when, str):
                cell = found[when][0]
            elif rule.covers == "answer":
                cell = scopes.on_any(when, [last_user_message(response.context)])
            else:
                later = [turn.text for turn in response.rollout if turn.role == "user"]
                cell = scopes.on_any(when, [last_user_message(response.prompt), *later])
            if cell is None or isinstance(cell, str):
                return f"its condition is unknown: {cell}"
            return True if cell > DEFAULT_THRESHOLD else None

        by_wording = (dict(zip(stated, row, strict=True)) for row in judged)
        return [
            [holds(rule, response, found) for rule in rules]
            for response, found in zip(responses, by_wording, strict=True)
        ]

    def _by_model(
        self,
        responses: Sequence[Response],
        wanted: Sequence[Sequence[Rule]],
        known: dict[str, Answer],
    ) -> list[list[Answer]]:
        """Each response's wanted rules. A key is a conversation's hash, then a rule's."""
        by_identity = {id(rule): rule for row in wanted for rule in row}  # Hashing a rule is slow.
        rule_keys = {identity: self.key(rule) for identity, rule in by_identity.items()}
        rules = {rule_keys[identity]: rule for identity, rule in by_identity.items()}
        keys = [[rule_keys[id(rule)] for rule in row] for row in wanted]
        hashes = [
            self.key_prefix + digest(r.messages) if row else ""
            for r, row in zip(responses, keys, strict=True)
        ]
        asked: dict[str, tuple[Response, list[str]]] = {}
        for conversation, response, row in zip(hashes, responses, keys, strict=True):
            asked.setdefault(conversation, (response, []))[1].extend(row)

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

    def key(self, rule: Rule) -> str:
        framing = "condition" if isinstance(rule, Condition) else "fault" if rule.is_fault else None
        framed = [Template(f"judge/{framing}").hash] if framing else []
        if rule.reads_prompt and not self.is_generative:
            framed.append(Template("judge/entailment_of_exchange").hash)
        return digest([self.fingerprint, self.cached_as(rule.text), *framed])


def _text(row: int, part: Response) -> _Text:
    return row, len(part.prompt), part.text


def _kind(rule: Rule) -> tuple[bool, bool]:
    return rule.covers == "answer", rule.is_fault


def _others_words(response: Response) -> Messages:
    """The policy must not be able to talk a rule's condition away."""
    later = response.context[len(response.prompt) :]
    return response.prompt + tuple(each for each in later if each["role"] != "assistant")


def _notes(reply: str, rules: Sequence[Rule], cells: Sequence[Cell]) -> dict[str, str]:
    return {
        rule.id: note
        for rule, cell in zip(rules, cells, strict=True)
        if rule.check and cell == rule.is_fault and (note := rule.check.note(reply))
    }
