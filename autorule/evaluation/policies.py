"""The prompts that an evaluation asks, and each policy's replies: from a model here, an endpoint,
a file of outputs or the pairs.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from autorule.core.config import DataConfig, EvalConfig, ServedModelConfig
from autorule.core.conversation import Response, Turn, stored
from autorule.core.errors import AutoRuleError, UsageError, first_line
from autorule.core.files import digest
from autorule.core.hardware import Detect
from autorule.core.markup import read_reply
from autorule.core.models import Pretrained
from autorule.core.readers import read_file
from autorule.data import PreferencePair, Split, Splits, load_splits
from autorule.data.pairs import Prompt, prompt_of, to_prompt
from autorule.data.replies import read_replies
from autorule.data.sources import is_mt_bench_test, locate
from autorule.llm import Endpoint, Generation, LanguageModel, Sampling, load_model
from autorule.llm.generation import Call, Journal, generation

ALPACA_EVAL = "alpaca-eval"

# In question order, ten to each, with the temperature that MT-Bench samples it at.
MT_BENCH_CATEGORIES = {
    "writing": 0.7, "roleplay": 0.7, "reasoning": 0.0, "math": 0.0,
    "coding": 0.0, "extraction": 0.0, "stem": 0.1, "humanities": 0.1,
}  # fmt: skip
_MT_BENCH_IDS = range(81, 161)

CHOSEN = "chosen"

_ENDPOINT = re.compile(r"(?:(?P<model>.+)@)??(?P<url>https?://.+)")


@dataclass(frozen=True)
class Item:
    id: str
    prompt: Prompt
    chosen: str | None = None
    # The rest is for MT-Bench's questions.
    question_id: int | None = None
    category: str | None = None
    follow_up: str | None = None
    references: tuple[str, ...] = ()

    @property
    def instruction(self) -> str:
        return self.prompt[-1]["content"]


def load_items(settings: EvalConfig, data: DataConfig, seed: int, own: Splits | None) -> list[Item]:
    """All of a prompt-only source, and the test split of one with pairs."""
    source, count = settings.source, settings.prompts
    if source and not _is_same_source(source, data.source):
        # How the pairs are laid out says nothing about another source.
        data = DataConfig(**data.model_dump(exclude={"map", "subset", "split", "revision"}))
    if questions := _mt_bench_questions(settings, data):
        return [_question(row, where) for where, row in questions][:count]
    source = str(alpaca_eval_file()) if source == ALPACA_EVAL else source
    data = data.model_copy(update={"source": source or data.source})
    if data.source is None and not own:
        return _items(_prompts_of_a_file(settings))[:count]
    splits = own if own and not source else load_splits(data, seed, for_training=False)
    # A run's own prompt-only data was trained on, but for its test split.
    if splits.has_pairs or not source:
        return _items([*(splits.test.pairs or splits.test.prompts)])[:count]
    parts = [part for part in splits.parts.values() if part.source is splits.train.source]
    whole = Split([entry for part in parts for entry in part.entries], splits.train.source)
    return _items([*whole.sample(count, seed).stream()])


def _prompts_of_a_file(settings: EvalConfig) -> list[Prompt]:
    for spec in filter(None, (settings.baseline, *settings.policies)):
        if os.path.isfile(spec):
            return [each.response.context for each in read_replies(spec, {})]
    raise UsageError("No prompts are named. Pass --prompts, or a file of replies as a --policy.")


def _is_same_source(prompts: str, pairs: str | None) -> bool:
    """With no pairs named, the data settings can only be meant for the prompts."""
    return pairs is None or Path(prompts).expanduser().resolve() == Path(pairs).resolve()


def alpaca_eval_file() -> Path:
    """Its 805 instructions, with the outputs of AlpacaEval 2's baseline."""
    from huggingface_hub import hf_hub_download

    name = "alpaca_eval_gpt4_baseline.json"
    try:
        return Path(hf_hub_download("tatsu-lab/alpaca_eval", name, repo_type="dataset"))
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise AutoRuleError(
            f"Could not download AlpacaEval: {first_line(error)}\n"
            f"Check your connection, or give the path of a copy of {name}."
        ) from None


def _items(examples: list[Any]) -> list[Item]:
    items: dict[str, Item] = {}
    for each in examples:
        is_pair = isinstance(each, PreferencePair)
        prompt = each.prompt + stored(each.chosen[:-1]) if is_pair else prompt_of(each)
        item = Item(digest(prompt), prompt, each.chosen[-1].written if is_pair else None)
        items.setdefault(item.id, item)
    return list(items.values())


def _mt_bench_questions(settings: EvalConfig, data: DataConfig) -> list[tuple[str, Any]]:
    """From FastChat's question file, or from the conversations that people voted on."""
    source, questions = settings.source or "", {}
    if source == "mt-bench":
        for where, row in locate(source, data, len)["human"]():
            turns = [m["content"] for m in row["conversation_a"] if m["role"] == "user"]
            questions[row["question_id"]] = (
                where,
                {"question_id": row["question_id"], "turns": turns},
            )
    elif source.endswith(".jsonl") and Path(source).is_file():
        for where, row in read_file(Path(source), len):
            if isinstance(row, UsageError) and questions:
                raise row
            if not (
                isinstance(row, dict) and type(row.get("question_id")) is int and "turns" in row
            ):
                return []
            questions[row["question_id"]] = where, row
    is_halved = settings.mt_bench == "test" and all(n in _MT_BENCH_IDS for n in questions)
    return [q for _, q in sorted(questions.items()) if not is_halved or is_mt_bench_test(q[1])]


