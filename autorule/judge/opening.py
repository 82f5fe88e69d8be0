"""From a config to a checked, cached judge."""

from collections.abc import Sequence
from typing import Any

from autorule.config import CPU_JUDGE, Config
from autorule.console import say, warn
from autorule.files import digest
from autorule.judge.cache import VerdictCache
from autorule.judge.chat import ChatJudge
from autorule.judge.dispatch import RuleJudge
from autorule.judge.startup import check_judge
from autorule.judge.verdicts import Judge
from autorule.judge.vllm import VllmJudge
from autorule.llm import Endpoint
from autorule.models import Pretrained, is_classifier, load_for_inference
from autorule.prompts import Prompt
from autorule.rules import Rule

GPU_JUDGE = "Qwen/Qwen3-4B-Instruct-2507"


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
    from autorule.judge.causal import CausalJudge
    from autorule.judge.entailment import EntailmentJudge

    source, hardware = local_source(config), config.hardware().with_int8(config.judge.int8)
    details = [source.identity, "int8" if hardware.int8 else hardware.dtype]
    if is_classifier(source.config()):
        return EntailmentJudge(source, config.judge, hardware), details
    tokenizer = source.chat_tokenizer("judge")
    model = load_for_inference(source.causal_model, hardware)
    return CausalJudge(model, tokenizer, config.judge), details
