"""Ask a chat judge for the reason behind each of its verdicts."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from autorule.core.chat import Response
from autorule.core.config import JudgeConfig
from autorule.core.hardware import Detect
from autorule.core.prompts import Prompt, quoted
from autorule.judge.backends.question import Question
from autorule.judge.loading import local_source
from autorule.judge.verdicts import Verdicts
from autorule.llm import Endpoint, Sampling, load_model

_REASON_TOKENS = 96


class Explainer:
    def __init__(self, settings: JudgeConfig, hardware: Detect) -> None:
        origin = Endpoint(settings, "judge") if settings.url else local_source(settings, hardware)
        self._model = load_model(
            origin, lambda: hardware().with_int8(settings.int8), "judge", settings.batch_size
        )
        thinking = settings.thinking_tokens or 0
        self._sampling = Sampling(_REASON_TOKENS + thinking, thinking=bool(thinking))
        self._question, self._prompt = Question(settings), Prompt("judge/explain")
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
        answers = dict(self._model.generate(conversations, self._sampling))
        reasons: list[dict[str, str | None]] = [{} for _ in responses]
        for index, (row, rule_id) in enumerate(asked):
            reasons[row][rule_id] = answers[index].text.strip() or None
            if not reasons[row][rule_id]:
                self.failures[answers[index].error or "the answer is empty"] += 1
        return reasons
