"""Get each policy's replies: from a model here, an endpoint, a file of outputs or the pairs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from autorule.core.chat import Response, join_thinking
from autorule.core.config import EvalConfig, ServedModelConfig
from autorule.core.errors import UsageError
from autorule.core.files import digest
from autorule.core.hardware import Detect
from autorule.core.models import Pretrained
from autorule.data.pairs import Prompt
from autorule.data.replies import read_replies
from autorule.evaluation.items import ALPACA_EVAL, MT_BENCH_CATEGORIES, Item, alpaca_eval_file
from autorule.llm import Endpoint, Generation, LanguageModel, Sampling, load_model
from autorule.llm.forecast import Forecast, Rehearsal
from autorule.llm.journal import Call, Journal, generation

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
        self, spec: str, settings: EvalConfig, name: str | None = None, revision: str | None = None
    ) -> None:
        self._settings, self.name = settings, name or spec
        self._origin: Endpoint | Pretrained | dict[str, str] | None = None
        self._server = ServedModelConfig()
        if served := _ENDPOINT.fullmatch(spec):
            shared = settings.model_dump(include={"api_key_env", "extra_body", "price"})
            self._server = ServedModelConfig.parse(served.groupdict() | shared, "--policy")
            self._origin = Endpoint(self._server, "policy")
            self.name = self._origin.identity
        elif spec == ALPACA_EVAL or Path(spec).is_file():
            path = alpaca_eval_file() if spec == ALPACA_EVAL else Path(spec)
            responses = [each.response for each in read_replies(str(path), {})]
            self._origin = {_key(each.prompt): each.text for each in responses}
        elif spec != CHOSEN:
            self._origin = Pretrained(spec, revision)

    @property
    def identity(self) -> str:
        origin = self._origin
        if isinstance(origin, Endpoint):
            # Two servers may hold two checkpoints under one name, and here that is the question.
            extra = self._settings.extra_body
            return f"{origin.identity}@{digest([*origin.urls, *extra.items()])[:8]}"
        return origin.identity if isinstance(origin, Pretrained) else f"replies@{digest(origin)}"

    def reply(
        self,
        items: Sequence[Item],
        file: Path,
        hardware: Detect,
        seed: int,
        include_thinking: bool,
        forecast: Forecast | None = None,
    ) -> tuple[list[Reply], list[str]]:
        """The replies that came, and the reason for each that did not. A forecast only counts."""
        identity, load = self.identity, partial(self._load, hardware)
        journal = Rehearsal(forecast, self._server) if forecast else Journal(load)

        def text(answer: Generation) -> str:
            return join_thinking(answer.reasoning if include_thinking else "", answer.text)

        replies: list[Reply] = []
        failures: list[str] = []
        asked = [(item, item.prompt) for item in items]
        for turn in (1, 2):
            if isinstance(self._origin, Endpoint | Pretrained):
                questions = [(prompt, self._sampling(item, seed)) for item, prompt in asked]
                calls = [Call(digest([identity, how.key, q]), q, how) for q, how in questions]
                answers = list(map(generation, journal.ask(calls, file, f"sample {self.name}")))
            else:
                answers = [self._stored(item) for item, _ in asked] if turn == 1 else []
            new = [
                Reply(item, turn, Response(prompt, text(answer)), answer.cut_short)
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

    def _sampling(self, item: Item, seed: int) -> Sampling:
        settings = self._settings
        temperature = MT_BENCH_CATEGORIES.get(item.category or "", settings.temperature)
        return Sampling(settings.max_tokens, temperature, seed)

    def _stored(self, item: Item) -> Generation:
        if isinstance(self._origin, dict):
            text = self._origin.get(_key(item.prompt), self._origin.get(item.instruction))
        elif (text := item.chosen) is None:
            raise UsageError("These prompts have no chosen replies. Name a policy as --baseline.")
        return Generation(error="the file lacks this prompt") if text is None else Generation(text)

    def _load(self, hardware: Detect) -> LanguageModel:
        assert isinstance(self._origin, Endpoint | Pretrained)
        return load_model(self._origin, hardware, "policy", self._settings.batch_size)


def _key(prompt: Prompt) -> str:
    return prompt[0]["content"] if len(prompt) == 1 else digest(prompt)
