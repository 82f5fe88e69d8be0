"""Find the rules that explain the labels, among candidates from every source, and weigh them.

Exact candidates are free, so they go first. Judged ones race for what those leave unexplained.
Nothing is kept unless a test that allows for all of this shows that the labels are not noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from autorule.core import words
from autorule.core.config import Config
from autorule.core.conversation import Response, as_scored
from autorule.core.errors import AutoRuleError
from autorule.core.logs import logger
from autorule.judge import RuleJudge, load_judge
from autorule.judge.backends.statements import with_prompt_if_needed
from autorule.judge.loading import second_judge_for, student_of
from autorule.llm import dry_run
from autorule.reward.evidence import log_lengths, margins
from autorule.rules import Rule
from autorule.rules.ruleset import DroppedRule, distinct
from autorule.selection import racing
from autorule.selection.candidates import Candidate, Library, Phrases, measured
from autorule.selection.preference_model import Model, best_corrected, cross_validated
from autorule.selection.stepwise import Choice, dropped

_DIRECTIONS, _NAMED, _EXAMPLES = 32, 5, 6
_TESTS_OF_NOISE = 5


class Teacher(Protocol):
    identity: str

    def directions(self, texts: Sequence[str], count: int) -> np.ndarray:
        """Texts x directions in an embedding."""

    def name(self, contrasts: Sequence[tuple[list[str], list[str]]]) -> list[list[str]]:
        """For each, some wordings of what the first texts have and the second lack."""

    def reword(self, rules: Sequence[str]) -> list[list[str]]: ...


@dataclass(frozen=True)
class Discovered:
    choice: Choice
    length_weight: float = 0
    exact: Sequence[Rule] = ()  # Every exact candidate but the phrases, with its fitted range.


class Discovery:
    def __init__(
        self,
        config: Config,
        responses: Sequence[Response],
        groups: np.ndarray,
        given: Sequence[Rule] = (),
        teacher: Teacher | None = None,
        ids: Sequence[str] = (),
    ) -> None:
        """`responses` alternate winner and loser. `groups` and `ids` have one entry a pair."""
        self._config, self._groups, self._teacher, self._ids = config, groups, teacher, ids
        self._responses = as_scored(responses, config.reward.include_thinking)
        self._library, self._dropped = Library.load(), list[DroppedRule]()
        self._pinned = [rule for rule in given if rule.is_pinned]
        self._given = [_as_candidate(rule) for rule in given if not rule.is_pinned]
        self._room = max(0, (config.select.max_rules or 20) - len(self._pinned))

    def run(self) -> Discovered:
        exact, self._phrases = self._exact(), Phrases.of(self._responses)
        pinned = self._pinned_columns()
        length, measures = self._length_model().adding(pinned), _columns(exact, len(self._groups))
        p_values = [
            length.test_together(measures, self._config.seed),
            best_corrected(length.test(measures).p_values, len(exact)),
            best_corrected(length.test(self._phrases.margins).p_values, len(self._phrases.names)),
        ]
        judged = self._judged(length, self._fitted(length, exact), exact)
        p_values.append(self._p_of_judged(length, judged))
        if self._teacher and self._race:
            named, p_value = self._named(length, self._fitted(length, [*exact, *judged]), exact)
            judged, p_values = judged + named, [*p_values, p_value]
        if dry_run.current():  # Placeholders prove nothing, so it counts as if all were kept.
            return Discovered(
                Choice((*self._pinned, *(each.rule for each in judged or exact[:1])), ())
            )

        settings, pool = self._config.select, [*exact, *judged]
        is_proven = min(p_values) <= settings.significance / _TESTS_OF_NOISE
        kept = self._chosen(length, pool, self._phrases) if is_proven or not settings.strict else []
        self._dropped += self._left_out(pool, kept, length, is_proven)
        return replace(self._weighed(kept, pinned), exact=[each.scaled() for each in exact])

    def _exact(self) -> list[Candidate]:
        given = [rule for rule in self._given if not rule.needs_judge]
        for rule in (rule for rule in given if rule.check and rule.check.is_about_length):
            given = [each for each in given if each is not rule]
            self._dropped.append(dropped(rule, "length", "that is the control; pin it to keep it"))
        rules = [*given, *distinct(self._library.exact, [*self._pinned, *self._given])]
        is_plain = [rule.covers == "answer" and not rule.when for rule in rules]
        values = iter(
            measured([r for r, ok in zip(rules, is_plain, strict=True) if ok], self._responses).T
        )
        return [
            Candidate(rule, raw=next(values)) if ok else self._by_scope(rule)
            for rule, ok in zip(rules, is_plain, strict=True)
        ]

    def _by_scope(self, rule: Rule) -> Candidate:
        """As it stands, since its verdicts are of a whole rollout."""
        found = RuleJudge(None).judge(self._responses, [rule]).probabilities[:, 0]
        return Candidate(rule, raw=found, is_fixed=True)

    def _length_model(self) -> Model:
        """By how much, and also just which is longer: raters may follow either, in either unit."""
        counts = np.log1p([words.count(each.text) for each in self._responses])
        lengths = margins(np.column_stack([log_lengths(self._responses), counts]))
        return Model(np.hstack([lengths, np.sign(lengths)]), 4, self._groups)

    def _pinned_columns(self) -> np.ndarray:
        rules = [rule for rule in self._pinned if rule.kind != "veto"]
        found = [self._by_scope(rule) for rule in rules if not rule.needs_judge]
        if self._race and (judged := [Candidate(rule) for rule in rules if rule.needs_judge]):
            self._race.read(judged, self._race.pairs, "pinned rules")
            found += judged
        return _columns(found, len(self._groups))

    @cached_property
    def _runners(self) -> list[Candidate]:
        given = [Candidate(rule) for rule in self._given if rule.needs_judge]
        new = distinct([each.rule for each in self._library.traits], [*self._pinned, *self._given])
        if student_of(self._config.judge) and not self._config.judge.fallback:
            return given  # It knows no other.
        return given + [each for each in self._library.traits if each.rule in new]

    @cached_property
    def _race(self) -> racing.Race | None:
        config = self._config
        pairs = racing.pairs_within(self._responses, config.select.judged_words)
        if not (pairs and self._runners):
            return None
        rules = [*self._pinned, *(each.rule for each in self._runners)]
        judge = load_judge(config.judge, config.hardware, rules)
        return racing.Race(judge, self._responses, pairs, self._reword if self._teacher else None)

    def _reword(self, candidates: Sequence[Candidate]) -> None:
        assert self._teacher
        found = self._teacher.reword([each.rule.text for each in candidates])
        for each, wordings in zip(candidates, found, strict=True):
            each.wordings = wordings

    def _judged(
        self,
        length: Model,
        so_far: Model,
        exact: Sequence[Candidate],
        runners: Sequence[Candidate] | None = None,
    ) -> list[Candidate]:
        if not (race := self._race):
            return []
        finishers = race.run(self._runners if runners is None else runners, length, so_far)
        self._dropped, race.dropped = self._dropped + race.dropped, []
        agreed = [each for each in finishers if self._is_confirmed(each)]
        if race.pairs < len(self._groups):
            features = sparse.hstack(
                [np.nan_to_num(np.transpose([e.degrees() for e in exact])), self._phrases.held]
            )
            for each in agreed:
                each.estimated = _distilled(
                    each.degrees(), sparse.csr_array(features), 2 * race.pairs
                )
        return agreed

    def _is_confirmed(self, candidate: Candidate) -> bool:
        if not (second := self._second_judge):
            return True
        assert self._race
        auc, can_see = racing.second_opinion(second, candidate, self._responses, self._config.seed)
        # A small default judge cannot overrule a chat model on a rule that it cannot read.
        is_blind = not (can_see or self._config.second_judge) and self._race.judge.is_generative
        if auc is None or is_blind or dry_run.current():
            return True
        candidate.rule = candidate.rule.model_copy(update={"second_judge": auc})
        if auc < racing.LEAST_AGREEMENT:
            detail = f"a second judge ranks the same replies with an AUC of only {auc:.2f}"
            self._dropped.append(dropped(candidate.rule, "disputed", detail))
        return auc >= racing.LEAST_AGREEMENT

    @cached_property
    def _second_judge(self) -> RuleJudge | None:
        config, rules = self._config, [Rule.model_validate("The reply is polite.")]
        try:
            return load_judge(second_judge_for(config), config.hardware, rules)
        except AutoRuleError as error:
            if config.second_judge:
                raise
            logger.warning(f"no second judge checks the rules. Set second_judge.model. {error}")
            return None

    def _p_of_judged(self, length: Model, judged: Sequence[Candidate]) -> float:
        """A teacher's rule is not tested on the pairs that it was written to explain."""
        cited = {id_ for rule in self._given for id_ in rule.pairs}
        rows = np.flatnonzero([id_ not in cited for id_ in self._ids or [""] * len(self._groups)])
        if not (self._race and judged and len(rows)):
            return 1
        found = length.on(rows).test(_columns(judged, len(self._groups))[rows])
        return best_corrected(found.p_values, self._race.tried)

    def _named(
        self, length: Model, so_far: Model, exact: Sequence[Candidate]
    ) -> tuple[list[Candidate], float]:
        """The teacher names the directions and phrases that explain the pairs which are left."""
        assert self._teacher
        texts = [each.text for each in self._responses]
        directions = self._teacher.directions(texts, _DIRECTIONS)
        p_value = best_corrected(length.test(margins(directions)).p_values, _DIRECTIONS)
        contrasts = []
        for values in (directions, self._phrases.held):
            scores = np.abs(so_far.test(margins(values)).scores)
            for at in np.argsort(-scores)[:_NAMED]:
                column = sparse.csc_array(values[:, [at]]).toarray()[:, 0]
                ranked = list(
                    dict.fromkeys(texts[row] for row in np.argsort(-column, kind="stable"))
                )
                contrasts.append((ranked[:_EXAMPLES], ranked[-_EXAMPLES:]))
        known = [*self._pinned, *(each.rule for each in (*self._runners, *exact))]
        runners: dict[str, Candidate] = {}
        for first, *others in filter(None, self._teacher.name(contrasts)):
            rule = with_prompt_if_needed(Rule.model_validate({"text": first, "source": "pairs"}))
            if distinct([rule], known):
                runners.setdefault(rule.id, Candidate(rule, others))
        return self._judged(length, so_far, exact, [*runners.values()]), p_value

    def _fitted(self, length: Model, pool: Sequence[Candidate]) -> Model:
        return length.adding(_columns(self._chosen(length, pool, None), len(self._groups)))

    def _chosen(
        self, length: Model, pool: Sequence[Candidate], phrases: Phrases | None
    ) -> list[Candidate]:
        columns: Any = sparse.csr_array(_columns(pool, len(self._groups)))
        count = len(phrases.names) if phrases else 0
        if phrases and count:
            columns = sparse.hstack([columns, phrases.margins])
        found = cross_validated(length, columns, count, self._room, self._config.seed)
        kept = [pool[at] if at < len(pool) else self._of_phrase(at - len(pool)) for at in found]
        return list({each.rule.id: each for each in kept}.values())

    def _of_phrase(self, at: int) -> Candidate:
        rule = self._phrases.rule(at)
        return Candidate(rule, raw=measured([rule], self._responses)[:, 0])

    def _left_out(
        self, pool: Sequence[Candidate], kept: Sequence[Candidate], length: Model, is_proven: bool
    ) -> list[DroppedRule]:
        """All but the library's exact checks, which are many and cost nothing."""
        ids = {each.rule.id for each in kept}
        rest = [
            e
            for e in pool
            if e.rule.id not in ids and (e.rule.source != "library" or not e.rule.check)
        ]
        alone = length.test(_columns(rest, len(self._groups))).p_values
        return [
            dropped(each.rule, "redundant", "it adds too little to the kept rules")
            if is_proven and p * len(pool) <= self._config.select.significance
            else dropped(each.rule, "not proven", "it is not shown to add to length")
            for each, p in zip(rest, alone, strict=True)
        ]

    def _weighed(self, kept: Sequence[Candidate], pinned: np.ndarray) -> Discovered:
        """The weights average 1. Those that explain most come first."""
        columns = _columns(kept, len(self._groups))
        lengths = margins(log_lengths(self._responses))[:, None]
        model = Model(lengths, 1, self._groups).adding(pinned).adding(columns)
        found = model.weights()
        effects = found[len(found) - len(kept) :]
        unit = np.abs(effects).mean() if kept else 1
        order = np.argsort(-np.abs(effects) * [each.spread() for each in kept])
        rules = [_with_weight(kept[at], effects[at] / unit) for at in order]
        choice = Choice((*self._pinned, *rules), tuple(self._dropped))
        return Discovered(choice, round(float(found[0] / unit), 3))


