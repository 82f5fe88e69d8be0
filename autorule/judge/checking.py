"""Measure a judge against labels or in another prompt layout, and fit its thresholds."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from autorule.core import stats
from autorule.core.config import Config, JudgeConfig
from autorule.core.conversation import Response, as_scored
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import digest
from autorule.core.hardware import Detect
from autorule.core.logs import check_failures, logger
from autorule.core.models import release_memory
from autorule.core.tables import Row, Tabular
from autorule.data import groups
from autorule.judge import agreement
from autorule.judge.agreement import FOLDS, Agreement
from autorule.judge.labels import Labels
from autorule.judge.loading import judge_identity, judge_settings, load_judge, student_of
from autorule.judge.student import Student
from autorule.judge.verdicts import Verdicts, judged_rules, log_odds, warn_of_constant_rules
from autorule.llm import dry_run
from autorule.rules import Rule, RuleSet

Advice = Literal["trust it", "calibrate it", "change the judge", "label more"]

TRUSTED = 0.75  # Balanced accuracy.
_FEWEST_TO_ADVISE = 5  # Of each class.
FEWEST_TO_CALIBRATE = 3
_DISAGREEMENTS = 3

_LAYOUTS = ("conversation_first", "rule_first")


@dataclass(frozen=True)
class Disagreement:
    place: str
    response: Response
    label: int
    probability: float


@dataclass(frozen=True)
class RuleCheck:
    rule: Rule
    agreement: Agreement | None  # None where the judge failed on a whole class.
    calibrated: Agreement | None  # At fitted thresholds, by cross-validation.
    threshold: float | None  # Fitted to all the labels.
    label_rate: float
    pass_rate: float | None
    missing: int
    advice: Advice
    disagreements: list[Disagreement]  # The judge's surest mistakes first.


@dataclass(frozen=True)
class JudgeCheck(Tabular):
    judge: str
    mean: Agreement
    calibrated: Agreement
    rules: list[RuleCheck]
    seconds_per_reply: float
    verdicts: Verdicts

    def as_json(self) -> Row:
        rules = {
            each.rule.id: {
                **_numbers(each.agreement),
                "seconds_per_reply": self.seconds_per_reply / len(self.rules),
                "verdict": each.advice,
                "pass_rate": each.pass_rate,
                "label_rate": each.label_rate,
                "missing": each.missing,
                "disagreements": [
                    {
                        **asdict(wrong),
                        "prompt": wrong.response.prompt,
                        "response": wrong.response.text,
                    }
                    for wrong in each.disagreements
                ],
            }
            for each in self.rules
        }
        return {
            "judge": self.judge,
            **_numbers(self.mean),
            "seconds_per_reply": self.seconds_per_reply,
            "shortened": sum(self.verdicts.shortened),
            "rules": rules,
        }

    def records(self) -> list[Row]:
        return [{"id": id_, **row} for id_, row in self.as_json()["rules"].items()]


def _numbers(found: Agreement | None) -> Row:
    if found is None:
        return {**dict.fromkeys(["auc", "balanced_accuracy", "kappa"]), "intervals": None, "n": 0}
    return {
        **{name: each.value for name, each in vars(found).items()},
        "intervals": {name: [each.low, each.high] for name, each in vars(found).items()},
        "n": found.auc.n,
    }


def measure(config: Config, labels: Labels, *, is_timed: bool = True) -> JudgeCheck:
    """A timed check pays for every verdict again, since a cached one takes no time."""
    # A label says whether a statement is true, whether or not its rule applies.
    rules, truth = [rule.unconditional for rule in labels.rules], labels.values
    judge = load_judge(config.judge, config.hardware, rules)
    if judge.back_end and (student := student_of(config.judge)) and _has_seen(student, labels):
        logger.warning(
            f"{config.judge.model} was trained on prompts of {labels.name}, so these figures "
            "flatter it. Use labels from other prompts, or read its README.md."
        )
    if labels.are_hardest:
        logger.info(
            "The report picked these as the judge's least certain verdicts, so it will look worse "
            "than it is. For a fair figure, mark some in random order."
        )
    responses = as_scored(labels.responses, config.reward.include_thinking)
    start = time.perf_counter()
    verdicts = replace(judge, reads_cache=not is_timed).judge_with_progress(responses, rules)
    seconds = (time.perf_counter() - start) / len(responses)
    check_failures(verdicts.failures, truth.size, "verdicts are missing", "Fix that", limit=1)
    warn_of_constant_rules(rules, verdicts.passed)

    scores, prompts = verdicts.probabilities, agreement.prompts_of(responses, config.seed)
    refitted = [
        agreement.cross_validated(score, label, prompts, rule.passes_above)
        for rule, score, label in zip(rules, scores.T, truth.T, strict=True)
    ]
    now, mean = agreement.agreements(scores, verdicts.passed, truth, prompts)
    after, calibrated = agreement.agreements(scores, np.transpose(refitted), truth, prompts)
    if not (mean and calibrated):
        raise AutoRuleError("Too few verdicts came back. Fix the failure above, and try again.")
    checks = [_of_rule(at, labels, verdicts, now[at], after[at]) for at in range(len(rules))]
    name = judge_identity(config.judge, config.hardware) if judge.back_end else "exact checks"
    return JudgeCheck(name, mean, calibrated, checks, seconds, verdicts)


def _has_seen(student: Student, labels: Labels) -> bool:
    keys = {key for each in labels.responses for key in groups.opening_keys(each.prompt)}
    return student.labels == labels.hash or not keys.isdisjoint(student.prompts or ())


def _of_rule(
    at: int, labels: Labels, verdicts: Verdicts, now: Agreement | None, after: Agreement | None
) -> RuleCheck:
    rule, truth = labels.rules[at], labels.values[:, at]
    scores, passed = verdicts.probabilities[:, at], verdicts.passed[:, at]
    sureness = abs(log_odds(scores) - log_odds([rule.passes_above]))
    wrong = sorted(np.flatnonzero(passed == 1 - truth), key=lambda row: -sureness[row])
    return RuleCheck(
        rule,
        now,
        after,
        threshold=agreement.best_threshold(scores, truth),
        label_rate=float(np.nanmean(truth)),
        pass_rate=float(np.nanmean(passed)) if now else None,
        missing=int(np.isnan(passed).sum()),
        advice=_advice(truth, now, after, labels.are_hardest),
        disagreements=[
            Disagreement(labels.places[row], labels.responses[row], int(truth[row]), scores[row])
            for row in wrong[:_DISAGREEMENTS]
        ],
    )


def _advice(
    truth: np.ndarray, now: Agreement | None, after: Agreement | None, are_hardest: bool
) -> Advice:
    """A judge is condemned only beyond doubt. On its hardest cases, any judge is near chance."""
    if not (now and after):
        return "change the judge"
    if min((truth == 0).sum(), (truth == 1).sum()) < _FEWEST_TO_ADVISE:
        return "label more"
    if now.balanced_accuracy.value >= TRUSTED:
        return "trust it"
    if after.balanced_accuracy.value >= TRUSTED:
        return "calibrate it"
    best = max(now.balanced_accuracy.high, after.balanced_accuracy.high)
    return "change the judge" if best < TRUSTED and not are_hardest else "label more"


def calibrate(config: Config, parent: RuleSet, labels: Labels) -> tuple[RuleSet, JudgeCheck]:
    """A rule takes its fitted threshold only where cross-validation shows a gain."""
    labels = labels.measurable(FEWEST_TO_CALIBRATE)
    if len(set(agreement.prompts_of(labels.responses))) < FOLDS:
        raise UsageError(
            f"{labels.name} has too few prompts to cross-validate. Label at least {FOLDS}."
        )
    check = measure(config, labels, is_timed=False)
    fitted = {
        each.rule.id: {
            "threshold": each.threshold,
            "pass_rate": _pass_rate(scores, each.threshold),
        }
        for each, scores in zip(check.rules, check.verdicts.probabilities.T, strict=True)
        if each.threshold and _gains(each)
    }
    selection = parent.selection and parent.selection.model_copy(
        update={"judge": check.judge, "judge_settings": digest(judge_settings(config.judge))}
    )
    note = f"Thresholds fitted for {check.judge} on {len(labels.responses)} labelled replies."
    notes = [each for each in (parent.provenance.note, note) if each]
    child = {
        "version": parent.version + 1,
        "parent": parent.hash,
        "selection": selection,
        "provenance": parent.provenance.model_copy(update={"note": " ".join(notes)}),
        "rules": tuple(rule.model_copy(update=fitted.get(rule.id)) for rule in parent.rules),
    }
    return parent.model_copy(update=child), check


def _gains(check: RuleCheck) -> bool:
    now, after = check.agreement, check.calibrated
    return bool(now and after and after.balanced_accuracy.value > now.balanced_accuracy.value)


def _pass_rate(scores: np.ndarray, threshold: float) -> float:
    return round(float(np.mean(scores[~np.isnan(scores)] > threshold)), 3)


def compare_layouts(
    settings: JudgeConfig, hardware: Detect, responses: Sequence[Response], rules: Sequence[Rule]
) -> dict[str, Any]:
    """Intervals are over responses, since one response's verdicts are not independent."""
    rules = _judged(rules)
    fast, paper = (
        _judge(settings.model_copy(update={"layout": layout}), hardware, responses, rules)
        for layout in _LAYOUTS
    )
    both = ~np.isnan(fast.probabilities + paper.probabilities)
    if not both.any():
        raise AutoRuleError(
            "No verdict came back in both layouts. Run `autorule score` to see why."
        )

    def over_responses(cells: np.ndarray) -> dict[str, float]:
        return asdict(
            stats.mean([row[ok].mean() for row, ok in zip(cells, both, strict=True) if ok.any()])
        )

    probabilities = np.array([fast.probabilities[both], paper.probabilities[both]])
    varies = probabilities.std(axis=1).all()
    return {
        "judge": judge_identity(settings, hardware),
        "verdicts": int(both.sum()),
        "missing": int((~both).sum()),
        "agreement": over_responses(fast.passed == paper.passed),
        "probability_gap": over_responses(np.abs(fast.probabilities - paper.probabilities)),
        "correlation": float(np.corrcoef(probabilities)[0, 1]) if varies else None,
        # Two layouts that always say Yes agree perfectly, so these belong beside the agreement.
        "pass_rates": {
            layout: float(verdicts.passed[both].mean())
            for layout, verdicts in zip(_LAYOUTS, (fast, paper), strict=True)
        },
    }


def _judged(rules: Sequence[Rule]) -> list[Rule]:
    if not (judged := judged_rules(rules)):
        raise UsageError("Every rule has an exact check, so no layout is used. Give other --rules.")
    return judged


def _judge(
    settings: JudgeConfig, hardware: Detect, responses: Sequence[Response], rules: list[Rule]
) -> Verdicts:
    release_memory()
    judge = load_judge(settings, hardware, rules)
    if not judge.is_generative:
        raise UsageError("An entailment judge has no layout. Name a chat model with --judge.")
    with dry_run.step(settings.layout):
        return judge.judge_with_progress(responses, rules)
