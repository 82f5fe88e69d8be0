"""Any other OpenAI-compatible server as the judge, through chat completions."""

import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any

from autorule.core.chat import Message, Response
from autorule.core.config import JudgeConfig
from autorule.core.errors import RequestError
from autorule.judge.backends.question import Question, read_labels
from autorule.judge.verdicts import Answers, Cell, Verdicts
from autorule.llm import Endpoint, Generation
from autorule.llm.replies import MALFORMED, RejectedError
from autorule.llm.served import ChatClient, read_generation
from autorule.rules import Rule

_LABELS = {"yes": True, "no": False}
_TOKEN_LIMITS = [4, 16, 4096]  # For a word, for a provider's minimum, and for thinking first.
_LIMIT = re.compile(r"max_?\w*tokens", re.IGNORECASE)


class ChatJudge:
    cache_name = "ChatJudge"

    def __init__(self, endpoint: Endpoint, config: JudgeConfig) -> None:
        self._endpoint, self._config = endpoint, config
        self._question = Question(config)
        self._client = ChatClient(endpoint)
        self._limits = [config.thinking_tokens] if config.thinking_tokens else _TOKEN_LIMITS
        self._working_limit = self._temperature = 0

    def sampling(self) -> "ChatJudge":
        """The same judge at temperature 1."""
        other = copy.copy(self)
        other._temperature = 1
        return other

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        return Verdicts.collected(rules, len(responses), self.arriving(responses, rules))

    def arriving(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Iterator[Answers]:
        whole = [Question.material(response) for response in responses]
        fitted = [self._question.roughly_fitted(*material) for material in whole]
        questions = [
            (material, self._question.messages(*material, self._question.statement(rule)))
            for material in fitted
            for rule in rules
        ]
        for number, cell in self._endpoint.each(self._ask, questions):
            row, at = divmod(number, len(rules))
            yield {(row, at): (cell, whole[row] != fitted[row])}

    def _ask(self, question: tuple[tuple[str, str], list[Message]]) -> Cell:
        """A verdict is one word, but the limit rises, for good, if the model needs more."""
        material, messages = question
        options: dict[str, Any] = {
            "temperature": self._temperature,
            "logprobs": True,
            "top_logprobs": 20,
        }
        options |= self._client.thinking(bool(self._config.thinking_tokens))
        for limit in self._limits:
            if limit < self._working_limit:
                continue
            try:
                reply = self._client.complete(messages, material, max_tokens=limit, **options)
                answer = read_generation(reply)
                if answer.text or not answer.cut_short:
                    self._working_limit = max(self._working_limit, limit)
                    return self._read(reply["choices"][0], answer)
            except RequestError as error:
                is_about_limit = isinstance(error, RejectedError) and _LIMIT.search(str(error))
                if limit == self._limits[-1] or not is_about_limit:
                    return str(error)
            except MALFORMED:
                return "the server's reply is not a chat completion"
        return "the judge was still thinking at its limit (raise judge.thinking_tokens)"

    def _read(self, choice: dict[str, Any], answer: Generation) -> Cell:
        tokens = (choice.get("logprobs") or {}).get("content")
        # After thinking, the first token is not the verdict, and the verdict is all but certain.
        if tokens and not answer.reasoning and (top := tokens[0].get("top_logprobs")):
            words = [(each["token"].strip().lower(), each["logprob"]) for each in top]
            logprobs = [(_LABELS[word], logprob) for word, logprob in words if word in _LABELS]
            return read_labels(logprobs, self._config.min_label_mass)
        lines = {line.strip(" *.").lower() for line in answer.text.splitlines()}
        said = lines & _LABELS.keys()
        return float(_LABELS[said.pop()]) if len(said) == 1 else "the answer is not Yes or No"
