"""What a distilled judge's folder says about it, under `autorule` in its `config.json`."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np

from autorule.core.conversation import Response
from autorule.core.errors import UsageError
from autorule.core.files import check_format
from autorule.core.models import Pretrained
from autorule.core.schema import Schema
from autorule.core.words import words
from autorule.rules import Rule

FORMAT = 1
CONFIG_KEY = "autorule"
_COMMON_SHARE = 0.15
_HEAVIEST_OVERLAP = 3  # More would drown what the encoder sees in the reply.


class Head(Schema):
    id: str
    text: str
    threshold: float  # Where it was trained to divide replies.
    is_about_prompt: bool = False


class Student(Schema):
    format: Literal[1] = 1
    heads: tuple[Head, ...]
    prompt_tokens: int
    reply_tokens: int
    base: str
    teacher: str | None = None
    labels: str | None = None  # A hash of the labelled conversations.
    prompts: tuple[str, ...] | None = None  # Hashes of its training prompts, from `data.groups`.

    # An encoder this small hardly compares its two texts. So a rule about the prompt also gains
    # log-odds by the share of the reply's uncommon words that are in the conversation.
    common_words: tuple[str, ...] = ()
    usual_overlap: float = 0
    overlap_weight: float = 0

    def overlap_terms(self, responses: Sequence[Response]) -> np.ndarray:
        """Responses x heads, to add to the logits."""
        is_about = [head.is_about_prompt for head in self.heads]
        if not (self.overlap_weight and any(is_about)):
            return np.zeros((len(responses), len(is_about)))
        shares = overlaps(responses, frozenset(self.common_words))
        return np.outer(self.overlap_weight * (shares - self.usual_overlap), is_about)

    def grounded_in(self, responses: Sequence[Response]) -> "Student":
        """Fitted to tell these replies under their own prompts from the same under others."""
        if not any(head.is_about_prompt for head in self.heads):
            return self

        from sklearn.linear_model import LogisticRegression

        texts = {_conversation(each) for each in responses}
        counts = Counter(word for text in texts for word in set(words(text)))
        common = frozenset(w for w, n in counts.items() if n > max(2, _COMMON_SHARE * len(texts)))
        others = np.random.default_rng(0).permutation(len(responses))
        moved = [responses[at].saying(r.text) for at, r in zip(others, responses, strict=True)]
        own, other = overlaps(responses, common), overlaps(moved, common)
        fit = LogisticRegression().fit(np.r_[own, other][:, None], np.repeat([1, 0], len(own)))
        weight = float(np.clip(fit.coef_[0, 0], 0, _HEAVIEST_OVERLAP))
        found = {"usual_overlap": float(own.mean()), "overlap_weight": weight}
        return self.model_copy(update={"common_words": tuple(sorted(common)), **found})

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


def overlaps(responses: Sequence[Response], common: frozenset[str]) -> np.ndarray:
    own = [set(words(each.text)) - common for each in responses]
    shared = [said & {*words(_conversation(r))} for said, r in zip(own, responses, strict=True)]
    # The root, since the first shared word says most.
    return np.sqrt([len(a) / max(1, len(b)) for a, b in zip(shared, own, strict=True)])


def _conversation(response: Response) -> str:
    return "\n".join(message["content"] for message in response.context)
