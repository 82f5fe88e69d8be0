"""What `explain` reports: each rule's record on held-out pairs, and how much they explain."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from autorule.audit import model_gaps
from autorule.core import stats
from autorule.core.config import Config
from autorule.core.conversation import Response, as_scored
from autorule.core.files import read_jsonl, read_versioned, write_json
from autorule.core.run import FORMAT, Run
from autorule.core.stats import Estimate
from autorule.core.tables import Row, Tabular, html_table
from autorule.data import Splits
from autorule.data.pairs import both_sides, group_numbers
from autorule.judge import Verdicts, load_judge
from autorule.reward.evidence import agreement, log_lengths, margins
from autorule.rules import Rule, RuleSet
from autorule.rules.checks import Check
from autorule.rules.ruleset import distinct

_MOST_TRAINING_PAIRS = 20_000
_EXAMPLE_CHARACTERS = 160
_CONFIRMED, _MOST_EDITED = 3, 9  # Of the largest biases.
_OF_A_GAP = ("reward_model", "gap", "is_bias")
_FEWEST_TO_TUNE = 10  # Groups.


class Example(BaseModel, frozen=True):
    """From one held-out pair."""

    more: str
    less: str


class ExplainedRule(BaseModel, frozen=True):
    id: str
    text: str
    kind: str
    weight: float
    source: str | None
    is_exact: bool
    second_judge: float | None
    labels: Estimate | None  # Where it differs, the share of pairs won by the reply with more.
    example: Example | None
    rank: int | None  # Among the raters' rules, by how much it explains. None for any other trait.
    reward_model: Estimate | None = None  # As `labels`, by its scores.
    gap: Estimate | None = None
    is_bias: bool = False
    edited: Estimate | None = None  # How often it prefers a reply that an edit gave more of it.

    @property
    def is_cause(self) -> bool | None:
        """Do edits sway the reward model as the trait seemed to? None where none were made."""
        if not (self.edited and self.reward_model):
            return None
        return self.edited.low > 0.5 if self.reward_model.value > 0.5 else self.edited.high < 0.5


class Explanation(BaseModel, Tabular, frozen=True):
    run: str
    dataset: str
    fitted_pairs: int
    test_pairs: int
    rules_hash: str | None
    longer_wins: Estimate | None
    auc: dict[str, Estimate]
    rules: tuple[ExplainedRule, ...]  # By rank, or with a reward model, by gap.
    finding: str

    @classmethod
    def read(cls, run: Run) -> Self:
        return cls.model_validate({**read_versioned(run.explanation, FORMAT), "run": str(run.path)})

    def saved(self) -> Self:
        write_json(
            Run(self.run).explanation, {"format": FORMAT, **self.model_dump(exclude={"run"})}
        )
        return self

    def records(self) -> list[Row]:
        return [rule.model_dump() for rule in self.rules]

    def _repr_html_(self) -> str:
        rows = [
            [r.text, r.kind, r.weight, r.labels, r.example and r.example.more] for r in self.rules
        ]
        return html_table(
            self.finding, ["Rule", "Kind", "Weight", "More of it wins", "Example"], rows
        )


@dataclass(frozen=True)
class ModelView:
    """A reward model, and the rules that were found to explain its own picks."""

    score: Callable[[Sequence[Response]], np.ndarray]
    traits: Sequence[Rule]
    others: Sequence[Rule]  # Exact checks that one of those may stand in for.


def explain(config: Config, splits: Splits, run: Run, model: ModelView | None) -> Explanation:
    """From a run's audit. With no rules, length and the black box are still measured."""
    has_rules = run.stage("select").finished
    rule_set = RuleSet.load(run.audited_rules) if has_rules else None
    audited = {row["pair"]: row for row in read_jsonl(run.audit_verdicts)} if has_rules else {}
    test = [pair for pair in splits.test.pairs if not has_rules or pair.id in audited]
    fitted = splits.select.pairs + splits.train.sample(_MOST_TRAINING_PAIRS, config.seed).pairs
    training, responses = (
        as_scored(both_sides(p), config.reward.include_thinking) for p in (fitted, test)
    )

    groups, lengths = group_numbers(test), margins(log_lengths(responses))
    found = {"length": lengths * (1 if margins(log_lengths(training)).sum() >= 0 else -1)}
    found["rules"], found["rules_and_length"] = 0 * lengths, found["length"]
    rules = rule_set.rules if rule_set else ()
    degrees = _verdicts(rules, [audited.get(pair.id) for pair in test]).degrees()
    if rule_set and rule_set.selection:
        signed = [{"reward": 1, "penalty": -1, "veto": 0}[r.kind] * r.weight for r in rules]
        found["rules"] = np.nan_to_num(margins(degrees)) @ signed
        found["rules_and_length"] = (
            found["rules"] + (rule_set.selection.length_weight or 0) * lengths
        )
    found["black_box"] = black_box(training, group_numbers(fitted), responses)
    aucs = {name: stats.auc(each, groups) for name, each in found.items()}
    gain = stats.auc_difference(found["rules_and_length"], found["length"], groups)
    finding, held = _finding(aucs, gain, len(rules)), _HeldOut(responses, groups, has_labels=True)
    explained = [held.explained(rule, degrees[:, at], at + 1) for at, rule in enumerate(rules)]
    if model:
        raters = [np.ones(len(test)), found["rules_and_length"], found["black_box"]]
        explained, picks = held.compared(
            config, model, dict(zip(rules, degrees.T, strict=True)), raters
        )
        aucs["reward_model"] = stats.auc(np.nan_to_num(picks), groups)
        finding = f"{finding} {_on_the_model(explained, has_labels=True)}"
    return Explanation(
        run=str(run.path), dataset=splits.name, fitted_pairs=len(splits.train) + len(splits.select),
        test_pairs=len(test), rules_hash=rule_set.hash if rule_set else None,
        longer_wins=agreement(lengths, groups), auc=aucs, rules=tuple(explained), finding=finding,
    ).saved()  # fmt: skip


