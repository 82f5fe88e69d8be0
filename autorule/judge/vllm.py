"""A vLLM server as the judge: one request a response, one token a verdict."""

from collections.abc import Sequence
from typing import Any

from autorule.chat import Response
from autorule.config import JudgeConfig
from autorule.errors import AutoRuleError, RequestError
from autorule.judge.question import QuestionTokenizer, TokenizedQuestions, read_labels
from autorule.judge.verdicts import Cell, Verdicts
from autorule.llm.endpoint import MALFORMED, Endpoint
from autorule.models import Pretrained
from autorule.rules import Rule


class VllmJudge:
    def __init__(self, endpoint: Endpoint, config: JudgeConfig) -> None:
        self._endpoint, self._config = endpoint, config
        # `root` is what the server loaded, where the served name is an alias.
        name = config.tokenizer or endpoint.card.get("root") or endpoint.model
        try:
            tokenizer = Pretrained(name, config.revision).chat_tokenizer("judge")
        except AutoRuleError as error:
            hint = "Only its tokenizer is needed here; --set judge.tokenizer=NAME names a copy."
            raise type(error)(f"{error}\n{hint}") from None
        context = endpoint.card.get("max_model_len") or tokenizer.model_max_length
        self._tokenize = QuestionTokenizer(config, tokenizer, context)

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        questions = [self._tokenize(response, rules) for response in responses]
        cells = [row for _, row in sorted(self._endpoint.each(self._ask, questions))]
        return Verdicts(rules, cells, [each.shortened for each in questions])

    def _ask(self, questions: TokenizedQuestions) -> list[Cell]:
        count = len(questions.branches)
        request = {
            "prompt": [questions.prefix + branch for branch in questions.branches],
            "max_tokens": 1,
            "temperature": 0,
            "logprobs": 1,
            "logprob_token_ids": list(self._tokenize.labels),
            "return_tokens_as_token_ids": True,
        }
        try:
            choices = self._endpoint.post("completions", request)["choices"]
            by_index = {choice["index"]: choice for choice in choices}
            return [self._read(by_index[index]) for index in range(count)]
        except RequestError as error:
            return [str(error)] * count
        except MALFORMED:
            return ["the server's reply lacks the log-probabilities of Yes and No"] * count

    def _read(self, choice: dict[str, Any]) -> Cell:
        top = choice["logprobs"]["top_logprobs"][0]
        labels = self._tokenize.labels.items()
        logprobs = [(label, top[f"token_id:{token}"]) for token, label in labels]
        return read_labels(logprobs, self._config.min_label_mass)
