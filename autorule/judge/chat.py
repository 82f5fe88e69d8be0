"""Any other OpenAI-compatible server as the judge, through chat completions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from autorule.chat import CUT_MARK, Message, Response, cut_middle, share_budget
from autorule.config import JudgeConfig
from autorule.errors import RequestError
from autorule.judge.question import Question, read_labels
from autorule.judge.verdicts import Cell, Verdicts
from autorule.llm.endpoint import Endpoint
from autorule.llm.replies import MALFORMED
from autorule.llm.served import ChatClient
from autorule.prompts import quoted
from autorule.rules import Rule

_LABELS = {"yes": True, "no": False}
_CHARS_PER_TOKEN = 3  # There is no tokenizer here, so err on the short side.


class ChatJudge:
    def __init__(self, endpoint: Endpoint, config: JudgeConfig) -> None:
        self._endpoint, self._config = endpoint, config
        self._question = Question(config)
        self._client = ChatClient(endpoint)

    def judge(
        self, responses: Sequence[Response], rules: Sequence[Rule], temperature: float = 0
    ) -> Verdicts:
        whole = [Question.material(response) for response in responses]
        fitted = [self._fit(*material) for material in whole]
        questions = [
            (material, self._question.messages(*material, quoted(rule.text)))
            for material in fitted
            for rule in rules
        ]
        ask = partial(self._ask, temperature=temperature)
        flat = [cell for _, cell in sorted(self._endpoint.each(ask, questions))]
        cells = [flat[start : start + len(rules)] for start in range(0, len(flat), len(rules))]
        return Verdicts(rules, cells, [a != b for a, b in zip(whole, fitted, strict=True)])

    def _fit(self, conversation: str, reply: str) -> tuple[str, str]:
        budget = self._config.max_tokens * _CHARS_PER_TOKEN
        limits = share_budget(len(conversation), len(reply), budget)
        return _shortened(conversation, limits[0]), _shortened(reply, limits[1])

    def _ask(self, question: tuple[tuple[str, str], list[Message]], temperature: float) -> Cell:
        material, messages = question
        options = {
            "max_tokens": 4,
            "temperature": temperature,
            "logprobs": True,
            "top_logprobs": 20,
        }
        try:
            return self._read(self._client.complete(messages, material, **options)["choices"][0])
        except RequestError as error:
            return str(error)
        except MALFORMED:
            return "the server's reply is not a chat completion"

    def _read(self, choice: dict[str, Any]) -> Cell:
        tokens = (choice.get("logprobs") or {}).get("content")
        if tokens and (top := tokens[0].get("top_logprobs")):
            words = [(each["token"].strip().lower(), each["logprob"]) for each in top]
            logprobs = [(_LABELS[word], logprob) for word, logprob in words if word in _LABELS]
            return read_labels(logprobs, self._config.min_label_mass)
        word = (choice["message"].get("content") or "").strip().removesuffix(".").lower()
        return float(_LABELS[word]) if word in _LABELS else "the answer is not Yes or No"


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else CUT_MARK.join(cut_middle(text, limit))
