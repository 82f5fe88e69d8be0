"""Choose the teacher, ask it why each pair's winner won, and extract the rules implied."""

import json
import random
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from autorule.core import migrations
from autorule.core.config import TeacherConfig
from autorule.core.conversation import Message, as_scored
from autorule.core.files import digest
from autorule.core.hardware import Detect, Hardware
from autorule.core.logs import check_failures, logger
from autorule.core.models import Pretrained
from autorule.core.resources import Template
from autorule.core.words import sentences
from autorule.data import PreferencePair
from autorule.extraction import parsing
from autorule.llm import Endpoint, Generation, Sampling, dry_run, load_model
from autorule.llm.generation import Call, Journal, Row, UnreadableError, failures

GPU_TEACHER = "Qwen/Qwen3-8B"
CPU_TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_SAMPLING, _SMALL_SAMPLING = Sampling(8192, temperature=0.6), Sampling(48)
_SMALL_BILLIONS = 3
_TRIES = 3

Source = Literal["chain", "explanation"]
_USUAL_RULES = {"reasoning": 3, "paper": 5, "small": 1}  # From a pair, for a dry run.


@dataclass(frozen=True)
class Request:
    about: Row  # Saved beside the answer, such as the pair's id.
    messages: list[Message]
    placeholder: str | None = None  # A dry run's answer.


def local_teacher(settings: TeacherConfig, hardware: Detect) -> Pretrained:
    name = settings.model or (GPU_TEACHER if hardware().device == "cuda" else CPU_TEACHER)
    return Pretrained(name, settings.revision)


class Teacher:
    def __init__(
        self,
        settings: TeacherConfig,
        hardware: Detect,
        seed: int,
        max_failed: float,
        earlier_prompts: Collection[str] = (),
    ) -> None:
        """`earlier_prompts` are the hashes that the stage began with, if it has begun."""
        self.settings, self._detect, self._max_failed = settings, hardware, max_failed
        self._origin: Endpoint | Pretrained
        if settings.url:
            self._origin = Endpoint(settings, "teacher")
        else:
            self._origin = local_teacher(settings, hardware)
        self.identity = self._origin.identity
        self.style: str = (
            _style_for(self.identity) if settings.prompts == "auto" else settings.prompts
        )
        if Template("reasoning/reason").is_bundled:
            self.style = migrations.prompt_set(
                self.style, earlier_prompts, Template("paper/reason").hash
            )
        steps = ["reason", "extract", "merge", *["contradict"] * (self.style == "reasoning")]
        self.prompts = {step: Template(f"{self.style}/{step}") for step in steps}
        usual = _SMALL_SAMPLING if self.style == "small" else _SAMPLING
        self.sampling = Sampling(
            settings.max_tokens or usual.max_tokens,
            usual.temperature if settings.temperature is None else settings.temperature,
            seed,
            thinking_tokens=settings.thinking_tokens,
        )
        self.failures: Counter[str] = Counter()
        self.journal = Journal(
            partial(load_model, self._origin, self._hardware, "teacher", settings.batch_size)
        )

    def introduce(self) -> None:
        settings = self.settings
        place = f"at {settings.url}" if settings.url else f"on {self._hardware()}"
        why = "" if settings.model or settings.url else ", chosen for this hardware"
        name = self.identity.partition("@")[0]
        logger.info(f"Teacher: {name} {place}{why}, with the {self.style} prompts.")
        if self.style == "small":
            logger.info(
                "A small teacher gives weak rules on subtle data. "
                "For real work, name a reasoning model with --teacher and --teacher-url."
            )
        elif not (settings.url or settings.thinking_tokens) and self._hardware().device == "cpu":
            logger.info(
                "On a CPU, long chains take hours. --set teacher.thinking_tokens=512 bounds them."
            )

    def report_use(self) -> None:
        """A served teacher is in the command's budget."""
        calls, read, written = self.journal.used.values()
        tokens = f"{read:,} prompt and {written:,} output tokens" if read else "no count of tokens"
        if calls and not self.settings.url:
            logger.info(f"The teacher took {calls:,} calls, and reported {tokens}.")

    def key(self, request: Request) -> str:
        """What its answer is saved under."""
        extra = (
            self._origin.extra_body
            if isinstance(self._origin, Endpoint)
            else self.settings.extra_body
        )
        asked = [self.identity, self.sampling.key, *([extra] if extra else [])]
        return digest([asked, request.about, request.messages])

    def ask(
        self,
        step: str,
        requests: Sequence[Request],
        read: Callable[[Request, Generation], Row],
        file: Path,
        is_optional: bool = False,
    ) -> list[Row | None]:
        """A row for each request, or None where it failed. Rows are saved as they arrive."""
        sampling = replace(self.sampling, thinking=False, thinking_tokens=None)
        if step == "reason" and self.style != "small":  # The other steps only reword.
            sampling = replace(self.sampling, thinking=True)

        def call(request: Request) -> Call:
            return Call(
                self.key(request),
                request.messages,
                sampling,
                lambda answer: read(request, _whole(answer)),
                request.about,
                request.placeholder,
            )

        # A greedy model in this process would only repeat an answer that could not be read.
        may_differ = self.sampling.temperature or isinstance(self._origin, Endpoint)
        rows = self.journal.ask(list(map(call, requests)), file, step, _TRIES if may_differ else 1)
        dry_run.note("An unreadable answer of the teacher's is asked for twice more at most.")
        self.failures[f"failed_{step}"] += (failed := failures(rows)).total()
        limit = 1 if is_optional else self._max_failed
        check_failures(
            failed,
            len(rows),
            f"{step} calls failed",
            "Fix that, or name a stronger --teacher",
            limit,
        )
        return [None if isinstance(row, str) else row for row in rows]

    def _hardware(self) -> Hardware:
        """In fp32, a model that can reason is too slow and too large for most machines."""
        hardware, int8 = self._detect(), self.settings.int8
        is_needed = hardware.dtype == "float32" and self.style != "small"
        return hardware.with_int8(is_needed if int8 is None else int8)


