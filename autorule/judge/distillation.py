"""Distil a one-pass judge from labels, another judge or both, validate it, and write its card."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.special import expit

from autorule.core.config import Config, DistillConfig
from autorule.core.conversation import Response, as_scored
from autorule.core.errors import UsageError
from autorule.core.files import write_atomic
from autorule.core.hardware import Hardware
from autorule.core.logs import check_failures, logger
from autorule.core.models import Pretrained, context_length, outside_sharding, release_memory
from autorule.core.stats import Estimate, over_prompts
from autorule.core.tables import Row, Tabular, as_text, markdown_table
from autorule.data import groups
from autorule.judge import judge_identity, load_judge
from autorule.judge.agreement import Agreement, agreements, prompts_of
from autorule.judge.backends.distilled import Reader, Reading
from autorule.judge.backends.statements import is_about_prompt
from autorule.judge.encoder import Fitter, TrainingSet
from autorule.judge.labels import Labels
from autorule.judge.student import CONFIG_KEY, Head, Student
from autorule.judge.verdicts import log_odds, warn_of_constant_rules
from autorule.llm import dry_run
from autorule.rules import Rule, RuleSet

_ALL = "All rules"

FEWEST_ROWS = 20
_FEWEST_OF_A_CLASS = 2
_VALIDATE_ONE_IN = 8  # Prompts.
_SPECIAL_TOKENS = 8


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
class Distilled(Tabular):
    validations: list[Validation]
    readings: Sequence[Reading] = field(repr=False)
    path: Path

    def records(self) -> list[Row]:
        return [
            {"source": each.source, "rule": name, "same_verdict": same and asdict(same)}
            | (asdict(found) if found else {})
            for each in self.validations
            for name, (same, found) in each.by_rule.items()
        ]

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


@dataclass(frozen=True)
class Encoder:
    name: str
    layers: int | None  # The lowest ones. None keeps all.
    prompt_tokens: int
    reply_tokens: int

    @classmethod
    def chosen(cls, settings: DistillConfig, hardware: Hardware) -> "Encoder":
        usual = _ON_GPU if hardware.device == "cuda" else _ON_CPU
        if settings.base and settings.base != usual.name:
            usual = replace(usual, name=settings.base, layers=None)
        given = settings.model_dump(include={"layers", "prompt_tokens", "reply_tokens"})
        return replace(usual, **{key: value for key, value in given.items() if value is not None})


# docs/distillation.md gives the reasons.
_ON_CPU = Encoder("distilbert/distilroberta-base", 3, prompt_tokens=32, reply_tokens=320)
_ON_GPU = Encoder("answerdotai/ModernBERT-base", None, prompt_tokens=1024, reply_tokens=1024)


@dataclass(frozen=True)
class _Source:
    name: str
    responses: Sequence[Response]
    targets: np.ndarray  # Responses x rules. Met above a half; NaN where unknown.


def distil(
    config: Config,
    rule_set: RuleSet,
    labels: Labels | None,
    unlabelled: Sequence[Response],
    out: Path,
) -> Distilled:
    """`config.judge` labels `unlabelled`. `out` appears whole, or not at all."""
    rules = [rule for rule in rule_set.rules if rule.check is None]
    if not rules:
        raise UsageError("Every rule has an exact check, so there is no judge to distil.")
    hardware = config.hardware()
    if labels and not unlabelled:
        _require_both_classes(labels)
    if (rows := len(unlabelled) + len(labels.responses if labels else ())) < FEWEST_ROWS:
        raise UsageError(f"{rows} rows are too few to train on. Give at least {FEWEST_ROWS}.")
    encoder = Encoder.chosen(config.distill, hardware)
    thinking = config.reward.include_thinking
    teach = partial(_taught, config, as_scored(unlabelled, thinking), rules)
    if dry_run.current() and unlabelled:
        teach()
    dry_run.end()
    model, tokenizer, student = _untrained(encoder, rules, config.seed)  # Before any call is paid.

    sources = []
    if labels:
        columns = [labels.rules.index(rule) for rule in rules]
        sources.append(_Source("labels", labels.responses, labels.values[:, columns]))
        student = student.model_copy(update={"labels": labels.hash})
    responses = as_scored([*(labels.responses if labels else ()), *unlabelled], thinking)
    if len(set(prompts := prompts_of(responses, config.seed))) < 2:
        raise UsageError("All replies answer one prompt, so none can be held out. Add prompts.")
    if unlabelled:
        sources.append(teach())
        student = student.model_copy(update={"teacher": sources[-1].name})

    student = student.model_copy(update={"prompts": _prompt_keys(responses)}).grounded_in(responses)
    reader = Reader(tokenizer, student)
    readings = reader.read(responses)
    origin = np.repeat(np.arange(len(sources)), [len(each.responses) for each in sources])
    targets = np.vstack([each.targets for each in sources])
    is_held = _held_out(prompts, origin)
    is_label = (origin == 0) & bool(labels)
    examples = _training_set(readings, targets, is_label, np.flatnonzero(~is_held), rules)
    logger.info(f"Training {encoder.name} on {len(examples.readings)} replies, on {hardware}.")
    fitter = Fitter(model, reader, hardware, config.seed)
    fitter.fit(examples, config.distill)

    validations = []
    for number, source in enumerate(sources):
        if len(held := np.flatnonzero(is_held & (origin == number))):
            logits = fitter.outputs([readings[row] for row in held], "validate").cpu().numpy()
            logits += student.overlap_terms([responses[row] for row in held])
            validations.append(validate(source.name, rules, logits, targets[held], prompts[held]))
    with torch.no_grad():  # From here on, it divides replies at the rule file's own thresholds.
        thresholds = log_odds([rule.passes_above for rule in rules])
        model.classifier.bias += torch.from_numpy(thresholds).to(model.classifier.bias)
    result = Distilled(validations, readings, out)
    _save(model, tokenizer, student, result, out)
    return result


def _prompt_keys(responses: Sequence[Response]) -> tuple[str, ...]:
    """So that an audit can keep to other prompts."""
    keys = [groups.opening_keys(each.prompt) for each in responses]
    return tuple(sorted(set(groups.dialogues(keys))))


def _require_both_classes(labels: Labels) -> None:
    if problems := [text for r, text in labels.problems(_FEWEST_OF_A_CLASS).items() if not r.check]:
        fix = "Label more replies, add --input for a judge to label, or take those rules out."
        raise UsageError("\n  ".join([f"Cannot learn from {labels.name}:", *problems]) + f"\n{fix}")


def _untrained(encoder: Encoder, rules: Sequence[Rule], seed: int) -> tuple[Any, Any, Student]:
    source = Pretrained(encoder.name)
    shape, tokenizer = source.config(), source.tokenizer()
    options: dict[str, Any] = {"id2label": dict(enumerate(rule.id for rule in rules))}
    options["label2id"] = {rule.id: at for at, rule in enumerate(rules)}
    if encoder.layers and encoder.layers < shape.num_hidden_layers:
        options["num_hidden_layers"] = encoder.layers
        if kinds := getattr(shape, "layer_types", None):
            options["layer_types"] = kinds[: encoder.layers]
    torch.manual_seed(seed)
    with outside_sharding():
        model = source.token_classifier("float32", ignore_mismatched_sizes=True, **options)
    if not (isinstance(getattr(model, "classifier", None), torch.nn.Linear) and tokenizer.is_fast):
        raise UsageError(f"{encoder.name} is not an encoder. Give --base one, such as a RoBERTa.")
    room = context_length(shape, tokenizer) - _SPECIAL_TOKENS
    prompt_tokens = min(encoder.prompt_tokens, room // 2)
    student = Student(
        heads=tuple(
            Head(id=r.id, text=r.text, threshold=r.passes_above, is_about_prompt=is_about_prompt(r))
            for r in rules
        ),
        prompt_tokens=prompt_tokens,
        reply_tokens=min(encoder.reply_tokens, room - prompt_tokens),
        base=source.identity,
    )
    return model, tokenizer, student


def _taught(config: Config, responses: Sequence[Response], rules: Sequence[Rule]) -> _Source:
    """The teacher's probabilities, moved so that each rule's threshold lies at a half."""
    logger.info(f"The judge labels {len(responses)} replies.")
    rules = [rule.unconditional for rule in rules]
    judge = load_judge(config.judge, config.hardware, rules)
    verdicts = judge.judge_with_progress(responses, rules)
    del judge
    release_memory()
    check_failures(verdicts.failures, verdicts.passed.size, "verdicts are missing", "Fix that")
    warn_of_constant_rules(rules, verdicts.passed)
    odds = log_odds(verdicts.probabilities) - log_odds([rule.passes_above for rule in rules])
    return _Source(judge_identity(config.judge, config.hardware), responses, expit(odds))


def _held_out(prompts: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Some prompts of each source. A prompt that is held out is held out of every source."""
    held = [np.unique(prompts[origin == each])[1::_VALIDATE_ONE_IN] for each in set(origin)]
    return np.isin(prompts, np.concatenate(held))


