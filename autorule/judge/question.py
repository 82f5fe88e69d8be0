"""The question put to a chat model, and the reading of its one-token answer."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from autorule.chat import ChatEncoder, Message, Response, share_budget
from autorule.config import JudgeConfig
from autorule.errors import UsageError
from autorule.judge.verdicts import Cell
from autorule.prompts import Prompt, quoted, transcript
from autorule.rules import Rule

_RULE_SLOT = "\ue000rule\ue000"
_SPELLINGS = {True: ("Yes", " Yes", "yes", " yes"), False: ("No", " No", "no", " no")}
_MIN_ROOM = 16


def read_labels(logprobs: Iterable[tuple[bool, float]], min_mass: float) -> Cell:
    """P(Yes) among Yes and No, unless the model wanted to say something else."""
    mass = {True: 0.0, False: 0.0}
    for label, logprob in logprobs:
        mass[label] += math.exp(logprob)
    total = mass[True] + mass[False]
    if total == 0 or total < min_mass:
        return "too little probability on Yes or No (a thinking model, or the wrong chat template?)"
    return mass[True] / total


class Question:
    """The prompt as chat messages."""

    def __init__(self, config: JudgeConfig) -> None:
        self._prompt = Prompt("judge/verdict")
        self._concise = config.concise

    @staticmethod
    def material(response: Response) -> tuple[str, str]:
        """The conversation and the reply: the only parts that may be shortened."""
        return transcript(response.prompt), quoted(response.text)

    def messages(self, conversation: str, reply: str, rule: str) -> list[Message]:
        return self._prompt.messages(
            conversation=conversation, reply=reply, rule=rule, concise=self._concise
        )


@dataclass(frozen=True)
class TokenizedQuestions:
    """All of one response's questions: `prefix + branch` for each rule."""

    prefix: list[int]
    branches: list[list[int]]
    shortened: bool


class QuestionTokenizer:
    """The prompt as token ids. vLLM and the in-process judge both get exactly these."""

    def __init__(self, config: JudgeConfig, tokenizer: Any, context_length: int) -> None:
        self._question = Question(config)
        self._encoder = ChatEncoder(tokenizer)
        self._limit = min(config.max_tokens, context_length - 1)
        self.labels = self._label_ids()

    def __call__(self, response: Response, rules: Sequence[Rule]) -> TokenizedQuestions:
        encoder = self._encoder
        conversation, reply = map(encoder.defuse, Question.material(response))
        prefix, ending = self._around_rule(conversation, reply)
        branches = [encoder.tokens(encoder.defuse(quoted(rule.text)) + ending) for rule in rules]
        room = self._limit - max(map(len, branches))
        if len(prefix) <= room:
            return TokenizedQuestions(prefix, branches, shortened=False)

        lengths = len(encoder.tokens(conversation)), len(encoder.tokens(reply))
        budget = sum(lengths)
        while len(prefix) > room:
            budget -= len(prefix) - room
            if budget < _MIN_ROOM:
                raise UsageError(
                    f"The judge's limit of {self._limit} tokens leaves no room for a conversation. "
                    "Raise judge.max_tokens, or shorten the longest rule."
                )
            limits = share_budget(*lengths, budget)
            prefix, _ = self._around_rule(*map(encoder.fit, (conversation, reply), limits))
        return TokenizedQuestions(prefix, branches, shortened=True)

    def _around_rule(self, conversation: str, reply: str) -> tuple[list[int], str]:
        messages = self._question.messages(conversation, reply, _RULE_SLOT)
        text = self._encoder.render(messages, for_reply=True, enable_thinking=False)
        before, slot, after = text.rpartition(_RULE_SLOT)
        if not slot:
            raise UsageError("prompts/judge/verdict.jinja never shows the rule. Add {{ rule }}.")
        return self._encoder.tokens(before), after

    def _label_ids(self) -> dict[int, bool]:
        labels = {
            tokens[0]: label
            for label, spellings in _SPELLINGS.items()
            for tokens in map(self._encoder.tokens, spellings)
            if len(tokens) == 1
        }
        if len(set(labels.values())) < 2:
            raise UsageError("The judge has no single tokens for Yes and No. Choose another judge.")
        return labels