def _whole(answer: Generation) -> Generation:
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


def reason_request(teacher: Teacher, pair: PreferencePair, include_thinking: bool) -> Request:
    # A teacher that always saw the winner first would learn to explain the position.
    winner = random.Random(f"{teacher.sampling.seed}{pair.id}").choice("AB")
    sides = as_scored((pair.chosen_response, pair.rejected_response), include_thinking)
    chosen, rejected = (side.text for side in sides)
    a, b = (side.messages[len(pair.prompt) :] for side in sides[:: 1 if winner == "A" else -1])
    messages = teacher.prompts["reason"].messages(
        prompt=pair.prompt,
        a=a,
        b=b,
        winner=winner,
        only_in_winner=_only_in(chosen, rejected),
        only_in_loser=_only_in(rejected, chosen),
    )
    return Request({"pair": pair.id, "winner": winner}, messages)


def reason(teacher: Teacher, requests: Sequence[Request], file: Path) -> list[Row]:
    """Rows of `pair`, `winner`, `chain`, `explanation`, and whether the label is `disputed`."""

    def read(_: Request, answer: Generation) -> Row:
        if not answer.text:
            raise parsing.UnreadableError("the answer is empty")
        explanation, is_disputed = parsing.dispute(answer.text)
        return {"chain": answer.reasoning, "explanation": explanation, "disputed": is_disputed}

    return [row for row in teacher.ask("reason", requests, read, file) if row]


def extract(teacher: Teacher, chains: Sequence[Row], source: Source, file: Path) -> list[Row]:
    """Rows of `pair`, `rules`, and the `source` that they were really taken from."""

    def read(_: Request, answer: Generation) -> Row:
        return {"rules": parsing.rule_list(answer.text)}

    requests = [_extract_request(teacher, row, source) for row in chains]
    return [row for row in teacher.ask("extract", requests, read, file) if row]


def _extract_request(teacher: Teacher, row: Row, source: Source) -> Request:
    used = source if row[source] else "explanation"
    messages = teacher.prompts["extract"].messages(analysis=row[used], winner=row["winner"])
    rules = [
        f"Rule {n} of {row['pair']}".ljust(64, ".") for n in range(_USUAL_RULES[teacher.style])
    ]
    return Request({"pair": row["pair"], "source": used}, messages, json.dumps(rules))


def _only_in(text: str, other: str) -> str:
    shared = set(sentences(other))
    return " ".join(sentence for sentence in sentences(text) if sentence not in shared)
