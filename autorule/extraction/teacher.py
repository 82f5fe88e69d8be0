"""Choose the teacher, and ask it questions so that no finished call is ever repeated."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autorule.core.chat import Message
from autorule.core.config import Config
from autorule.core.errors import AutoRuleError
from autorule.core.files import append_jsonl, digest, recover_jsonl
from autorule.core.hardware import Hardware
from autorule.core.logs import say, warn
from autorule.core.models import Pretrained
from autorule.core.prompts import Prompt
from autorule.extraction.parsing import UnreadableError
from autorule.llm import (
    Endpoint,
    Generation,
    LanguageModel,
    Sampling,
    generate_with_progress,
    open_model,
)

GPU_TEACHER = "Qwen/Qwen3-8B"
CPU_TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_SAMPLING, _SMALL_SAMPLING = Sampling(8192, temperature=0.6), Sampling(48)
_SMALL_BILLIONS = 3
_TRIES = 3

Row = dict[str, Any]


@dataclass(frozen=True)
class Request:
    about: Row  # Saved beside the answer, such as the pair's id.
    messages: list[Message]


def local_teacher(config: Config, for_gpu: bool = False) -> Pretrained:
    default = GPU_TEACHER if for_gpu or config.hardware().device == "cuda" else CPU_TEACHER
    return Pretrained(config.teacher.model or default, config.teacher.revision)


class Teacher:
    def __init__(self, config: Config, earlier_prompts: Collection[str] = ()) -> None:
        """`earlier_prompts` are the hashes that the stage began with, if it has begun."""
        self._config = config
        settings = config.teacher
        self._origin: Endpoint | Pretrained
        if settings.url:
            self._origin = Endpoint(settings, "teacher")
        else:
            self._origin = local_teacher(config)
        self.identity = self._origin.identity
        self.style = _style_for(self.identity) if settings.prompts == "auto" else settings.prompts
        # The paper's prompts once had the name `reasoning`. A run begun with them keeps them.
        if self.style == "reasoning" and Prompt("reasoning/reason").is_bundled:
            self.style = "paper" if Prompt("paper/reason").hash in earlier_prompts else self.style
        steps = ["reason", "extract", "merge", *["contradict"] * (self.style == "reasoning")]
        self.prompts = {step: Prompt(f"{self.style}/{step}") for step in steps}
        usual = _SMALL_SAMPLING if self.style == "small" else _SAMPLING
        self.sampling = Sampling(
            settings.max_tokens or usual.max_tokens,
            usual.temperature if settings.temperature is None else settings.temperature,
            config.seed,
            thinking_tokens=settings.thinking_tokens,
        )
        self.sees_thinking = config.reward.include_thinking
        self.failures: Counter[str] = Counter()
        self.used = Counter(calls=0, prompt_tokens=0, output_tokens=0)

    def introduce(self) -> None:
        settings = self._config.teacher
        place = f"at {settings.url}" if settings.url else f"on {self._hardware}"
        why = "" if settings.model or settings.url else ", chosen for this hardware"
        name = self.identity.partition("@")[0]
        say(f"Teacher: {name} {place}{why}, with the {self.style} prompts.")
        if self.style == "small":
            say(
                "A small teacher gives weak rules on subtle data. "
                "For real work, name a reasoning model with --teacher and --teacher-url."
            )
        elif not (settings.url or settings.thinking_tokens) and self._hardware.device == "cpu":
            say("On a CPU, long chains take hours. --set teacher.thinking_tokens=512 bounds them.")

    def report_use(self) -> None:
        calls, read, written = self.used.values()
        tokens = f"{read:,} prompt and {written:,} output tokens" if read else "no count of tokens"
        if calls:
            say(f"The teacher took {calls:,} calls, and reported {tokens}.")

    def ask(
        self,
        step: str,
        requests: Sequence[Request],
        read: Callable[[Request, Generation], Row],
        journal: Path,
        is_optional: bool = False,
    ) -> list[Row | None]:
        """A row for each request, or None where it failed. Rows are saved as they arrive."""
        extra = self._config.teacher.extra_body
        call = [self.identity, self.sampling.key, *([extra] if extra else [])]
        sampling = replace(self.sampling, thinking=False, thinking_tokens=None)
        if step == "reason" and self.style != "small":  # The other steps only reword.
            sampling = replace(self.sampling, thinking=True)
        keys = [digest([call, request.about, request.messages]) for request in requests]
        rows = {row["key"]: row for row in recover_jsonl(journal)}
        errors: dict[int, str] = {}
        # A greedy model in this process would only repeat an answer that could not be read.
        may_differ = self.sampling.temperature or isinstance(self._origin, Endpoint)
        for attempt in range(_TRIES if may_differ else 1):
            waiting = defaultdict(list)  # Equal questions are asked once.
            for index, request in enumerate(requests):
                if keys[index] not in rows:
                    waiting[digest(request.messages)].append(index)
            if not (groups := list(waiting.values())):
                break
            answers = generate_with_progress(
                self._model,
                [requests[group[0]].messages for group in groups],
                replace(sampling, seed=sampling.seed + attempt),
                step,
            )
            answered = False
            for position, answer in answers:
                answered |= answer.error is None
                read_tokens, written = answer.tokens
                self.used.update(calls=1, prompt_tokens=read_tokens, output_tokens=written)
                for index in groups[position]:
                    try:
                        row = {**requests[index].about, **read(requests[index], _whole(answer))}
                    except UnreadableError as error:
                        errors[index] = str(error)
                    else:
                        rows[keys[index]] = {**row, "key": keys[index]}
                        append_jsonl(journal, rows[keys[index]])
            if not answered:  # The client has already retried each call.
                break
        failed = Counter(errors[index] for index, key in enumerate(keys) if key not in rows)
        self._report(step, failed, len(requests), is_optional)
        return [rows.get(key) for key in keys]

    @cached_property
    def _model(self) -> LanguageModel:
        config, int8 = self._config, not self._config.teacher.url and self._hardware.int8
        return open_model(self._origin, config, "teacher", config.teacher.batch_size, int8)

    @cached_property
    def _hardware(self) -> Hardware:
        """In fp32, a model that can reason is too slow and too large for most machines."""
        hardware, int8 = self._config.hardware(), self._config.teacher.int8
        is_needed = hardware.dtype == "float32" and self.style != "small"
        return hardware.with_int8(is_needed if int8 is None else int8)

    def _report(self, step: str, failed: Counter[str], total: int, is_optional: bool) -> None:
        self.failures[f"failed_{step}"] += failed.total()
        if not failed:
            return
        summary = f"{failed.total()} of {total} {step} calls failed. Most often: "
        summary += f"{failed.most_common(1)[0][0]}."
        if failed.total() > self._config.extract.max_failed * total and not is_optional:
            raise AutoRuleError(
                f"{summary}\nFix that, or name a stronger --teacher, and run the command again. "
                "Finished calls are saved."
            )
        warn(summary)


def _whole(answer: Generation) -> Generation:
    if answer.error:
        raise UnreadableError(answer.error)
    if answer.cut_short:
        raise UnreadableError(
            "the answer was cut at the token limit "
            "(raise teacher.max_tokens, or set teacher.thinking_tokens below it)"
        )
    return answer


def _style_for(identity: str) -> str:
    """Models are named for their size. Small ones that were trained to reason are named so too."""
    name = identity.partition("@")[0].lower()
    size = re.search(r"(?<![a-z\d.])(\d+(?:\.\d+)?)([bm])(?![a-z])", name)
    billions = float(size[1]) / (1000 if size[2] == "m" else 1) if size else float("inf")
    reasons = re.search(r"\br1\b|think|reason|qwen3", name)
    return "small" if billions < _SMALL_BILLIONS and not reasons else "reasoning"
