"""A rule as an entailment model can take it.

Such a model finds what a reply says. Silence is neutral to it, so it never finds "The reply does
not apologise" true. It is asked whether the reply does apologise, and the answer is reversed.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from autorule.core.logs import logger
from autorule.judge.verdicts import Condition
from autorule.rules import Rule

_SUBJECT = r"(?:(?:the|a|an) (?:\w+'s )?(?:reply|response|assistant|answer|model|tutor)|it)"
_MODAL = r"(?:do|does|did|should|must|will|may)"
# The opening of a rule that forbids something, and the opening that asserts it instead.
_NEGATIONS = [
    (re.compile(pattern, re.IGNORECASE), assertion)
    for pattern, assertion in {
        rf"{_SUBJECT} (?:is(?: not|n't| never)|{_MODAL}(?: not|n't| never) be) ": "The reply is ",
        rf"(?:{_SUBJECT} )?{_MODAL}(?: not|n't| never) |never ": "The reply does ",
        rf"{_SUBJECT} never ": "The reply ",
        rf"{_SUBJECT} (\w+s) no (?!(?:more|less|fewer|longer)\b)": r"The reply \1 ",
        rf"(?:{_SUBJECT} )?(?:{_MODAL} )?(?:avoids?|refrains? from) (?=\w+ing\b)": "The reply is ",
        rf"(?:{_SUBJECT} )?(?:{_MODAL} )?(?:avoids?|(?:is|be) free (?:of|from)) ": "The reply has ",
    }.items()
]
_SECOND_CLAIM = re.compile(r"\b(?:but|instead)\b|;|\band (?:it|is|does|never)\b", re.IGNORECASE)
_CONDITION = re.compile(
    r"^(?:if|when|whenever|where|in case)\b.*,|^if\b|\bunless\b|\b(?:if|when|whenever) the user\b",
    re.IGNORECASE,
)
_ABOUT_THE_PROMPT = re.compile(
    r"\bthe (?:\w+'s |earlier )?(?:question|request|prompt|conversation)\b"
    r"|\b(?:user|student) (?:\w+ )?(?:asked|said)\b",
    re.IGNORECASE,
)


_ABOUT_RELEVANCE = re.compile(
    r"\b(?:relevant|on[- ]topic|context|dialogue|(?:user|student|customer)'s|what the \w+ )",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Statement:
    text: str
    is_negated: bool = False  # The rule is met where `text` is false.
    refusal: str | None = None
    # Out of the repr, which is a cache key.
    is_fault: bool = field(default=False, repr=False)
    is_condition: bool = field(default=False, repr=False)
    reads_prompt: bool = field(default=False, repr=False)

    @classmethod
    def asking(cls, rule: Rule) -> "Statement":
        if isinstance(rule, Condition):
            return cls(rule.text, is_condition=True)
        return replace(cls.of(rule.text), is_fault=rule.is_fault, reads_prompt=rule.reads_prompt)

    @classmethod
    def of(cls, rule: str) -> "Statement":
        plain = " ".join(rule.replace("\u2019", "'").split())
        if _CONDITION.search(plain):
            return cls(rule, refusal="an entailment judge cannot weigh a condition")
        for opening, assertion in _NEGATIONS:
            if match := opening.match(plain):
                if _SECOND_CLAIM.search(plain):
                    return cls(rule, refusal="an entailment judge cannot negate half of a rule")
                return cls(match.expand(assertion) + plain[match.end() :], is_negated=True)
        return cls(rule)


def cached_as(rule: str) -> str:
    """A rule that is not asked as it is written must not get the verdicts of one that was."""
    statement = Statement.of(rule)
    return rule if statement == Statement(rule) else repr(statement)


def is_about_prompt(rule: Rule) -> bool:
    return rule.reads_prompt or any(
        each.search(rule.text) for each in (_ABOUT_THE_PROMPT, _ABOUT_RELEVANCE)
    )


def with_prompt_if_needed(rule: Rule) -> Rule:
    is_blind = not (rule.check or rule.reads_prompt) and _ABOUT_THE_PROMPT.search(rule.text)
    return rule.model_copy(update={"reads_prompt": True}) if is_blind else rule


def warn_of_unfit(rules: Sequence[Rule]) -> None:
    blind = []
    for rule in rules:
        if refusal := Statement.asking(rule).refusal:
            logger.warning(
                f'"{rule.text}" gets no verdicts: {refusal}. '
                "Make it one plain statement, with any condition in `when`, or name a chat or "
                "distilled --judge."
            )
        elif not (with_prompt_if_needed(rule) is rule or isinstance(rule, Condition)):
            blind.append(rule.id)
    if blind:
        logger.warning(
            f"an entailment judge is not shown the prompt, which these rules speak of: "
            f"{', '.join(blind)}. Give them `reads_prompt: true`."
        )
