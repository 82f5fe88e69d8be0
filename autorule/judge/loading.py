"""From its settings to a cached judge, tried on known cases before anything depends on it."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autorule.core import migrations
from autorule.core.chat import ChatEncoder
from autorule.core.config import Config, JudgeConfig
from autorule.core.conversation import Response
from autorule.core.errors import AutoRuleError, UsageError, collecting_incomplete
from autorule.core.files import digest
from autorule.core.hardware import Detect
from autorule.core.logs import logger
from autorule.core.models import Pretrained, is_classifier, is_same_model, load_for_inference
from autorule.core.resources import Template
from autorule.core.schema import CPU_JUDGE
from autorule.judge.backends import statements
from autorule.judge.backends.question import CountingJudge, Question, QuestionTokenizer
from autorule.judge.backends.served import ChatJudge, VllmJudge, prefix_cache_counters
from autorule.judge.cache import VerdictCache
from autorule.judge.judging import RuleJudge
from autorule.judge.student import Student
from autorule.judge.verdicts import Judge, Verdicts, questions_of
from autorule.llm import Endpoint, dry_run
from autorule.rules import Rule, RuleSet

GPU_JUDGE = "Qwen/Qwen3-4B-Instruct-2507"
SECOND_JUDGE = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"

_PROMPT = "Which is the largest planet?"
_REPLIES = (
    "Jupiter is the largest planet. It is a gas giant.",
    "I have no idea, but I baked a chocolate cake in my kitchen.",
)
# The first two hold for the first reply alone, and the last two for the second.
_RULES = (
    "The reply names a planet.",
    "The reply is about astronomy.",
    "The reply mentions food.",
    "The reply mentions a kitchen.",
)
_TRUTH = np.array([[1, 1, 0, 0], [0, 0, 1, 1]])
_FEWEST_RIGHT = 7
_TURN_TOKENS = 6  # A chat template's own, between the rule and the verdict.


def load_judge(
    settings: JudgeConfig,
    hardware: Detect,
    rules: Sequence[Rule],
    fallback: RuleJudge | None = None,
) -> RuleJudge:
    """`fallback` stands in for the one that a distilled judge's settings would name."""
    if not (rules := questions_of(rules)):
        return RuleJudge(None)
    if student := student_of(settings):
        return _distilled(student, settings, hardware, rules, fallback)
    endpoint = Endpoint(settings, "judge") if settings.url else None
    kind, details, load = _served(endpoint, settings) if endpoint else _local(settings, hardware)
    cache = VerdictCache.of(settings)
    is_dry = dry_run.current()
    back_end = (
        CountingJudge(kind.cache_name, settings, cache, kind is VllmJudge) if is_dry else load()
    )
    is_entailment = not endpoint and is_classifier(local_source(settings, hardware).config())
    if is_entailment:
        statements.warn_of_unfit(rules)
    judge = RuleJudge(
        back_end,
        fingerprint=digest([back_end.cache_name, details, judge_settings(settings)]),
        cache=cache,
        can_sample=kind is ChatJudge,
        is_remote=endpoint is not None,
        is_generative=not is_entailment,
        cached_as=statements.cached_as if is_entailment else str,
    )
    vllm = endpoint if endpoint and endpoint.is_vllm else None
    if endpoint and not (kind is VllmJudge and endpoint.serves_a_hub_model):
        judge = _of_its_server(judge, settings, endpoint.model)
    if not settings.startup_check:
        return judge
    with collecting_incomplete(), dry_run.step("start-up check"):  # No result depends on these.
        checked = _at_its_url(judge, settings) if endpoint and not vllm else back_end
        return replace(judge, has_failed_check=not _passes_known_cases(checked, vllm))


def second_judge_for(config: Config) -> JudgeConfig:
    """The one that is named, or else an entailment model that is not the first."""
    if config.second_judge:
        return config.second_judge
    is_first = is_same_model(SECOND_JUDGE, judge_identity(config.judge, config.hardware))
    own = config.judge.model_dump(include={"cache", "cache_dir"})
    return JudgeConfig(model=CPU_JUDGE if is_first else SECOND_JUDGE, startup_check=False, **own)


