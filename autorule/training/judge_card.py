"""What a distilled judge scored on its validation split, and the model card that says so."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from autorule.core.markdown import as_text, table
from autorule.core.stats import Estimate, over_prompts
from autorule.judge.agreement import Agreement, agreements
from autorule.judge.backends.distilled import Reading
from autorule.judge.student import Student
from autorule.rules import Rule

_ALL = "All rules"


@dataclass(frozen=True)
class Validation:
    HEADER: ClassVar = ("Rule", "Same verdict", "AUC", "Balanced accuracy")

    source: str
    rows: int
    by_rule: dict[str, tuple[Estimate | None, Agreement | None]]

    @property
    def same(self) -> Estimate | None:
        return self.by_rule[_ALL][0]

    def table(self) -> list[list[str]]:
        """AUC and balanced accuracy need both classes."""
        return [
            [
                name,
                str(same or "-"),
                found.auc.as_decimal() if found else "-",
                found.balanced_accuracy.as_decimal() if found else "-",
            ]
            for name, (same, found) in self.by_rule.items()
        ]


@dataclass(frozen=True)
class Distilled:
    validations: list[Validation]
    readings: Sequence[Reading]

    @property
    def replies_cut(self) -> int:
        return sum(each.is_reply_cut for each in self.readings)

    @property
    def cuts(self) -> str:
        prompts = sum(each.is_prompt_cut for each in self.readings)
        return (
            f"Of {len(self.readings)} conversations, {prompts} lost the start of their prompt, "
            f"and {self.replies_cut} the middle of their reply."
        )


def validate(
    source: str, rules: Sequence[Rule], logits: np.ndarray, targets: np.ndarray, prompts: np.ndarray
) -> Validation:
    truth = np.where(np.isnan(targets), np.nan, targets > 0.5)
    same = 1 - abs(truth - (logits > 0))
    by_rule, mean = agreements(logits, (logits > 0).astype(float), truth, prompts)
    rows = {
        rule.id: (over_prompts(column, prompts), found)
        for rule, column, found in zip(rules, same.T, by_rule, strict=True)
    }
    rows[_ALL] = over_prompts(same.ravel(), prompts.repeat(len(rules))), mean
    return Validation(source.partition("@")[0], len(logits), rows)


def model_card(student: Student, result: Distilled) -> str:
    rules = [[head.id, head.text, str(head.threshold)] for head in student.heads]
    agreement = "\n\n".join(
        f"With {as_text(each.source)}, on {each.rows} replies to held-out prompts, with 95% "
        f"intervals:\n\n{table(each.HEADER, each.table())}"
        for each in result.validations
    )
    return f"""---
library_name: transformers
base_model: {json.dumps(student.base.partition("@")[0])}
tags: [autorule]
---

# A distilled judge

It knows these rules, in these words, and no others. Give this folder to AutoRule as `--judge`.

{table(["Id", "Rule", "Passes above"], rules)}

## Agreement

{agreement}

## What it reads

The last {student.prompt_tokens} tokens of the prompt, and {student.reply_tokens} of the reply: a \
longer reply loses its middle.
{result.cuts}

A rule's probability is the sigmoid of its label's mean logit, from the reply's first token on.
For a conversation within those limits:

```python
from transformers import AutoModelForTokenClassification, AutoTokenizer

model = AutoModelForTokenClassification.from_pretrained(folder)
inputs = AutoTokenizer.from_pretrained(folder)(prompt, reply, return_tensors="pt")
logits = model(**inputs).logits[0, inputs.sequence_ids().index(1) :]
probabilities = dict(zip(model.config.id2label.values(), logits.mean(0).sigmoid().tolist()))
```
"""
