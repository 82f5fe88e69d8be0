"""A server as the judge. vLLM takes one request a response, and gives one token a verdict.
Any other OpenAI-compatible server is asked through chat completions.
"""

import copy
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from autorule.core.config import JudgeConfig
from autorule.core.conversation import Message, Response
from autorule.core.errors import AutoRuleError, RequestError
from autorule.core.models import Pretrained
from autorule.judge.backends.question import Question, QuestionTokenizer, read_labels
from autorule.judge.verdicts import Answers, Asked, Cell, Verdicts
from autorule.llm import Endpoint, Generation
from autorule.llm.replies import MALFORMED, RejectedError
from autorule.llm.served import ChatClient, read_generation
from autorule.rules import Rule

_MAX_PROMPTS = 1024  # vLLM's limit for one request.
_USUAL_BLOCK, _LARGEST_PADDED_BLOCK = 16, 128

_LABELS = {"yes": True, "no": False}
_MARKUP = " \t\n*_`#\"'.,:!"
# It opens a line and stands apart: "Yes. The reply" is one, and "No apology is made" is not.
_VERDICT = re.compile(
    r"^[ *_`#\"']*(?:(?:answer|verdict)[ *_:]+)?(yes|no)[ *_`\"']*(?:$|[.,:;!(\u2013\u2014]|- )"
    r"(?! *(?:but|and|or) (?:yes|no)\b)",
    re.IGNORECASE | re.MULTILINE,
)
_TOKEN_LIMITS = [4, 16, 4096]  # For a word, for a provider's minimum, and for thinking first.
_LIMIT = re.compile(r"max_?\w*tokens", re.IGNORECASE)


def prefix_cache_counters(endpoint: Endpoint) -> tuple[int, int]:
    """Prompt tokens that the servers have been sent so far, and those that their cache held."""
    return counter(endpoint, "prefix_cache_queries"), counter(endpoint, "prefix_cache_hits")


def counter(endpoint: Endpoint, name: str) -> int:
    return int(sum(sample.value for sample in _samples(endpoint, f"{name}_total")))


def _samples(endpoint: Endpoint, name: str) -> list[Any]:
    lines = [line for line in endpoint.metrics().splitlines() if line.startswith(f"vllm:{name}")]
    return [
        s for family in text_string_to_metric_families("\n".join(lines)) for s in family.samples
    ]


class VllmJudge:
    cache_name = "VllmJudge"

    def __init__(self, endpoint: Endpoint, config: JudgeConfig) -> None:
        self._endpoint, self._config = endpoint, config
        self._tokenizing = threading.Lock()
        # `root` is what the server loaded, where the served name is an alias.
        name = config.tokenizer or endpoint.card.get("root") or endpoint.model
        try:
            tokenizer = Pretrained(name, config.revision).chat_tokenizer("judge")
        except AutoRuleError as error:
            hint = "Only its tokenizer is needed here; --set judge.tokenizer=NAME names a copy."
            raise type(error)(f"{error}\n{hint}") from None
        context = endpoint.card.get("max_model_len") or tokenizer.model_max_length
        self.block_size = config.block_size or self._server_block_size()
        self._tokenize = QuestionTokenizer(config, tokenizer, context, self.block_size)

    def judge(self, responses: Sequence[Response], rules: Sequence[Rule]) -> Verdicts:
        return Verdicts.collected(
            rules, len(responses), self.arriving([(each, rules) for each in responses])
        )

    def arriving(self, asked: Sequence[Asked]) -> Iterator[Answers]:
        for row, (cells, is_cut) in self._endpoint.each(lambda a: self._judge_one(*a), asked):
            yield {(row, at): (cell, is_cut) for at, cell in enumerate(cells)}

    def reads_whole(self, response: Response, rules: Sequence[Rule]) -> bool:
        with self._tokenizing:
            return self._tokenize.reads_whole(response, rules)

    def _server_block_size(self) -> int:
        sizes = [
            s.labels.get("block_size", "") for s in _samples(self._endpoint, "cache_config_info")
        ]
        size = int(sizes[0]) if sizes and sizes[0].isdigit() else _USUAL_BLOCK
        # Hybrid-attention models have huge blocks, and may share nothing whatever is sent.
        return size if size <= _LARGEST_PADDED_BLOCK else 1

    def _judge_one(self, response: Response, rules: Sequence[Rule]) -> tuple[list[Cell], bool]:
        with self._tokenizing:  # A fast tokenizer is not safe across threads.
            questions = self._tokenize(response, rules)
        prompts = [questions.prefix + branch for branch in questions.branches]
        # By the prompt alone, so that a group of rollouts shares that too.
        cells = [
            cell
            for start in range(0, len(prompts), _MAX_PROMPTS)
            for cell in self._ask(prompts[start : start + _MAX_PROMPTS], response.prompt)
        ]
        return cells, questions.shortened

    def _ask(self, prompts: list[list[int]], affinity: Any) -> list[Cell]:
        count = len(prompts)
        request = {
            "prompt": prompts,
            "max_tokens": 1,
            "temperature": 0,
            "logprobs": 1,
            "logprob_token_ids": list(self._tokenize.labels),
            "return_tokens_as_token_ids": True,
        }
        try:
            choices = self._endpoint.post("completions", request, affinity)["choices"]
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
        return Verdicts.collected(
            rules, len(responses), self.arriving([(each, rules) for each in responses])
        )

    def arriving(self, asked: Sequence[Asked]) -> Iterator[Answers]:
        whole = [Question.material(response) for response, _ in asked]
        fitted = [self._question.roughly_fitted(response) for response, _ in asked]
        places = [(row, at) for row, (_, rules) in enumerate(asked) for at in range(len(rules))]
        questions = [
            (material, self._question.messages(*material, self._question.statement(rule)))
            for material, (_, rules) in zip(fitted, asked, strict=True)
            for rule in rules
        ]
        for number, cell in self._endpoint.each(self._ask, questions):
            row, at = places[number]
            yield {(row, at): (cell, whole[row] != fitted[row])}

    def reads_whole(self, response: Response, rules: Sequence[Rule]) -> bool:
        return self._question.roughly_reads_whole(response)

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
        # Markup may come first, as in **Yes**.
        first = next(
            (each for each in tokens or () if re.search(r"\w", each.get("token", "?"))), None
        )
        first = first or (tokens[0] if tokens else None)
        # After thinking, the first token is not the verdict, and the verdict is all but certain.
        if first and not answer.reasoning and (top := first.get("top_logprobs")):
            words = [(each["token"].strip(_MARKUP).lower(), each["logprob"]) for each in top]
            logprobs = [(_LABELS[word], logprob) for word, logprob in words if word in _LABELS]
            cell = read_labels(logprobs, self._config.min_label_mass)
            if first.get("token", "").strip(_MARKUP).lower() not in ("answer", "verdict"):
                return cell
        said = {found[1].lower() for found in _VERDICT.finditer(answer.text)}
        return float(_LABELS[said.pop()]) if len(said) == 1 else "the answer is not Yes or No"
