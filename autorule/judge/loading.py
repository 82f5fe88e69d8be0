"""From its settings to a cached judge, tried on known cases before anything depends on it."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autorule.core.chat import Response
from autorule.core.config import CPU_JUDGE, Config
from autorule.core.errors import AutoRuleError
from autorule.core.files import digest
from autorule.core.logs import say, warn
from autorule.core.models import Pretrained, is_classifier, load_for_inference
from autorule.core.prompts import Prompt
from autorule.judge.backends.chat import ChatJudge
from autorule.judge.backends.vllm import VllmJudge, prefix_cache_counters
from autorule.judge.cache import VerdictCache
from autorule.judge.dispatch import RuleJudge
from autorule.judge.verdicts import Judge
from autorule.llm import Endpoint
from autorule.rules import Rule

GPU_JUDGE = "Qwen/Qwen3-4B-Instruct-2507"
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


def open_judge(config: Config, rules: Sequence[Rule]) -> RuleJudge:
    if all(rule.check for rule in rules):
        return RuleJudge(None)
    settings = config.judge
    endpoint = Endpoint(settings, "judge") if settings.url else None
    back_end, details = _served(endpoint, config) if endpoint else _in_process(config)
    if settings.startup_check:
        report = check_judge(back_end, endpoint if endpoint and endpoint.is_vllm else None)
        say(f"Judge check: {report}.")
        if not report.tells_apart:
            warn(
                "the judge cannot tell plainly true rules from false ones. Name a stronger --judge."
            )
    return RuleJudge(
        back_end,
        fingerprint=digest([type(back_end).__name__, details, judge_settings(config)]),
        cache=VerdictCache(settings.cache_dir) if settings.cache else None,
        is_remote=endpoint is not None,
        is_generative=bool(endpoint) or not is_classifier(local_source(config).config()),
    )


def judge_identity(config: Config) -> str:
    """Loads no weights."""
    if config.judge.url:
        return Endpoint(config.judge, "judge").identity
    return local_source(config).identity


def judge_settings(config: Config) -> dict[str, Any]:
    """All that can change a verdict, besides the judge's identity."""
    prompts = {name: Prompt(f"judge/{name}").hash for name in (config.judge.layout, "entailment")}
    return {**config.judge.outcome_settings(), "prompts": prompts}


def local_source(config: Config, for_gpu: bool = False) -> Pretrained:
    name = config.judge.model or (
        GPU_JUDGE if for_gpu or config.hardware().device == "cuda" else CPU_JUDGE
    )
    return Pretrained(name, config.judge.revision)


def _served(endpoint: Endpoint, config: Config) -> tuple[Judge, list[Any]]:
    if not endpoint.is_vllm or config.judge.thinking_tokens:
        return ChatJudge(endpoint, config.judge), [endpoint.identity]
    judge, card = VllmJudge(endpoint, config.judge), endpoint.card
    return judge, [endpoint.identity, card.get("root"), card.get("max_model_len"), judge.block_size]


def _in_process(config: Config) -> tuple[Judge, list[Any]]:
    from autorule.judge.backends.causal import CausalJudge
    from autorule.judge.backends.entailment import EntailmentJudge

    source, hardware = local_source(config), config.hardware().with_int8(config.judge.int8)
    details = [source.identity, "int8" if hardware.int8 else hardware.dtype]
    if is_classifier(source.config()):
        return EntailmentJudge(source, config.judge, hardware), details
    tokenizer = source.chat_tokenizer("judge")
    model = load_for_inference(source.causal_model, hardware)
    return CausalJudge(model, tokenizer, config.judge), details


@dataclass(frozen=True)
class StartupReport:
    right: int
    cases: int
    separation: float  # Mean probability on the true cases, less that on the false ones.
    cached_share: float | None  # Of the prompt tokens, by vLLM's own counters.

    @property
    def tells_apart(self) -> bool:
        return self.right >= _FEWEST_RIGHT

    def __str__(self) -> str:
        text = f"{self.right} of {self.cases} known cases right, separation {self.separation:.2f}"
        if self.cached_share is not None:
            text += f", {self.cached_share:.0%} of prompt tokens from the server's cache"
        return text


def check_judge(judge: Judge, vllm: Endpoint | None) -> StartupReport:
    """Raises if the judge is not answering the question at all."""
    # A conversation that the server has not seen, or its cache would look better than it is.
    prompt = f"{_PROMPT} (Ticket {secrets.randbelow(10**9)}.)" if vllm else _PROMPT
    responses = [Response(({"role": "user", "content": prompt},), reply) for reply in _REPLIES]
    before = prefix_cache_counters(vllm) if vllm else (0, 0)
    verdicts = judge.judge(responses, [Rule.model_validate(text) for text in _RULES])
    sent, cached = np.subtract(prefix_cache_counters(vllm) if vllm else (0, 0), before)

    if (failures := verdicts.failures).total() >= _TRUTH.size / 2:
        raise AutoRuleError(
            f"The judge gave no verdict on {failures.total()} of {_TRUTH.size} known cases: "
            f"{failures.most_common(1)[0][0]}\n"
            "Use an instruction-tuned model that answers at once, with its own chat template. "
            "For a served model that must think first, set judge.thinking_tokens."
        )
    found = verdicts.probabilities
    return StartupReport(
        right=int((verdicts.passed == _TRUTH).sum()),
        cases=_TRUTH.size,
        separation=float(np.nanmean(found[_TRUTH == 1]) - np.nanmean(found[_TRUTH == 0])),
        cached_share=float(cached / sent) if sent > 0 else None,
    )
