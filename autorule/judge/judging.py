"""The cheapest way to each verdict: a rule's condition, its check, the cache, then a model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
    Asked,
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
_RESPONSES_A_CHECK = 64  # Their words stay in the checks' caches from one rule to the next.

Job = tuple[Sequence[Response], Sequence[Rule]]
_Text = tuple[int, int, str]  # A row, the number of a turn, and a part of what that says.


@dataclass
class _Row:
    cells: list[Cell]
    is_cut: bool = False


class _Case(NamedTuple):
    """A cell that a model must fill."""

    row: _Row
    at: int
    rule: Rule
    questions: Questions
    fits: scopes.Fits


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
        return self.judge_each([(responses, rules)])[0]

    def judge_each(self, jobs: Sequence[Job]) -> list[Verdicts]:
        """Groups of responses, each with rules of its own. A server is asked for all at once."""
        cases: list[_Case] = []
        found = [self._without_model(responses, rules, cases) for responses, rules in jobs]
        known: dict[str, Answer] = {}
        while cases:
            answered, cases = zip(cases, self._answers(cases, known), strict=True), []
            for case, answers in answered:
                if more := case.questions.follow_up(case.rule, answers, case.fits):
                    cases.append(case._replace(questions=more))
                else:
                    cell, is_cut = case.questions.verdict(case.rule, answers)
                    case.row.cells[case.at] = cell
                    case.row.is_cut |= is_cut
        return [_collected(*job, rows) for job, rows in zip(jobs, found, strict=True)]

    def _without_model(
        self, responses: Sequence[Response], rules: Sequence[Rule], cases: list[_Case]
    ) -> list[_Row]:
        """What conditions and exact checks settle. The rest is added to `cases`."""
        plain = [(at, rule.unconditional) for at, rule in enumerate(rules)]
        exact, judged = [p for p in plain if p[1].check], [p for p in plain if not p[1].check]
        alike = defaultdict(list)  # A judge may read less at once for some kinds of rule.
        for _, rule in judged:
            alike[_kind(rule)].append(rule)
        rows = [_Row(list(holding)) for holding in self._conditions(responses, rules)]
        for start in range(0, len(rows), _RESPONSES_A_CHECK):
            numbers = range(start, min(start + _RESPONSES_A_CHECK, len(rows)))
            for at, rule in exact:
                asked = [number for number in numbers if rows[number].cells[at] is True]
                cells = scopes.checked(rule, [responses[number] for number in asked])
                for number, cell in zip(asked, cells, strict=True):
                    rows[number].cells[at] = cell
        for response, row in zip(responses, rows, strict=True) if judged else ():
            fitting = {kind: self._fitting(each) for kind, each in alike.items()}
            for at, rule in (each for each in judged if row.cells[each[0]] is True):
                row.cells[at], fits = 0.0, fitting[_kind(rule)]
                if questions := scopes.questions(rule, response, fits):
                    cases.append(_Case(row, at, rule, questions, fits))
        return rows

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

    def _answers(self, cases: Sequence[_Case], known: dict[str, Answer]) -> list[list[Answer]]:
        wanted: dict[_Text, tuple[Response, dict[int, Rule]]] = {}
        for case in cases:
            for part in case.questions.asked:
                wanted.setdefault(_text(case, part), (part, {}))[1][case.at] = case.rule
        found = self._by_model(
            [part for part, _ in wanted.values()],
            [[*own.values()] for _, own in wanted.values()],
            known,
        )
        by_text = {
            key: dict(zip(own, answers, strict=True))
            for (key, (_, own)), answers in zip(wanted.items(), found, strict=True)
        }
        return [[by_text[_text(c, part)][c.at] for part in c.questions.asked] for c in cases]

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
        lacking = [
            (conversation, missing)
            for conversation, (_, row) in asked.items()
            if (missing := tuple(dict.fromkeys(k for k in row if conversation + k not in known)))
        ]
        for start in range(0, len(lacking), _RESPONSES_A_CALL):
            batch = lacking[start : start + _RESPONSES_A_CALL]
            for part in self._ask([(asked[h][0], [rules[k] for k in own]) for h, own in batch]):
                new = {batch[row][0] + batch[row][1][at]: each for (row, at), each in part.items()}
                known |= self._saved(new)
        return [[known[h + key] for key in row] for h, row in zip(hashes, keys, strict=True)]

    def _ask(self, asked: Sequence[Asked]) -> Iterator[Answers]:
        assert self.back_end, "opened for rules that need no model"
        if isinstance(self.back_end, ServedJudge):
            yield from self.back_end.arriving(asked)
            return
        alike = defaultdict(list)
        for row, (_, rules) in enumerate(asked):
            alike[tuple(map(id, rules))].append(row)
        for rows in alike.values():
            found = self.back_end.judge([asked[row][0] for row in rows], asked[rows[0]][1])
            yield {(rows[number], at): each for (number, at), each in found.answers.items()}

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


def _text(case: _Case, part: Response) -> _Text:
    return id(case.row), len(part.prompt), part.text


def _collected(responses: Sequence[Response], rules: Sequence[Rule], rows: list[_Row]) -> Verdicts:
    verdicts = Verdicts(rules, [row.cells for row in rows], [row.is_cut for row in rows])
    if any(rule.check and rule.check.correct_calculations for rule in rules):
        cells = zip(responses, verdicts.cells, strict=True)
        verdicts.notes = [_notes(each.text, rules, row) for each, row in cells]
    return verdicts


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