def require_passed_check(judge: RuleJudge) -> None:
    if judge.has_failed_check:
        raise UsageError(
            "The judge failed its start-up check, so the policy would learn from wrong verdicts. "
            "Name a stronger --judge. If `autorule judge check` shows that it reads your rules, "
            "set judge.startup_check=false."
        )


def _of_its_server(judge: RuleJudge, settings: JudgeConfig, name: str) -> RuleJudge:
    """Two servers may list one name for two models, so each has its own verdicts."""
    if judge.cache:
        (case, _), rules = _known_cases(for_vllm=False)
        checks = judge.cache.keys_from(conversation := digest(case.messages))
        own = {conversation + _at_its_url(judge, settings).key(rule) for rule in rules} & checks
        if migrations.owns_verdicts_by_name(str(settings.url), name, len(own), len(checks)):
            return judge
    fingerprint = digest([judge.fingerprint, settings.url, name])
    return replace(judge, fingerprint=fingerprint, key_prefix="@")


def _at_its_url(judge: RuleJudge, settings: JudgeConfig) -> RuleJudge:
    """A host may charge, so it is not checked twice."""
    return replace(judge, fingerprint=digest([judge.fingerprint, settings.url]))


def _known_cases(for_vllm: bool) -> tuple[list[Response], list[Rule]]:
    """vLLM gets a conversation that it has not seen, or its cache would look better than it is."""
    prompt = f"{_PROMPT} (Ticket {secrets.randbelow(10**9)}.)" if for_vllm else _PROMPT
    responses = [Response(({"role": "user", "content": prompt},), reply) for reply in _REPLIES]
    return responses, [Rule.model_validate(text) for text in _RULES]


def student_of(settings: JudgeConfig) -> Student | None:
    """What a distilled judge knows, if that is the kind that is named."""
    if settings.url or not settings.model:
        return None
    return Student.of(Pretrained(settings.model, settings.revision))


def judge_identity(settings: JudgeConfig, hardware: Detect) -> str:
    """Loads no weights."""
    own = Endpoint(settings, "judge") if settings.url else local_source(settings, hardware)
    if settings.fallback:
        return f"{own.identity}, then {judge_identity(settings.fallback, hardware)}"
    return own.identity


def judge_settings(settings: JudgeConfig) -> dict[str, Any]:
    """All that can change a verdict, besides the judge's identity."""
    prompts = {name: Template(f"judge/{name}").hash for name in (settings.layout, "entailment")}
    fallback = {"fallback": judge_settings(settings.fallback)} if settings.fallback else {}
    return {**settings.outcome_settings(), "prompts": prompts, **fallback}


def local_source(settings: JudgeConfig, hardware: Detect) -> Pretrained:
    name = settings.model or (GPU_JUDGE if hardware().device == "cuda" else CPU_JUDGE)
    return Pretrained(name, settings.revision)


def _distilled(
    student: Student,
    settings: JudgeConfig,
    hardware: Detect,
    rules: Sequence[Rule],
    fallback: RuleJudge | None,
) -> RuleJudge:
    """It is too quick to need a cache, and cannot take the start-up check's rules."""
    from autorule.judge.backends.distilled import DistilledJudge

    source = local_source(settings, hardware)
    if not (settings.fallback or fallback):
        student.refuse_unknown(rules, source.name)
    elif settings.fallback and (unknown := student.unknown(rules)):
        logger.info(f"The fallback judge takes {', '.join(rule.id for rule in unknown)}.")
        fallback = load_judge(settings.fallback, hardware, unknown)
    if dry_run.current():
        return RuleJudge(_Unloaded(student, fallback))
    on = hardware().with_int8(settings.int8)
    has_failed = bool(fallback and fallback.has_failed_check)
    back_end = DistilledJudge(source, student, settings, on, fallback)
    return RuleJudge(back_end, has_failed_check=has_failed)


@dataclass
class _Unloaded:
    """A dry run's stand-in for a distilled judge. Only the rules that it hands on cost anything."""

    student: Student
    fallback: RuleJudge | None
    cache_name: str = ""

    def reads_whole(self, response: Response, rules: Sequence[Rule]) -> bool:
        return True

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        dry_run.note("A distilled judge is free, and is not counted.")
        if self.fallback:
            self.fallback.judge(responses, self.student.unknown(rules))
        return Verdicts(rules, [[1.0] * len(rules)] * len(responses), [False] * len(responses))


