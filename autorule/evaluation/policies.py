"""Get each policy's replies: from a model here, an endpoint, a file of outputs or the pairs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from autorule.core.chat import Response, join_thinking
from autorule.core.config import Config, ServedModelConfig
from autorule.core.errors import UsageError
from autorule.core.files import digest
from autorule.core.models import Pretrained
from autorule.data.readers import read_records
from autorule.evaluation.items import ALPACA_EVAL, MT_BENCH_CATEGORIES, Item, alpaca_eval_file
from autorule.llm import Endpoint, Generation, LanguageModel, Sampling, journal, open_model

CHOSEN = "chosen"

_ENDPOINT = re.compile(r"(?:(?P<model>.+)@)??(?P<url>https?://.+)")


@dataclass(frozen=True)
class Reply:
    item: Item
    turn: int
    response: Response
    cut_short: bool


class Policy:
    def __init__(
        self, spec: str, config: Config, name: str | None = None, revision: str | None = None
    ) -> None:
        self._config, self.name = config, name or spec
        self._origin: Endpoint | Pretrained | dict[str, str] | None = None
        if served := _ENDPOINT.fullmatch(spec):
            values = {
                **served.groupdict(),
                **config.eval.model_dump(include={"api_key_env", "extra_body"}),
            }
            self._origin = Endpoint(ServedModelConfig.parse(values, "--policy"), "policy")
            self.name = self._origin.identity
        elif spec == ALPACA_EVAL or Path(spec).is_file():
            path = alpaca_eval_file() if spec == ALPACA_EVAL else Path(spec)
            rows = (row for _, row in read_records(path, "instruction", "output"))
            self._origin = {str(row["instruction"]): str(row["output"] or "") for row in rows}
        elif spec != CHOSEN:
            self._origin = Pretrained(spec, revision)

    @property
    def identity(self) -> str:
        origin = self._origin
        if isinstance(origin, Endpoint):
            # Two servers may hold two checkpoints under one name, and here that is the question.
            extra = self._config.eval.extra_body
            return f"{origin.identity}@{digest([*origin.urls, *extra.items()])[:8]}"
        return origin.identity if isinstance(origin, Pretrained) else f"replies@{digest(origin)}"

    def reply(self, items: Sequence[Item], file: Path) -> tuple[list[Reply], list[str]]:
        """The replies that came, and the reason for each that did not."""
        load, identity = cache(self._load), self.identity
        replies: list[Reply] = []
        failures: list[str] = []
        asked = [(item, item.prompt) for item in items]
        for turn in (1, 2):
            if isinstance(self._origin, Endpoint | Pretrained):
                questions = [(prompt, self._sampling(item)) for item, prompt in asked]
                answers = journal.ask(identity, load, questions, file, f"sample {self.name}")
            else:
                answers = [self._stored(item) for item, _ in asked] if turn == 1 else []
            new = [
                Reply(item, turn, Response(prompt, self._text(answer)), answer.cut_short)
                for (item, prompt), answer in zip(asked, answers, strict=False)
                if not answer.error
            ]
            replies += new
            failures += [answer.error for answer in answers if answer.error]
            asked = [
                (
                    r.item,
                    (
                        *r.response.without_thinking().messages,
                        {"role": "user", "content": r.item.follow_up},
                    ),
                )
                for r in new
                if r.item.follow_up
            ]
        return replies, failures

    def _text(self, answer: Generation) -> str:
        is_wanted = self._config.reward.include_thinking
        return join_thinking(answer.reasoning, answer.text) if is_wanted else answer.text

    def _sampling(self, item: Item) -> Sampling:
        settings = self._config.eval
        temperature = MT_BENCH_CATEGORIES.get(item.category or "", settings.temperature)
        return Sampling(settings.max_tokens, temperature, self._config.seed)

    def _stored(self, item: Item) -> Generation:
        if isinstance(self._origin, dict):
            text = self._origin.get(item.instruction)
        elif (text := item.chosen) is None:
            raise UsageError("These prompts have no chosen replies. Name a policy as --baseline.")
        return Generation(error="the file lacks this prompt") if text is None else Generation(text)

    def _load(self) -> LanguageModel:
        assert isinstance(self._origin, Endpoint | Pretrained)
        return open_model(self._origin, self._config, "policy", self._config.eval.batch_size)