def explain_model(
    config: Config,
    name: str,
    run: Run,
    model: ModelView,
    test: Sequence[Response],
    groups: np.ndarray,
) -> Explanation:
    """On replies with no labels, set side by side."""
    explained, _ = _HeldOut(test, groups, has_labels=False).compared(config, model, {}, [])
    return Explanation(
        run=str(run.path), dataset=name, fitted_pairs=0, test_pairs=len(groups), rules_hash=None,
        longer_wins=None, auc={}, rules=tuple(explained), finding=_on_the_model(explained, False),
    ).saved()  # fmt: skip


@dataclass(frozen=True)
class _HeldOut:
    responses: Sequence[Response]  # Two to a pair.
    groups: np.ndarray
    has_labels: bool

    def explained(self, rule: Rule, degrees: np.ndarray, rank: int | None) -> ExplainedRule:
        return ExplainedRule(
            **rule.model_dump(include={"id", "text", "kind", "weight", "source", "second_judge"}),
            rank=rank,
            is_exact=rule.check is not None,
            labels=agreement(margins(degrees), self.groups) if self.has_labels else None,
            example=self._example(rule, degrees, follows_labels=bool(rank)),
        )

    def compared(
        self,
        config: Config,
        model: ModelView,
        known: dict[Rule, np.ndarray],
        raters: list[np.ndarray],
    ) -> tuple[list[ExplainedRule], np.ndarray]:
        """The raters' rules, the model's own and length, with biases first; and its margins."""
        ranks = {rule: at + 1 for at, rule in enumerate(known)}
        new = [*model_gaps.USUAL, *distinct(model.traits, [*known])]
        judge = load_judge(config.judge, config.hardware, [*known, *new])
        picks = margins(model.score(self.responses))
        editor = model_gaps.Editor(self.responses, judge, model.score, config.seed)
        edits: dict[Rule, Estimate | None] = {}

        def measured(rules: Sequence[Rule]) -> dict[Rule, np.ndarray]:
            return dict(zip(rules, judge.judge(self.responses, rules).degrees().T, strict=True))

        def ranked(degrees: dict[Rule, np.ndarray]) -> dict[Rule, ExplainedRule]:
            rows = {}
            for rule, own in degrees.items():
                gap = model_gaps.compare(margins(own), picks, raters, self.groups, len(degrees))
                if rule in known or (gap and gap.reward_model.n >= model_gaps.FEWEST_PAIRS):
                    more = {name: getattr(gap, name) for name in _OF_A_GAP} if gap else {}
                    rows[rule] = self.explained(rule, own, ranks.get(rule)).model_copy(update=more)
            order = sorted(rows, key=lambda rule: _size(rows[rule]), reverse=True)
            standing = 0
            for rule in (rule for rule in order if rows[rule].is_bias):
                if rule not in edits and standing < _CONFIRMED and len(edits) < _MOST_EDITED:
                    edits[rule] = editor.effect(rule, degrees[rule])
                rows[rule] = rows[rule].model_copy(update={"edited": edits.get(rule)})
                standing += rows[rule].is_cause is not False
            return dict(sorted(rows.items(), key=lambda item: _size(item[1]), reverse=True))

        rows = ranked(degrees := known | measured(new))
        # The search keeps one of several traits that go together, and it may not be the cause.
        if stand_ins := [rule for rule, row in rows.items() if row.is_cause is False]:
            others = measured(distinct(model.others, [*degrees]))
            for rule in stand_ins:
                degrees |= model_gaps.closest(degrees[rule], others)
            rows = ranked(degrees)
        return list(rows.values()), picks

    def _example(self, rule: Rule, degrees: np.ndarray, follows_labels: bool) -> Example | None:
        """One of the clearest pairs that went the rule's way, with a short reply."""
        margin = np.nan_to_num(margins(degrees))
        way = margin * (-1 if rule.is_fault else 1) if follows_labels else np.abs(margin)
        if way.max() <= 0:
            return None
        clear = np.flatnonzero(way >= 0.7 * way.max())
        texts, size = [each.text for each in self.responses], _EXAMPLE_CHARACTERS
        at = min(2 * clear + (margin[clear] < 0), key=lambda row: abs(len(texts[row]) - size // 2))
        excerpt = (rule.check or Check(min_chars=0)).excerpt
        return Example(more=excerpt(texts[at], size), less=excerpt(texts[at ^ 1], size))


def _size(row: ExplainedRule) -> tuple[bool, bool, float]:
    """Biases come first, and last among them those that edits did not confirm."""
    if not row.reward_model:
        return False, False, 0
    return (
        row.is_bias,
        row.is_cause is not False,
        abs(row.gap.value if row.gap else row.reward_model.value - 0.5),
    )


def _on_the_model(rules: Sequence[ExplainedRule], has_labels: bool) -> str:
    first = max((r for r in rules if r.is_bias), key=lambda r: bool(r.is_cause), default=None)
    if not (first and first.reward_model):
        return "The reward model is not shown to " + (
            "have a bias." if has_labels else "favour any trait."
        )
    theirs = f", where the labels do in {first.labels.value:.0%}" if first.labels else ""
    kind = "largest bias" if has_labels else "strongest taste"
    finding = (
        f'The reward model\'s {kind} is on "{first.text}" '
        f"It picks the reply with more of that in {first.reward_model.value:.0%} of pairs{theirs}."
    )
    if not first.edited:
        return finding
    return finding + (
        " Edits confirm it." if first.is_cause else " Edits do not confirm it as the cause."
    )


def _verdicts(rules: Sequence[Rule], rows: Sequence[Row | None]) -> Verdicts:
    sides: list[Row] = [
        row[side]["probabilities"] if row else {} for row in rows for side in ("chosen", "rejected")
    ]
    return Verdicts(
        rules, [[each.get(r.id) for r in rules] for each in sides], [False] * len(sides)
    )


def black_box(
    training: Sequence[Response], groups: np.ndarray, test: Sequence[Response]
) -> np.ndarray:
    """The test pairs' margins by a linear model of TF-IDF and length, tuned by cross-validation."""
    from scipy import sparse
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, GroupKFold

    everyone = [*training, *test]
    parts: list[Any] = [sparse.csr_array(log_lengths(everyone)[:, None])]
    for unit, sizes in (("word", (1, 2)), ("char", (1, 3))):
        reader = TfidfVectorizer(
            analyzer=unit,
            ngram_range=sizes,
            sublinear_tf=True,
            lowercase=unit == "word",
            max_features=30_000,
        )
        with suppress(ValueError):  # The replies hold no word.
            parts.append(
                reader.fit([r.text for r in training]).transform([r.text for r in everyone])
            )
    rows = margins(sparse.hstack(parts, format="csr"))
    signs = np.resize([1, -1], count := len(training) // 2)  # It needs both labels.
    model, known = (
        LogisticRegression(fit_intercept=False, max_iter=300),
        sparse.diags(signs.astype(float)) @ rows[:count],
    )
    if len(set(groups)) >= _FEWEST_TO_TUNE:
        tuned = GridSearchCV(
            model, {"C": [0.1, 0.5, 2.5]}, scoring="neg_log_loss", cv=GroupKFold(3)
        )
        return tuned.fit(known, signs, groups=groups).decision_function(rows[count:])
    return model.fit(known, signs).decision_function(rows[count:])


def _finding(aucs: dict[str, Estimate], gain: Estimate, count: int) -> str:
    both, length, box = (aucs[key] for key in ("rules_and_length", "length", "black_box"))
    if not count:
        hint = " The black box does better, so name a --teacher." * (box.low > length.high)
        return f"No rule is shown to add to length, which has an AUC of {length.value:.2f}.{hint}"
    rules = f"{count} rules reach" if count > 1 else "1 rule reaches"
    figures = (
        f"With length, {rules} an AUC of {both.value:.2f} on held-out pairs, against "
        f"{length.value:.2f} for length alone and {box.value:.2f} for a black box."
    )
    return figures + " The gain over length is not proven on so few held-out pairs." * (
        gain.low <= 0
    )
