"""Ask a chat judge for the reason behind each of its verdicts."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from autorule.core.chat import Response
from autorule.core.config import JudgeConfig
from autorule.core.files import digest
from autorule.core.hardware import Detect
from autorule.core.resources import Template, quoted
from autorule.judge.backends.question import Question
from autorule.judge.cache import VerdictCache
from autorule.judge.loading import local_source
from autorule.judge.verdicts import Verdicts
from autorule.llm import Endpoint, Sampling, load_model
from autorule.llm.generation import generate_with_progress

_REASON_TOKENS = 96


class Explainer:
    def __init__(self, settings: JudgeConfig, hardware: Detect) -> None:
        origin = Endpoint(settings, "judge") if settings.url else local_source(settings, hardware)
        self._model = load_model(
            origin, lambda: hardware().with_int8(settings.int8), "judge", settings.batch_size
        )
        thinking = settings.thinking_tokens or 0
        self._sampling = Sampling(_REASON_TOKENS + thinking, thinking=bool(thinking))
        self._question, self._prompt = Question(settings), Template("judge/explain")
        self._cache = VerdictCache.of(settings)
        self._fingerprint = [origin.identity, settings.outcome_settings()]
        self.failures: Counter[str] = Counter()

    def reasons(
        self, responses: Sequence[Response], verdicts: Verdicts
    ) -> list[dict[str, str | None]]:
        """By rule id, for the verdicts that the model gave. None where it gave no reason."""
        asked, conversations = [], []
        for row, response in enumerate(responses):
            conversation, reply = self._question.roughly_fitted(*Question.material(response))
            parts = filter(None, (verdicts.row(row), verdicts.checklists[row]))
            for rule, is_met in (p for v in parts for p in zip(v.rules, v.passed[0], strict=True)):
                if reply.strip() and rule.check is None and not np.isnan(is_met):
                    asked.append((row, rule.id))
                    messages = self._prompt.messages(
                        conversation=conversation,
                        reply=reply,
                        rule=quoted(rule.text),
                        is_met=is_met,
                    )
                    conversations.append(messages)
        keys = [digest([self._fingerprint, each]) for each in conversations]
        known = self._cache.read_reasons(keys) if self._cache else {}
        lacking = {k: each for k, each in zip(keys, conversations, strict=True) if k not in known}
        order = list(lacking)
        questions = [*lacking.values()]
        for at, answer in generate_with_progress(self._model, questions, self._sampling, "reasons"):
            if not (reason := answer.text.strip()):
                self.failures[answer.error or "the answer is empty"] += 1
                continue
            known[order[at]] = reason
            if self._cache:
                self._cache.write_reason(order[at], reason)
        reasons: list[dict[str, str | None]] = [{} for _ in responses]
        for key, (row, rule_id) in zip(keys, asked, strict=True):
            reasons[row][rule_id] = known.get(key)
        return reasons
