"""Choose the teacher, and ask it questions so that no finished call is ever repeated."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autorule.chat import Message
from autorule.config import Config
from autorule.console import progress, say, warn
from autorule.errors import AutoRuleError
from autorule.extraction.parsing import UnreadableError
from autorule.files import append_jsonl, digest, recover_jsonl
from autorule.llm import Endpoint, Generation, LanguageModel, Sampling, open_model
from autorule.models import Pretrained
from autorule.prompts import Prompt

GPU_TEACHER = "Qwen/Qwen3-8B"
CPU_TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_SAMPLING = {"reasoning": Sampling(8192, temperature=0.6), "small": Sampling(48)}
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
    def __init__(self, config: Config) -> None:
        self._config = config
        settings = config.teacher
        self._origin: Endpoint | Pretrained
        if settings.url:
            self._origin = Endpoint(settings, "teacher")
        else:
            self._origin = local_teacher(config)
        self.identity = self._origin.identity
        self.style = _style_for(self.identity) if settings.prompts == "auto" else settings.prompts
        self.prompts = {
            step: Prompt(f"{self.style}/{step}") for step in ("reason", "extract", "merge")
        }
        usual = _SAMPLING[self.style]
        self.sampling = Sampling(
            settings.max_tokens or usual.max_tokens,
            usual.temperature if settings.temperature is None else settings.temperature,
            config.seed,
        )
        self.failures: Counter[str] = Counter()
        self.used = Counter(calls=0, prompt_tokens=0, output_tokens=0)

    def introduce(self) -> None:
        settings = self._config.teacher
        place = f"at {settings.url}" if settings.url else f"on {self._config.hardware()}"
        why = "" if settings.model or settings.url else ", chosen for this hardware"
        name = self.identity.partition("@")[0]
        say(f"Teacher: {name} {place}{why}, with the {self.style} prompts.")
        if self.style == "small":
            say(
                "A small teacher gives weak rules on subtle data. "
                "For real work, name a reasoning model with --teacher and --teacher-url."
            )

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
    ) -> list[Row | None]:
        """A row for each request, or None where it failed. Rows are saved as they arrive."""
        call = [self.identity, vars(self.sampling)]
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
            answers = self._model.generate(
                [requests[group[0]].messages for group in groups],
                replace(self.sampling, seed=self.sampling.seed + attempt),
            )
            answered = False
            for position, answer in progress(answers, step, len(groups)):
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
        self._report(step, failed, len(requests))
        return [rows.get(key) for key in keys]

    @cached_property
    def _model(self) -> LanguageModel:
        return open_model(self._origin, self._config, "teacher", self._config.teacher.batch_size)

    def _report(self, step: str, failed: Counter[str], total: int) -> None:
        self.failures[f"failed_{step}"] += failed.total()
        if not failed:
            return
        summary = f"{failed.total()} of {total} {step} calls failed. Most often: "
        summary += f"{failed.most_common(1)[0][0]}."
        if failed.total() > self._config.extract.max_failed * total:
            raise AutoRuleError(
                f"{summary}\nFix that, or name a stronger --teacher, and run the command again. "
                "Finished calls are saved."
            )
        warn(summary)


def _whole(answer: Generation) -> Generation:
    if answer.error:
        raise UnreadableError(answer.error)
    if answer.cut_short:
        raise UnreadableError("the answer was cut at the token limit (raise teacher.max_tokens)")
    return answer


def _style_for(identity: str) -> str:
    """Models are named for their size. Small ones that were trained to reason are named so too."""
    name = identity.partition("@")[0].lower()
    size = re.search(r"(?<![a-z\d.])(\d+(?:\.\d+)?)([bm])(?![a-z])", name)
    billions = float(size[1]) / (1000 if size[2] == "m" else 1) if size else float("inf")
    reasons = re.search(r"\br1\b|think|reason|qwen3", name)
    return "small" if billions < _SMALL_BILLIONS and not reasons else "reasoning"
