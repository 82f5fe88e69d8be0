"""Candidate rules that need no teacher: the bundled library's, and the phrases of the pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import add
from typing import Any, Self

import numpy as np
import regex
from scipy import sparse

from autorule.core import resources, words
from autorule.core.conversation import Messages, Response
from autorule.core.errors import UsageError
from autorule.core.files import check_format, digest, read_text
from autorule.core.schema import parse_yaml
from autorule.judge.verdicts import graded, log_odds
from autorule.rules import Rule
from autorule.rules.checks import Check, UndecidedError

FORMAT = 1
_ENDS = (0.02, 0.98)  # The quantiles between which a rule counts by degrees.
_PHRASE_WORDS, _MOST_PHRASES = 3, 10_000
_FEWEST_REPLIES, _LEAST_SHARE = 10, 0.005  # That hold a phrase.
_START = "^"
_DIGIT = regex.compile(r"\d")
_ENDINGS = frozenset({"s", "t", "m", "d", "ll", "re", "ve"})


@dataclass
class Candidate:
    rule: Rule
    wordings: Sequence[str] = ()  # Other ways to say it.
    # For each reply, the measure or the judge's probability. NaN where it is not known.
    raw: np.ndarray = field(default_factory=lambda: np.empty(0))
    is_fixed: bool = False  # `raw` already holds its degrees.
    judged: int = 0  # The pairs, from the first on, that a judge has read for it.
    estimated: np.ndarray | None = None  # Its degree in the replies that no judge was asked about.

    def worded(self, text: str) -> "Candidate":
        """A rule of the user's or the teacher's keeps its id."""
        kept = self.rule.changed(*["id"] * (self.rule.source in ("library", "pairs")))
        return Candidate(Rule.model_validate({**kept, "text": text}))

    def scaled(self) -> Rule:
        """With a range that spreads the replies from 0 to 1. It never looks at a label."""
        rule, known = self.rule, self.raw[~np.isnan(self.raw)]
        if (
            rule.is_pinned
            or self.is_fixed
            or np.isin(known, (0, 1)).all()
            or (rule.check and not rule.check.measure)
        ):
            return rule
        values = known if rule.check else log_odds(known)
        low, high = (float(f"{each:.3g}") for each in np.quantile(values, _ENDS))
        high = high if high > low else float(f"{values.max():.3g}")
        if high <= low:
            return rule
        if not rule.check:
            return rule.model_copy(update={"scale": (low, high), "threshold": None})
        check = rule.check.model_copy(update={"low": low, "high": high})
        return rule.model_copy(update={"check": check})

    def degrees(self) -> np.ndarray:
        rule = self.scaled()
        if rule.check and rule.check.measure and not self.is_fixed:
            found = np.interp(self.raw, (rule.check.low, rule.check.high), (0, 1))
            return abs(rule.check.negate - found)
        found = graded(self.raw, rule.scale)
        return found if self.estimated is None else np.where(np.isnan(found), self.estimated, found)

    def spread(self) -> float:
        """Of its margins, where they were measured and not estimated."""
        return float(np.sqrt(np.mean(self.margins()[: self.judged or None] ** 2)))

    def margins(self) -> np.ndarray:
        degrees = self.degrees()
        return np.nan_to_num(degrees[0::2] - degrees[1::2])


@dataclass(frozen=True)
class Library:
    exact: list[Rule]
    traits: list[Candidate]
    hash: str

    @classmethod
    def load(cls) -> Self:
        text = read_text(file := resources.resolve("library.yaml", "rules"))
        values = parse_yaml(text, str(file))
        try:
            check_format(values["format"], FORMAT, file)
            exact = [
                _rule(text, check={"measure": name}) for name, text in values["measures"].items()
            ]
            exact += [rule for each in values["patterns"] for rule in _of_pattern(each)]
            traits = [
                Candidate(
                    _rule(_about(first), reads_prompt=key != "traits"), [*map(_about, others)]
                )
                for key in ("traits", "traits_of_the_exchange")
                for first, *others in values[key]
            ]
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise UsageError(
                f"{file} is not a library of rules ({error!r}). Mend or rename it."
            ) from None
        return cls(exact, traits, digest(text))


def _about(predicate: str) -> str:
    return f"The reply {predicate}."


def _rule(text: str, source: str = "library", **fields: Any) -> Rule:
    return Rule.parse({"text": text, "source": source, **fields}, "the library")


def _of_pattern(entry: dict[str, Any]) -> list[Rule]:
    pattern = entry.get("regex") or rf"\b(?:{'|'.join(entry['words'])})\b"
    check = {"regex": pattern, "ignore_case": not entry.get("cased")}
    forms = {"has": check, "often": {**check, "measure": "rate"}}
    return [_rule(_about(entry[key]), check=each) for key, each in forms.items() if key in entry]


def measured(rules: Sequence[Rule], responses: Sequence[Response]) -> np.ndarray:
    """Replies x exact rules, each measure on its own scale. Replies recur, and are read once."""
    checks = [rule.check for rule in rules if rule.check]
    known: dict[tuple[str, str], list[float]] = {}
    rows = []
    for each in responses:
        prompt = each.context
        if (key := (each.text, repr(prompt))) not in known:
            known[key] = [_measured(check, each.text, prompt) for check in checks]
        rows.append(known[key])
    return np.array(rows).reshape(len(responses), len(checks))


def _measured(check: Check, text: str, prompt: Messages) -> float:
    try:
        return check.measured(text, prompt) if check.measure else check.degree(text, prompt)
    except (UndecidedError, TimeoutError):
        return np.nan


@dataclass(frozen=True)
class Phrases:
    """Runs of up to three words that many replies hold. No label has a say in which."""

    names: Sequence[str]
    held: Any  # Replies x phrases, sparse.

    @classmethod
    def of(cls, responses: Sequence[Response]) -> Self:
        from sklearn.feature_extraction.text import CountVectorizer

        texts, rows = np.unique(np.array([r.text for r in responses], object), return_inverse=True)
        fewest = max(_FEWEST_REPLIES, int(_LEAST_SHARE * len(texts)))
        counter = CountVectorizer(
            analyzer=runs_of_words, binary=True, min_df=fewest, max_features=_MOST_PHRASES
        )
        try:
            held = sparse.csr_array(counter.fit_transform(texts), dtype=float)
        except ValueError:  # No phrase is that common.
            return cls([], sparse.csr_array((len(responses), 0)))
        return cls(counter.get_feature_names_out().tolist(), held[rows])

    @property
    def margins(self) -> Any:
        return self.held[0::2] - self.held[1::2]

    def rule(self, at: int) -> Rule:
        found = self.names[at].split()
        verb, pattern = "says", "" if words.is_character(found[0]) else r"\b"
        if found[0] == _START:
            verb, pattern, found = "begins with", r"\A\W*", found[1:]
        is_unspaced = any(map(words.is_character, found))
        pattern += (r"\W*" if is_unspaced else r"\W+").join(map(regex.escape, found))
        check = {
            "regex": pattern + r"\b" * (not words.is_character(found[-1])),
            "ignore_case": True,
        }
        gaps = ("'" if each in _ENDINGS else "" if is_unspaced else " " for each in found)
        said = "".join(map(add, gaps, found)).strip()
        return _rule(f'The reply {verb} "{said}".', "pairs", check=check)


def runs_of_words(text: str) -> list[str]:
    found = [_START, *words.words(text)]
    runs = (
        found[at : at + n] for n in range(1, _PHRASE_WORDS + 1) for at in range(len(found) - n + 1)
    )
    # What follows an apostrophe is no word to begin with, and a number belongs to its problem.
    phrases = (" ".join(run) for run in runs if run != [_START] and run[0] not in _ENDINGS)
    return [each for each in phrases if not _DIGIT.search(each)]
