"""Which rules apply to a conversation. The reply is never looked at, so it cannot matter."""

import re
from collections.abc import Iterable, Sequence

from autorule.core.chat import Message
from autorule.rules import Rule

_CONJUNCTION = re.compile(r"^(?:only )?(?:when(?:ever)?|if)\s+", re.IGNORECASE)


class Condition(Rule):
    """A rule's `when`, as a back end is asked it."""

    @classmethod
    def of(cls, statement: str) -> "Condition":
        return cls.model_validate(_CONJUNCTION.sub("", statement))


def conditions_of(rules: Iterable[Rule]) -> dict[str, Condition]:
    """Those that need a model, by their wording."""
    return {rule.when: Condition.of(rule.when) for rule in rules if isinstance(rule.when, str)}


def judged_rules(rules: Iterable[Rule]) -> list[Rule]:
    """Those that no exact check settles, as a model is asked them."""
    return [rule.unconditional for rule in rules if rule.check is None]


def questions_of(rules: Sequence[Rule]) -> list[Rule]:
    """All that a model is asked for these rules."""
    return [*judged_rules(rules), *conditions_of(rules).values()]


def last_user_message(prompt: Sequence[Message]) -> str:
    return next((each["content"] for each in reversed(prompt) if each["role"] == "user"), "")