def _question(row: dict[str, Any], where: str) -> Item:
    turns, number = row["turns"], row["question_id"]
    if not (isinstance(turns, list) and turns and all(isinstance(each, str) for each in turns)):
        raise UsageError(f"{where}: `turns` must be a list of texts. Fix it.")
    by_number = [*MT_BENCH_CATEGORIES][(number - 81) // 10] if number in _MT_BENCH_IDS else "other"
    return Item(
        id=str(number),
        prompt=to_prompt(turns[0], where),
        question_id=number,
        category=str(row.get("category") or by_number),
        follow_up=turns[1] if len(turns) > 1 else None,
        references=tuple(map(str, row.get("reference") or ())),
    )


@dataclass(frozen=True)
class Reply:
    item: Item
    turn: int
    response: Response
    cut_short: bool


class Policy:
    def __init__(
        self,
        spec: str,
        settings: EvalConfig,
        template_kwargs: Mapping[str, Any],
        name: str | None = None,
        revision: str | None = None,
    ) -> None:
        self._settings, self._template_kwargs, self.name = settings, template_kwargs, name or spec
        self._origin: Endpoint | Pretrained | dict[str, Response] | None = None
        if served := _ENDPOINT.fullmatch(spec):
            shared = settings.model_dump(include={"api_key_env", "extra_body", "price"})
            server = ServedModelConfig.parse(served.groupdict() | shared, "--policy")
            self._origin = Endpoint(server, "policy")
            self.name = self._origin.identity
        elif spec == ALPACA_EVAL or Path(spec).is_file():
            path = alpaca_eval_file() if spec == ALPACA_EVAL else Path(spec)
            responses = [each.response for each in read_replies(str(path), {})]
            self._origin = {_key(each.context): each for each in responses}
            self._by_prompt = {_key(each.prompt): each for each in responses}
        elif spec != CHOSEN:
            self._origin = Pretrained(spec, revision)

    @property
    def identity(self) -> str:
        origin = self._origin
        if isinstance(origin, Endpoint):
            # Two servers may hold two checkpoints under one name, and here that is the question.
            extra = origin.extra_body
            return f"{origin.identity}@{digest([*origin.urls, *extra.items()])[:8]}"
        if isinstance(origin, Pretrained):
            return origin.identity
        return f"replies@{digest(origin and {key: _all_of(each) for key, each in origin.items()})}"

    def reply(
        self,
        items: Sequence[Item],
        file: Path,
        hardware: Detect,
        seed: int,
    ) -> tuple[list[Reply], list[str]]:
        """The replies that came, and the reason for each that did not."""
        identity, journal = self.identity, Journal(partial(self._load, hardware))

        replies: list[Reply] = []
        failures: list[str] = []
        asked = [(item, item.prompt) for item in items]
        answers: list[tuple[Generation, Sequence[Turn]]]
        for turn in (1, 2):
            if isinstance(self._origin, Endpoint | Pretrained):
                questions = [(prompt, self._sampling(item, seed)) for item, prompt in asked]
                calls = [Call(digest([identity, how.key, q]), q, how) for q, how in questions]
                made = map(generation, journal.ask(calls, file, f"sample {self.name}"))
                answers = [(each, (each.turn,)) for each in made]
            else:
                answers = [self._stored(item) for item, _ in asked] if turn == 1 else []
            new = [
                Reply(item, turn, Response.of(prompt, turns), answer.cut_short)
                for (item, prompt), (answer, turns) in zip(asked, answers, strict=False)
                if not answer.error
            ]
            replies += new
            failures += [answer.error for answer, _ in answers if answer.error]
            asked = [
                (
                    r.item,
                    (
                        *r.response.messages,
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
        sampling = Sampling(settings.max_tokens, temperature, seed)
        return sampling.with_template_kwargs(self._template_kwargs)

    def _stored(self, item: Item) -> tuple[Generation, Sequence[Turn]]:
        if isinstance(self._origin, dict):
            for key in (_key(item.prompt), item.instruction):
                if found := self._by_prompt.get(key):
                    return Generation(), found.turns
                if found := self._origin.get(key):  # Its earlier turns are this prompt's.
                    return Generation(), [found.answer]
            return Generation(error="the file lacks this prompt"), ()
        if item.chosen is None:
            raise UsageError("These prompts have no chosen replies. Name a policy as --baseline.")
        return Generation(), [read_reply(item.chosen)]

    def _load(self, hardware: Detect) -> LanguageModel:
        assert isinstance(self._origin, Endpoint | Pretrained)
        return load_model(self._origin, hardware, "policy", self._settings.batch_size)


def _all_of(response: Response) -> Any:
    return response.written if len(response.turns) == 1 else stored(response.turns)


def _key(prompt: Prompt) -> str:
    return prompt[0]["content"] if len(prompt) == 1 else digest(prompt)
