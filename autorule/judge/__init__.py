"""Responses x rules to verdicts. `open_judge` picks the back end from the config."""

from collections.abc import Sequence
from typing import Any

from autorule.chat import Response
from autorule.config import Config
from autorule.files import digest
from autorule.judge.chat import ChatJudge
from autorule.judge.verdicts import Judge, Verdicts
from autorule.judge.vllm import VllmJudge
from autorule.llm import Endpoint
from autorule.models import Pretrained, is_classifier
from autorule.prompts import Prompt
from autorule.rules import Rule

__all__ = ["Judge", "Verdicts", "judge_identity", "judge_settings", "open_judge"]

GPU_JUDGE = "Qwen/Qwen3-4B-Instruct-2507"
CPU_JUDGE = "facebook/bart-large-mnli"


def open_judge(config: Config) -> Judge:
    return _Screened(_back_end(config))


def judge_identity(config: Config) -> str:
    """Loads no weights."""
    if config.judge.url:
        return Endpoint(config.judge, "judge").identity
    return _local_source(config).identity


def judge_settings(config: Config) -> dict[str, Any]:
    """All that can change a verdict, besides the judge's identity."""
    prompts = {name: Prompt(f"judge/{name}").hash for name in ("verdict", "entailment")}
    return {**config.judge.outcome_settings(), "prompts": prompts}


def _local_source(config: Config) -> Pretrained:
    default = GPU_JUDGE if config.hardware().device == "cuda" else CPU_JUDGE
    return Pretrained(config.judge.model or default, config.judge.revision)


def _back_end(config: Config) -> Judge:
    if config.judge.url:
        endpoint = Endpoint(config.judge, "judge")
        return (VllmJudge if endpoint.is_vllm else ChatJudge)(endpoint, config.judge)

    from autorule.judge.causal import CausalJudge
    from autorule.judge.entailment import EntailmentJudge

    source = _local_source(config)
    back_end = EntailmentJudge if is_classifier(source.config()) else CausalJudge
    return back_end(source, config.judge, config.hardware())


class _Screened:
    """What holds for every back end: an empty reply passes nothing, and repeats cost nothing."""

    def __init__(self, back_end: Judge) -> None:
        self._back_end = back_end

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        keys = [digest(response.messages) for response in responses]
        distinct = {
            key: response
            for key, response in zip(keys, responses, strict=True)
            if response.text.strip()
        }
        judged = self._back_end.judge(list(distinct.values()), rules)
        cells = dict(zip(distinct, judged.cells, strict=True))
        shortened = dict(zip(distinct, judged.shortened, strict=True))
        return Verdicts(
            rules,
            [cells.get(key, [0.0] * len(rules)) for key in keys],
            [shortened.get(key, False) for key in keys],
        )