def _training_set(
    readings: Sequence[Reading],
    targets: np.ndarray,
    is_label: np.ndarray,
    rows: np.ndarray,
    rules: Sequence[Rule],
) -> TrainingSet:
    """Labels weigh their two classes equally, and a teacher never outweighs them."""
    targets, is_label = targets[rows], is_label[rows, None]
    ones, zeros = is_label & (targets == 1), is_label & (targets == 0)
    taught, labelled = ~is_label & ~np.isnan(targets), (ones | zeros).sum(0)
    is_balanced = ones.any(0) & zeros.any(0)
    for rule in np.flatnonzero(~is_balanced & ~taught.any(0)).tolist():
        raise UsageError(
            f"Outside the held-out prompts, {rules[rule].id} has no verdicts, or one class only. "
            "Label more replies, or take that rule out."
        )
    weights = sum(side * labelled / 2 / side.sum(0).clip(1) for side in (ones, zeros))
    weights += taught * np.where(is_balanced, (labelled / taught.sum(0).clip(1)).clip(max=1), 1)
    return TrainingSet(
        [readings[row] for row in rows], np.nan_to_num(targets), weights, is_balanced
    )


def _save(model: Any, tokenizer: Any, student: Student, result: Distilled, out: Path) -> None:
    setattr(model.config, CONFIG_KEY, student.model_dump(mode="json"))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch, outside_sharding():
        draft = Path(scratch) / "judge"
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        write_atomic(draft / "README.md", model_card(student, result))
        draft.replace(out.resolve())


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
        f"intervals:\n\n{markdown_table(each.HEADER, each.table())}"
        for each in result.validations
    )
    return f"""---
library_name: transformers
base_model: {json.dumps(student.base.partition("@")[0])}
tags: [autorule]
---

# A distilled judge

It knows these rules, in these words, and no others. Give this folder to AutoRule as `--judge`.

{markdown_table(["Id", "Rule", "Passes above"], rules)}

## Agreement

{agreement}

## What it reads

The last {student.prompt_tokens} tokens of the prompt, and {student.reply_tokens} of the reply: a \
longer reply loses its middle, but is read in windows for a fault.
{result.cuts}

A rule's probability is the sigmoid of its label's mean logit, from the reply's first token on.
A rule about the prompt also gains by the words that the reply shares with it, which only AutoRule \
adds. For any other, and a conversation within those limits:

```python
from transformers import AutoModelForTokenClassification, AutoTokenizer

model = AutoModelForTokenClassification.from_pretrained(folder)
inputs = AutoTokenizer.from_pretrained(folder)(prompt, reply, return_tensors="pt")
logits = model(**inputs).logits[0, inputs.sequence_ids().index(1) :]
probabilities = dict(zip(model.config.id2label.values(), logits.mean(0).sigmoid().tolist()))
```
"""