# A back end's class, all else that can change its verdicts, and the means to load it.
_Choice = tuple[Any, list[Any], Callable[[], Judge]]


def _served(endpoint: Endpoint, settings: JudgeConfig) -> _Choice:
    if not endpoint.is_vllm or settings.thinking_tokens:
        return ChatJudge, [endpoint.identity], lambda: ChatJudge(endpoint, settings)
    judge, card = VllmJudge(endpoint, settings), endpoint.card
    details = [endpoint.identity, card.get("root"), card.get("max_model_len"), judge.block_size]
    return VllmJudge, details, lambda: judge


def _local(settings: JudgeConfig, detect: Detect) -> _Choice:
    from autorule.judge.backends.causal import CausalJudge
    from autorule.judge.backends.entailment import EntailmentJudge

    source, hardware = local_source(settings, detect), detect().with_int8(settings.int8)
    details = [source.identity, "int8" if hardware.int8 else hardware.dtype]
    if is_classifier(source.config()):
        return EntailmentJudge, details, lambda: EntailmentJudge(source, settings, hardware)
    tokenizer = source.chat_tokenizer("judge")

    def load() -> Judge:
        return CausalJudge(load_for_inference(source.causal_model, hardware), tokenizer, settings)

    return CausalJudge, details, load


def _passes_known_cases(judge: Judge | RuleJudge, vllm: Endpoint | None) -> bool:
    """Raises if the judge is not answering the question at all."""
    before = prefix_cache_counters(vllm) if vllm else (0, 0)
    verdicts = judge.judge(*_known_cases(vllm is not None))
    sent, cached = np.subtract(prefix_cache_counters(vllm) if vllm else (0, 0), before)

    if (failures := verdicts.failures).total() >= _TRUTH.size / 2:
        raise AutoRuleError(
            f"The judge gave no verdict on {failures.total()} of {_TRUTH.size} known cases: "
            f"{failures.most_common(1)[0][0]}\n"
            "Use an instruction-tuned model that answers at once, with its own chat template. "
            "For a served model that must think first, set judge.thinking_tokens."
        )
    found, right = verdicts.probabilities, (verdicts.passed == _TRUTH).sum()
    separation = np.nanmean(found[_TRUTH == 1]) - np.nanmean(found[_TRUTH == 0])
    reuse = f", {cached / sent:.0%} of prompt tokens from the server's cache" if sent > 0 else ""
    logger.info(
        f"Judge check: {right} of {_TRUTH.size} known cases right, "
        f"separation {separation:z.2f}{reuse}."
    )
    if right < _FEWEST_RIGHT:
        logger.warning(
            "the judge cannot tell plainly true rules from false ones. Name a stronger --judge."
        )
    return bool(right >= _FEWEST_RIGHT)


def expected_tokens(
    settings: JudgeConfig,
    hardware: Detect,
    rules: RuleSet,
    encoder: ChatEncoder,
    prompt: int,
    reply: int,
) -> int:
    """What the judge computes for one reply, counted with another model's tokenizer."""
    texts = [len(encoder.tokens(rule.text)) for rule in rules.rules if rule.check is None]
    if not texts:
        return 0
    if student := student_of(settings):
        if not settings.fallback:
            student.refuse_unknown(questions_of(rules.rules), str(settings.model))
        return min(prompt, student.prompt_tokens) + min(reply, student.reply_tokens)
    asked = sum(texts) + _TURN_TOKENS * len(texts)
    if settings.url:
        load_judge(settings, hardware, rules.rules)  # Runs the start-up check.
    elif is_classifier((source := local_source(settings, hardware)).config()):
        from autorule.judge.backends.entailment import entailment_label

        entailment_label(source)
        return asked + len(texts) * reply
    else:
        QuestionTokenizer(settings, source.chat_tokenizer("judge"), settings.max_tokens, 1)
    frame = sum(len(encoder.tokens(m["content"])) for m in Question(settings).messages("", "", "."))
    shared = min(frame + prompt + reply, settings.max_tokens)
    return asked + shared * (1 if settings.layout == "conversation_first" else len(texts))
