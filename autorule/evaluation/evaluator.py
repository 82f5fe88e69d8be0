"""The evaluator: a chat model that compares and grades replies, or a reward model."""

import re
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from autorule.core.config import EvaluatorConfig, RewardModelConfig
from autorule.core.conversation import Response
from autorule.core.files import digest
from autorule.core.hardware import Detect
from autorule.core.models import Pretrained, is_classifier
from autorule.core.resources import Template
from autorule.core.schema import CPU_EVALUATOR
from autorule.evaluation.policies import Reply
from autorule.llm import Endpoint, Generation, Sampling, load_model
from autorule.llm.generation import Call, Journal, Row, UnreadableError, failures, generation, whole
from autorule.reward.reward import load_scorer

GPU_EVALUATOR = "Qwen/Qwen3-8B"

# Thinking models whose cards forbid greedy decoding.
_LOOPS_IF_GREEDY = re.compile(r"qwen3(?!.*instruct)|qwq|deepseek-r1|smollm3", re.IGNORECASE)
_PICK = re.compile(
    r"(?:(?:final |the )?(?:verdict|answer|winner)(?: is)?\W+)?(?:side |reply )?(a|b|tie)", re.I
)
_GRADE = re.compile(r"(?:.*\b(?:grade|rating)\W+)?(\d+(?:\.\d+)?)(?:\W*/\s*10)?", re.I)


def read_pick(answer: Generation) -> str | None:
    """ "A", "B" or "Tie". Anything else is a failure, and never a tie."""
    found = _PICK.fullmatch(_last_line(answer))
    return found[1].capitalize() if found else None


def read_grade(answer: Generation) -> float | None:
    found = _GRADE.fullmatch(_last_line(answer))
    return float(found[1]) if found and 1 <= float(found[1]) <= 10 else None


def _last_line(answer: Generation) -> str:
    lines = [] if answer.cut_short else answer.text.strip().splitlines()
    return lines[-1].strip(" *_[]().\"'`") if lines else ""


class Evaluator:
    def __init__(self, settings: EvaluatorConfig, hardware: Detect, calls: Path) -> None:
        self._settings, self._hardware, self._calls = settings, hardware, calls
        self._origin: Endpoint | Pretrained
        if settings.url:
            self._origin = Endpoint(settings, "evaluator")
        else:
            name = settings.model or (
                GPU_EVALUATOR if hardware().device == "cuda" else CPU_EVALUATOR
            )
            self._origin = Pretrained(name, settings.revision)
        self.identity = self._origin.identity
        self.is_chat = isinstance(self._origin, Endpoint) or not is_classifier(
            self._origin.config()
        )
        self.prompts = {name: Template(f"eval/{name}") for name in ("pairwise", "grade")}
        self._journal = Journal(
            partial(load_model, self._origin, hardware, "evaluator", settings.batch_size)
        )
        self.failure = "its answers could not be read"

    @property
    def note(self) -> str | None:
        is_reranker = "ms-marco" in self.identity and not self.is_chat
        return "an untuned cross-encoder, which measures relevance only" if is_reranker else None

    def compare(self, pairs: Sequence[tuple[Response, Response]]) -> list[dict[str, Any]]:
        """For each baseline and challenger: `preference`, from 1 to 2, or None where it failed."""
        differing = [(base, new) for base, new in pairs if base.text != new.text]
        by_model = self._by_chat if self.is_chat else self._by_score
        judged = iter(by_model(differing) if differing else [])
        return [{"preference": 1.5} if a.text == b.text else next(judged) for a, b in pairs]

    def grade(self, replies: Sequence[Reply]) -> list[float | None]:
        questions = [
            self.prompts["grade"].messages(
                prompt=reply.response.prompt,
                reply=reply.response.text,
                reference="".join(reply.item.references[reply.turn - 1 : reply.turn]),
            )
            for reply in replies
        ]
        return self._ask(questions, read_grade, "grade", placeholder="5")

    def _by_chat(self, pairs: Sequence[tuple[Response, Response]]) -> list[dict[str, Any]]:
        questions = [
            self.prompts["pairwise"].messages(prompt=a.prompt, a=a.text, b=b.text)
            for base, new in pairs
            for a, b in ((base, new), (new, base))
        ]
        picks = self._ask(questions, read_pick, "compare", placeholder="Tie")
        second_wins = {"A": 0, "Tie": 0.5, "B": 1}
        return [
            {
                # One order alone would carry the evaluator's position bias.
                "preference": 1.5 + (second_wins[one] - second_wins[two]) / 2
                if one and two
                else None,
                "picks": [one, two],
            }
            for one, two in zip(picks[0::2], picks[1::2], strict=True)
        ]

    def _by_score(self, pairs: Sequence[tuple[Response, Response]]) -> list[dict[str, Any]]:
        base, new = (self._scorer.score(side) for side in zip(*pairs, strict=True))
        return [
            {"preference": float(1.5 + np.sign(margin) / 2) if np.isfinite(margin) else None}
            for margin in new - base
        ]

    def _ask(self, questions: list[Any], read: Any, label: str, placeholder: str) -> list[Any]:
        def keep_if_readable(answer: Generation) -> Row:
            if read(answer) is None:
                raise UnreadableError("its answers could not be read")
            return whole(answer)

        temperature = 0.6 if _LOOPS_IF_GREEDY.search(self.identity) else 0.0
        sampling, origin = Sampling(self._settings.max_tokens, temperature), self._origin
        extra = (origin if isinstance(origin, Endpoint) else self._settings).extra_body
        model = f"{self.identity}+{digest(extra)}" if extra else self.identity
        calls = [
            Call(digest([model, sampling.key, q]), q, sampling, keep_if_readable, {}, placeholder)
            for q in questions
        ]
        rows = self._journal.ask(calls, self._calls, label)
        for reason, _ in failures(rows).most_common(1):
            self.failure = reason
        return [read(generation(row)) for row in rows]

    @cached_property
    def _scorer(self) -> Any:
        assert isinstance(self._origin, Pretrained)
        return load_scorer(self._origin, RewardModelConfig(), self._hardware)