def _as_candidate(rule: Rule) -> Rule:
    source = rule.source or ("teacher" if rule.pairs else "user")
    return with_prompt_if_needed(rule.unfitted.model_copy(update={"source": source}))


def _columns(candidates: Sequence[Candidate], pairs: int) -> np.ndarray:
    return np.reshape([each.margins() for each in candidates], (len(candidates), pairs)).T


def _distilled(degrees: np.ndarray, features: Any, judged: int) -> np.ndarray:
    """A linear student of the judge, for the replies beyond its budget."""
    from sklearn.linear_model import Ridge

    known = np.flatnonzero(~np.isnan(degrees[:judged]))
    estimated = Ridge(alpha=10).fit(features[known], degrees[known]).predict(features).clip(0, 1)
    return np.where(np.arange(len(degrees)) < judged, np.nan, estimated)


def _with_weight(candidate: Candidate, effect: float) -> Rule:
    """A rule that points the other way is a penalty, on the same part of a rollout."""
    rule, kind = candidate.scaled(), "reward" if effect > 0 else "penalty"
    fitted = {"kind": kind, "weight": max(0.01, round(abs(float(effect)), 2))}
    fitted["pass_rate"] = round(float(np.nanmean(candidate.degrees())), 3)
    changed = rule.model_copy(update=fitted)
    return (
        changed
        if changed.covers == rule.covers
        else changed.model_copy(update={"scope": rule.covers})
    )
