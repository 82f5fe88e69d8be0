"""Distil a one-pass judge from labels, from another judge's probabilities, or from both."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from autorule.core.chat import Response, as_scored
from autorule.core.config import Config, DistillConfig
from autorule.core.errors import UsageError
from autorule.core.files import write_atomic
from autorule.core.hardware import Hardware
from autorule.core.logs import check_failures, logger
from autorule.core.models import Pretrained, context_length, outside_sharding, release_memory
from autorule.judge import judge_identity, load_judge
from autorule.judge.agreement import log_odds, prompts_of
from autorule.judge.backends.distilled import Reader, Reading
from autorule.judge.conditions import judged_rules
from autorule.judge.forecast import JudgeForecast
from autorule.judge.labels import Labels
from autorule.judge.student import CONFIG_KEY, Head, Student
from autorule.judge.verdicts import warn_of_constant_rules
from autorule.llm.forecast import Forecast
from autorule.reward.reward import named_rules
from autorule.rules import Rule
from autorule.training.encoder import Fitter, Lessons
from autorule.training.judge_card import Distilled, model_card, validate

FEWEST_ROWS = 20
_FEWEST_OF_A_CLASS = 2
_VALIDATE_ONE_IN = 8  # Prompts.
_SPECIAL_TOKENS = 8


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


def distil(config: Config, unlabelled: Sequence[Response], out: Path) -> Distilled:
    """`config.judge` labels `unlabelled`. `out` appears whole, or not at all."""
    rules = [rule for rule in named_rules(config).rules if rule.check is None]
    if not rules:
        raise UsageError("Every rule has an exact check, so there is no judge to distil.")
    hardware = config.hardware()
    labels = read_labels(config, has_teacher=bool(unlabelled))
    if (rows := len(unlabelled) + len(labels.responses if labels else ())) < FEWEST_ROWS:
        raise UsageError(f"{rows} rows are too few to train on. Give at least {FEWEST_ROWS}.")
    encoder = Encoder.chosen(config.distill, hardware)
    model, tokenizer, student = _untrained(encoder, rules, config.seed)  # Before any call is paid.

    sources = []
    if labels:
        columns = [labels.rules.index(rule) for rule in rules]
        sources.append(_Source("labels", labels.responses, labels.values[:, columns]))
        student = student.model_copy(update={"labels": labels.hash})
    thinking = config.reward.include_thinking
    responses = as_scored([*(labels.responses if labels else ()), *unlabelled], thinking)
    if len(set(prompts := prompts_of(responses, config.seed))) < 2:
        raise UsageError("All replies answer one prompt, so none can be held out. Add prompts.")
    if unlabelled:
        sources.append(_taught(config, as_scored(unlabelled, thinking), rules))
        student = student.model_copy(update={"teacher": sources[-1].name})

    reader = Reader(tokenizer, student)
    readings = [reader.read(each) for each in responses]
    origin = np.repeat(np.arange(len(sources)), [len(each.responses) for each in sources])
    targets = np.vstack([each.targets for each in sources])
    is_held = _held_out(prompts, origin)
    is_label = (origin == 0) & bool(labels)
    lessons = _lessons(readings, targets, is_label, np.flatnonzero(~is_held), rules)
    logger.info(f"Training {encoder.name} on {len(lessons.readings)} replies, on {hardware}.")
    fitter = Fitter(model, reader, hardware, config.seed)
    fitter.fit(lessons, config.distill)

    validations = []
    for number, source in enumerate(sources):
        if len(held := np.flatnonzero(is_held & (origin == number))):
            logits = fitter.outputs([readings[row] for row in held], "validate").cpu().numpy()
            validations.append(validate(source.name, rules, logits, targets[held], prompts[held]))
    with torch.no_grad():  # From here on, it divides replies at the rule file's own thresholds.
        thresholds = log_odds([rule.passes_above for rule in rules])
        model.classifier.bias += torch.from_numpy(thresholds).to(model.classifier.bias)
    result = Distilled(validations, readings)
    _save(model, tokenizer, student, result, out)
    return result


def foresee(config: Config, unlabelled: Sequence[Response]) -> Forecast:
    judge = JudgeForecast(config.judge, config.hardware, Forecast())
    rules = judged_rules(named_rules(config).rules)
    if unlabelled:
        judge.add("label", as_scored(unlabelled, config.reward.include_thinking), rules)
    return judge.forecast


def read_labels(config: Config, has_teacher: bool) -> Labels | None:
    if not config.distill.labels:
        return None
    labels = Labels.read(Path(config.distill.labels).expanduser(), named_rules(config))
    problems = [text for r, text in labels.problems(_FEWEST_OF_A_CLASS).items() if not r.check]
    if problems and not has_teacher:
        fix = "Label more replies, add --input for a judge to label, or take those rules out."
        raise UsageError("\n  ".join([f"Cannot learn from {labels.name}:", *problems]) + f"\n{fix}")
    return labels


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
        heads=tuple(Head(id=r.id, text=r.text, threshold=r.passes_above) for r in rules),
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


def _lessons(
    readings: Sequence[Reading],
    targets: np.ndarray,
    is_label: np.ndarray,
    rows: np.ndarray,
    rules: Sequence[Rule],
) -> Lessons:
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
    return Lessons([readings[row] for row in rows], np.nan_to_num(targets), weights, is_balanced)


def _save(model: Any, tokenizer: Any, student: Student, result: Distilled, out: Path) -> None:
    setattr(model.config, CONFIG_KEY, student.model_dump(mode="json"))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch, outside_sharding():
        draft = Path(scratch) / "judge"
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        write_atomic(draft / "README.md", model_card(student, result))
        draft.replace(out.resolve())
