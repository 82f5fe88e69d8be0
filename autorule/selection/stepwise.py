"""Forward stepwise selection of rules and thresholds, from verdicts that are already computed.

A rule must pass a test that allows for every rule and threshold tried. Were the labels noise,
swapping the sides of one prompt's pairs would change nothing. So the best score of all candidates
under random swaps shows how good luck alone can look (Westfall and Young's max-T).
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from autorule.core import stats
from autorule.core.config import SelectConfig
from autorule.reward.evidence import Evidence, agreement, correlations, margins
from autorule.rules.rule import DEFAULT_THRESHOLD, Rule
from autorule.rules.ruleset import DroppedRule

# Nearest to the default first, so that it wins a tie.
_THRESHOLDS = np.array(
    sorted([*(np.arange(1, 20) / 20), 0.02, 0.98, 0.99], key=lambda t: abs(t - DEFAULT_THRESHOLD))
)
_NEARLY_BEST = 0.25  # Scores this close, in standard deviations, count as tied.
_LAX_PASS_RATE = 0.75
_FEWEST_PAIRS = 20  # On fewer, luck alone makes rules look saturated or duplicated.
_SWAPS = 1999
_RIDGE = 1.0
_PROMISING = 0.65  # An agreement. A rule whose interval reaches it may yet be a good one.


@dataclass(frozen=True)
class Choice:
    kept: tuple[Rule, ...]  # Most useful first.
    dropped: tuple[DroppedRule, ...]


@dataclass(frozen=True)
class Scored:
    scores: np.ndarray  # Rules x thresholds, in standard deviations.
    p_among_all: np.ndarray  # For each rule's best threshold, among all rules and thresholds.
    p_alone: np.ndarray  # The same, among its own thresholds.


def choose(
    evidence: Evidence,
    settings: SelectConfig,
    seed: int,
    earlier: Choice | None = None,
    by_probability: bool = False,
) -> Choice:
    """Add rules one at a time, always the one that adds most to those before it.

    With `earlier`, its verdicts stand, and only the rules that it never saw are decided.
    """
    if earlier is None and not settings.strict and len(evidence.pairs) < _FEWEST_PAIRS:
        rules = sorted(evidence.verdicts.rules, key=lambda rule: not rule.is_pinned)
        room = max(settings.max_rules or len(rules), sum(rule.is_pinned for rule in rules))
        kept, rest = tuple(rules[:room]), rules[room:]
        return Choice(kept, tuple(dropped(r, "over budget", "it is listed later") for r in rest))
    # A rule that varies only around 0.99 is a constant to a reward of probabilities. Unless it must
    # prove itself, it could still take the place of a sharp one.
    thresholds = _THRESHOLDS[:1] if by_probability and not settings.strict else _THRESHOLDS
    search = _Search(evidence, settings, seed, earlier or Choice((), ()), thresholds)
    while (best := search.best_addition()) is not None:
        search.add(*best)
    return search.choice()


def with_fitted_weights(choice: Choice, evidence: Evidence) -> Choice:
    """Weights average 1, and a rule whose weight is 0 is dropped. A pinned one keeps its own."""
    fitted = fit_weights(np.nan_to_num(margins(evidence.verdicts.for_rules(choice.kept).merits)))
    fitted *= [not rule.is_pinned for rule in choice.kept]
    if not fitted.any():
        return choice
    weights = (fitted / fitted[fitted > 0].mean()).round(2).tolist()
    weighed = [
        (r, r.weight if r.is_pinned else w) for r, w in zip(choice.kept, weights, strict=True)
    ]
    idle = [dropped(rule, "redundant", "its fitted weight is 0") for rule, w in weighed if not w]
    kept = tuple(rule.model_copy(update={"weight": w}) for rule, w in weighed if w)
    return Choice(kept, (*choice.dropped, *idle))


class _Search:
    def __init__(
        self,
        evidence: Evidence,
        settings: SelectConfig,
        seed: int,
        earlier: Choice,
        thresholds: np.ndarray,
    ) -> None:
        self._rules, self._prompts = evidence.verdicts.rules, evidence.prompts
        self._settings, self._seed, self._earlier = settings, seed, earlier
        self._thresholds = thresholds
        probabilities = evidence.verdicts.probabilities[:, :, None]
        self._applies = evidence.verdicts.applies
        # From here on, to pass a fault is not to have it.
        is_good = (probabilities > thresholds) != np.array([[r.is_fault] for r in self._rules])
        self._passed = np.where(np.isnan(probabilities), np.nan, is_good)
        pinned = [at for at, rule in enumerate(self._rules) if rule.is_pinned]
        self._passed[:, pinned] = evidence.verdicts.merits[
            :, pinned, None
        ]  # At their own thresholds.
        known = np.maximum((~np.isnan(self._passed)).sum(axis=0), 1)
        self._rates = np.nansum(self._passed, axis=0) / known
        self._varies = np.maximum(self._rates, 1 - self._rates) < settings.max_saturation
        self._margins = np.nan_to_num(margins(self._passed)) * self._varies

        numbers = {rule.id: at for at, rule in enumerate(self._rules)}
        # Each kept rule's number, and that of its threshold.
        self._kept = {
            numbers[rule.id]: int(np.abs(thresholds - rule.passes_above).argmin())
            for rule in earlier.kept
        }
        self._kept |= dict.fromkeys(pinned, 0)
        decided = {numbers[rule.id] for rule in earlier.kept}
        decided |= {numbers[rule.id] for rule in earlier.dropped}
        self._open = sorted({*numbers.values()} - decided - {*pinned})
        self._is_refining = bool(decided)
        self._alone = self._test({})

    def best_addition(self) -> tuple[int, int] | None:
        if len(self._kept) >= (self._settings.max_rules or len(self._rules)):
            return None
        options = self._options()
        return max(options, key=options.__getitem__, default=None)

    def add(self, rule: int, threshold: int) -> None:
        self._kept[rule] = threshold
        self._open.remove(rule)

    def choice(self) -> Choice:
        kept = tuple(self._fitted(at, threshold) for at, threshold in self._kept.items())
        worthy = {rule for rule, _ in self._options()}
        left = [self._why_dropped(at, at in worthy) for at in self._open]
        return Choice(kept, (*self._earlier.dropped, *left))

    def _fitted(self, at: int, threshold: int) -> Rule:
        """A pinned rule keeps its threshold. A veto has no stand-in for a missing verdict."""
        rule, fitted = self._rules[at], {}
        if not rule.is_pinned:
            fitted["threshold"] = None if rule.check else float(self._thresholds[threshold])
            fitted["scale"] = None  # It may be another judge's.
        if rule.kind != "veto" and not np.isnan(self._passed[:, at, 0]).all():
            fitted["pass_rate"] = round(self._true_share(at, threshold), 3)
        return rule.model_copy(update=fitted)

    def _true_share(self, at: int, threshold: int) -> float:
        rate = float(self._rates[at, threshold])
        return 1 - rate if self._rules[at].is_fault else rate

    def _options(self) -> dict[tuple[int, int], float]:
        """The rules that may be added now, each with its threshold and its score."""
        test, level = self._test(self._kept), self._settings.significance
        options = {}
        for at in self._open:
            if not self._varies[at].any():
                continue
            threshold = self._threshold(at, test)
            if self._settings.strict or self._is_refining:
                proven_alone = self._alone.p_among_all[at] <= level
                worthy = (test.p_alone if proven_alone else test.p_among_all)[at] <= level
            else:
                worthy = not self._is_backwards(at, threshold)
            if self._is_refining:
                worthy &= self._accuracy({**self._kept, at: threshold}) > self._accuracy(self._kept)
            if worthy and self._closest_kept(at, threshold)[1] < self._settings.max_correlation:
                options[at, threshold] = float(test.scores[at, threshold])
        return options

    def _threshold(self, at: int, test: Scored) -> int:
        """The best one, unless luck could have made it so: then the nearest to the default."""
        usable = np.flatnonzero(self._varies[at])
        scores = test.scores[at, usable]
        if test.p_alone[at] <= self._settings.significance:
            return int(usable[scores >= scores.max() - _NEARLY_BEST][0])
        # A default that passes nearly all leaves little to learn. Then take the threshold that
        # tells the most pairs apart, among those that lean the right way.
        coverage = np.abs(self._margins[:, at, usable]).sum(axis=0) * (scores > 0)
        return int(usable[coverage.argmax() if self._rates[at, 0] > _LAX_PASS_RATE else 0])

    def _test(self, kept: dict[int, int]) -> Scored:
        columns = self._margins[:, list(kept), list(kept.values())]
        candidates = self._margins.copy()
        candidates[:, list(kept)] = 0
        return score_candidates(candidates, columns, self._prompts, self._seed)

    def _accuracy(self, kept: dict[int, int]) -> float:
        return stats.wins(self._margins[:, list(kept), list(kept.values())].sum(axis=1)).mean()

    def _is_backwards(self, at: int, threshold: int) -> bool:
        found = agreement(self._margins[:, at, threshold], self._prompts)
        return found is not None and found.high < 0.5

    def _closest_kept(self, at: int, threshold: int) -> tuple[str, float]:
        if not self._kept:
            return "", 0.0
        columns = self._passed[:, [at, *self._kept], [threshold, *self._kept.values()]]
        related = correlations(columns)[0, 1:]
        return self._rules[list(self._kept)[related.argmax()]].id, float(related.max())

    def _why_dropped(self, at: int, is_worthy: bool) -> DroppedRule:
        rule = self._rules[at]
        if not self._applies[:, at].any():
            return dropped(
                rule, "never applies", "its condition holds for no pair; pin it to keep it"
            )
        if np.isnan(self._passed[:, at, 0]).all():
            return dropped(rule, "unjudged", "the judge gave no verdict on it")
        if not (self._varies[at].any() or rule.check or self._true_share(at, 0) > 0.5):
            detail = "the judge finds it true of no reply; if it should, reword it or try another"
            return dropped(rule, "not seen", detail)
        if not self._varies[at].any():
            verb = "have it" if rule.is_fault else "pass it"
            detail = f"{self._true_share(at, 0):.0%} of replies {verb}; pin it to keep it"
            return dropped(rule, "saturated", detail)
        if is_worthy:
            return dropped(rule, "over budget", "the kept rules add more")
        threshold = self._threshold(at, self._alone)
        closest, correlation = self._closest_kept(at, threshold)
        p_value = self._alone.p_among_all[at]
        if correlation >= self._settings.max_correlation or p_value <= self._settings.significance:
            nearest = f"; it correlates at {correlation:z.2f} with {closest}" if closest else ""
            return dropped(rule, "redundant", f"it adds too little to the kept rules{nearest}")
        found = agreement(self._margins[:, at, threshold], self._prompts)
        detail = f"agreement {found} on {found.n} pairs" if found else "it never tells a pair apart"
        reason = "not proven" if found and found.high > _PROMISING else "no better than chance"
        return dropped(rule, reason, f"{detail}; corrected p = {p_value:.2f}")


def dropped(rule: Rule, reason: str, detail: str) -> DroppedRule:
    return DroppedRule(id=rule.id, text=rule.label, reason=reason, detail=detail)


def suggest_alpha(model_scores: np.ndarray, rule_means: np.ndarray) -> float | None:
    """The alpha at which both parts vary equally between replies to one prompt, as GRPO sees."""
    gaps = np.array([margins(model_scores), margins(rule_means)])
    model_spread, rule_spread = np.linalg.norm(gaps[:, ~np.isnan(gaps).any(axis=0)], axis=1)
    return float(f"{model_spread / rule_spread:.2g}") if rule_spread and model_spread else None


def score_candidates(
    margins: np.ndarray, kept: np.ndarray, prompts: np.ndarray, seed: int
) -> Scored:
    """Does each candidate add to the kept rules? A score test in a logistic model of the labels.

    `margins` is pairs x rules x thresholds, and `kept` is pairs x kept rules.
    """
    flat = margins.reshape(len(margins), -1)
    misses = expit(-kept @ fit_weights(kept))
    if kept.shape[1]:  # Leave only what the kept rules do not already say.
        root = np.sqrt(misses * (1 - misses))[:, None]
        flat = flat - kept @ np.linalg.lstsq(kept * root, flat * root, rcond=None)[0]
    by_prompt = np.zeros((prompts.max() + 1, flat.shape[1]))
    np.add.at(by_prompt, prompts, flat.round(9) * misses[:, None])
    by_prompt /= np.maximum(np.linalg.norm(by_prompt, axis=0), 1e-12)

    scores = by_prompt.sum(axis=0).reshape(margins.shape[1:])
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (_SWAPS, len(by_prompt)))
    lucky = (signs @ by_prompt).reshape(_SWAPS, *scores.shape).max(axis=2)

    def p_value(by_luck: np.ndarray) -> np.ndarray:
        return (1 + (by_luck >= scores.max(axis=1) - 1e-9).sum(axis=0)) / (1 + _SWAPS)

    return Scored(scores, p_value(lucky.max(axis=1, keepdims=True)), p_value(lucky))


def fit_weights(margins: np.ndarray) -> np.ndarray:
    """Non-negative logistic weights for pairs x rules, where the chosen reply always won."""
    if not (count := margins.shape[1]):
        return np.zeros(0)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = margins @ weights
        value = np.logaddexp(0, -logits).sum() + _RIDGE * weights @ weights / 2
        return value, _RIDGE * weights - expit(-logits) @ margins

    return minimize(loss, np.zeros(count), jac=True, bounds=[(0, None)] * count).x
