"""What a distilled judge's folder says about it, under `autorule` in its `config.json`."""

from collections.abc import Sequence
from typing import Literal

from autorule.core.errors import UsageError
from autorule.core.files import check_format
from autorule.core.models import Pretrained
from autorule.core.schema import Schema
from autorule.rules import Rule

FORMAT = 1
CONFIG_KEY = "autorule"


class Head(Schema):
    id: str
    text: str
    threshold: float  # Where it was trained to divide replies.


class Student(Schema):
    format: Literal[1] = 1
    heads: tuple[Head, ...]
    prompt_tokens: int
    reply_tokens: int
    base: str
    teacher: str | None = None
    labels: str | None = None  # A hash of the labelled conversations.
    prompts: tuple[str, ...] | None = None  # Hashes of its training prompts, from `data.groups`.

    @classmethod
    def of(cls, source: Pretrained) -> "Student | None":
        """None for any other kind of model. Loads no weights."""
        if (record := getattr(source.config(), CONFIG_KEY, None)) is None:
            return None
        check_format(record.get("format"), FORMAT, source.name)
        return cls.parse(record, source.name)

    def unknown(self, rules: Sequence[Rule]) -> list[Rule]:
        """A head knows one wording, whatever the rule's id."""
        known = {head.text for head in self.heads}
        return [rule for rule in rules if rule.check is None and rule.text not in known]

    def refuse_unknown(self, rules: Sequence[Rule], name: str) -> None:
        if not (unknown := self.unknown(rules)):
            return
        learnt = {head.id: f', which it learnt as "{head.text}"' for head in self.heads}
        lines = [f'  {rule.id}: "{rule.text}"{learnt.get(rule.id, "")}' for rule in unknown[:10]]
        fix = (
            "Run `autorule judge distill` on these rules, or name a judge for them with "
            "--set judge.fallback.model=MODEL or --set judge.fallback.url=URL."
        )
        problem = f"The distilled judge {name} does not know {len(unknown)} of the rules:"
        raise UsageError("\n".join([problem, *lines, fix]))

    def is_fitted_to(self, rules: Sequence[Rule]) -> bool:
        thresholds = {head.text: head.threshold for head in self.heads}
        return all(rule.check or thresholds.get(rule.text) == rule.passes_above for rule in rules)
