"""The teacher's part in discovery: it names what sets some replies apart, and rewords rules."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from autorule.core.config import Config
from autorule.core.conversation import Message
from autorule.core.models import Pretrained
from autorule.core.resources import Template
from autorule.extraction import parsing
from autorule.extraction.teacher import Request, Row, Teacher
from autorule.llm import Generation, dry_run

_EXAMPLE_CHARACTERS = 300
_LONGEST_RULE = 160


class Namer:
    def __init__(self, config: Config, calls: Path) -> None:
        self._config, self._calls = config, calls
        self._teacher = Teacher(
            config.teacher, config.hardware, config.seed, config.extract.max_failed
        )
        self.identity = self._teacher.identity

    def directions(self, texts: Sequence[str], count: int) -> np.ndarray:
        """Independent components of the embeddings, each with its rare side up."""
        distinct, rows = np.unique(np.array(texts, object), return_inverse=True)
        if dry_run.current():
            return np.random.default_rng(0).random((len(texts), count))
        if not self._config.extract.embedder or len(distinct) <= 2 * count:
            return np.zeros((len(texts), 0))

        from sklearn.decomposition import FastICA

        from autorule.extraction.embedder import Embedder

        vectors = Embedder(Pretrained(self._config.extract.embedder)).embed(distinct.tolist())
        with warnings.catch_warnings(action="ignore"):  # Rough directions will do.
            found = FastICA(min(count, vectors.shape[1] - 1), random_state=0).fit_transform(vectors)
        return (found * np.sign((found**3).sum(axis=0)))[rows]

    def name(self, contrasts: Sequence[tuple[list[str], list[str]]]) -> list[list[str]]:
        prompt = Template("explain/name")
        shown = [
            [[text[:_EXAMPLE_CHARACTERS] for text in side] for side in each] for each in contrasts
        ]
        found = self._ask("name", [prompt.messages(having=a, lacking=b) for a, b in shown])
        return [
            [rule for rule in rules if not parsing.is_copied(rule, having)]
            for rules, (having, _) in zip(found, shown, strict=True)
        ]

    def reword(self, rules: Sequence[str]) -> list[list[str]]:
        prompt = Template("explain/reword")
        found = self._ask("reword", [prompt.messages(rule=rule) for rule in rules])
        return [
            [text for text in each if text != rule] for rule, each in zip(rules, found, strict=True)
        ]

    def _ask(self, step: str, questions: list[list[Message]]) -> list[list[str]]:
        def read(_: Request, answer: Generation) -> Row:
            return {"rules": parsing.rule_list(answer.text)}

        requests = [
            Request(
                {"step": step}, each, json.dumps([f"Rule {n} of {step} {at}." for n in range(3)])
            )
            for at, each in enumerate(questions)
        ]
        rows = self._teacher.ask(step, requests, read, self._calls, is_optional=True)
        return [
            [*dict.fromkeys(r for r in row["rules"] if len(r) <= _LONGEST_RULE)] if row else []
            for row in rows
        ]
