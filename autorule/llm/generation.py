"""What every language model takes and returns, and the journal that saves each answer as it
arrives, so that a rerun asks only what is left.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from autorule.core.conversation import Message, Turn
from autorule.core.errors import note_incomplete
from autorule.core.files import append_jsonl, digest, recover_jsonl, write_jsonl
from autorule.core.logs import progress_bar
from autorule.core.markup import read_reply
from autorule.llm import dry_run

OnToken = Callable[[], None]  # Told of each token that is written in this process.

_USUAL_ANSWER, _USUAL_CHAIN = 400, 1500  # Tokens.
_placeholders = count()

Row = dict[str, Any]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    thinking: bool | None = None  # For a model that can do either. None leaves it to the model.
    thinking_tokens: int | None = None  # A chain is closed here, and the answer must follow.
    template_kwargs: str | None = None  # For the chat template, as JSON.

    def with_template_kwargs(self, given: Mapping[str, Any]) -> "Sampling":
        return replace(self, template_kwargs=json.dumps(given, sort_keys=True) if given else None)

    @property
    def key(self) -> dict[str, Any]:
        """What an answer is saved under. Unset fields are left out, so a new one moves none."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Generation:
    text: str = ""
    reasoning: str = ""
    cut_short: bool = False  # It reached the token limit.
    error: str | None = None  # Why there is no output.
    tokens: tuple[int, int] = (0, 0)  # Read and written, where the model says.
    shows_reasoning: bool = False  # As `Turn.shows_thinking`.

    @classmethod
    def of(cls, turn: Turn, cut_short: bool, tokens: tuple[int, int]) -> "Generation":
        text = "\n".join(each.message["content"] for each in (*turn.steps, turn)).strip()
        reasoning = "\n".join(each.thinking for each in (*turn.steps, turn)).strip()
        return cls(text, reasoning, cut_short, None, tokens, turn.shows_thinking)

    @property
    def turn(self) -> Turn:
        turn = read_reply(self.text)
        if not self.reasoning:
            return turn
        return turn._replace(
            thinking=self.reasoning, shows_thinking=self.shows_reasoning, marked_by="field"
        )


class LanguageModel(Protocol):
    def generate(
        self,
        conversations: Sequence[Sequence[Message]],
        sampling: Sampling,
        on_token: OnToken = ...,
    ) -> Iterator[tuple[int, Generation]]:
        """Yield each conversation's index and reply as it finishes, so callers can save it."""
        ...


@dataclass(frozen=True)
class CountingModel:
    """For a dry run. Its answers all differ, so that the questions about them are all counted."""

    meter: dry_run.Meter

    def generate(
        self,
        conversations: Sequence[Sequence[Message]],
        sampling: Sampling,
        on_token: OnToken = lambda: None,
    ) -> Iterator[tuple[int, Generation]]:
        limit = sampling.max_tokens
        likely = min(limit, _USUAL_CHAIN if sampling.thinking else _USUAL_ANSWER)
        for index, messages in enumerate(conversations):
            self.meter.add(1, dry_run.tokens(messages), likely, limit)
            yield index, Generation(f"{next(_placeholders)}" + " abc" * likely)


def generate_with_progress(
    model: LanguageModel, conversations: Sequence[Sequence[Message]], sampling: Sampling, label: str
) -> Iterator[tuple[int, Generation]]:
    """The bar counts tokens too, since a batch of long answers takes minutes to finish any."""
    written = count(1)
    with progress_bar(label, len(conversations)) as bar, dry_run.step(label):

        def on_token() -> None:
            bar.set_postfix_str(f"{next(written):,} tokens written", refresh=False)
            bar.update(0)

        for answer in model.generate(conversations, sampling, on_token):
            yield answer
            bar.update()


class UnreadableError(ValueError):
    """An answer that cannot be used. It is not saved, so it is asked for again."""


def whole(answer: Generation) -> Row:
    row = {"text": answer.text, "reasoning": answer.reasoning, "cut_short": answer.cut_short}
    return row | ({"shows_reasoning": True} if answer.shows_reasoning else {})


def generation(row: Row | str) -> Generation:
    """The reverse of `whole`."""
    if isinstance(row, str):
        return Generation(error=row)
    shows = row.get("shows_reasoning", False)
    return Generation(
        row["text"], row.get("reasoning", ""), row["cut_short"], shows_reasoning=shows
    )


@dataclass(frozen=True)
class Call:
    key: str  # What its row is saved under.
    messages: Sequence[Message]
    sampling: Sampling
    read: Callable[[Generation], Row] = whole
    about: Row = field(default_factory=dict)  # Saved too. Equal questions differ only in this.
    placeholder: str | None = None  # A dry run's answer, where `read` would not take any text.

    @cached_property
    def question(self) -> str:
        return digest([self.sampling.key, self.messages])


class Journal:
    """The model is loaded only once a call has no saved row."""

    def __init__(self, load: Callable[[], LanguageModel]) -> None:
        self._load = cache(load)
        self._asked: dict[Path, dict[str, Row]] = defaultdict(dict)
        self.used = Counter(calls=0, prompt_tokens=0, output_tokens=0)

    def ask(self, calls: Sequence[Call], file: Path, label: str, tries: int = 1) -> list[Row | str]:
        """For each call, its row or the reason why it has none."""
        rows = {row["key"]: row for row in recover_jsonl(file)}
        errors: dict[str, str] = {}

        def save(call: Call, row: Row) -> None:
            rows[call.key] = {**row, **call.about, "key": call.key}
            append_jsonl(file, rows[call.key])

        # An outage can come between two calls with one question. Its answer is paid for.
        known = {call.question: rows[call.key] for call in calls if call.key in rows}
        for call in calls:
            if call.key not in rows and call.question in known:
                save(call, known[call.question])
        for attempt in range(tries):
            answered = False
            for call, answer in self._answers(
                [c for c in calls if c.key not in rows], attempt, label
            ):
                answered |= answer.error is None
                try:
                    if answer.error:
                        raise UnreadableError(answer.error)
                    save(call, call.about | call.read(answer))
                except UnreadableError as error:
                    errors[call.key] = str(error)
            if not answered:  # The client has already retried each call.
                break
        found = [rows.get(call.key) or errors[call.key] for call in calls]
        note_incomplete(found)
        self._asked[file] |= {row["key"]: row for row in found if isinstance(row, dict)}
        return found

    def tidy(self) -> None:
        """Leave each file with the rows that were used, in the order that they were asked for."""
        for file, rows in self._asked.items():
            write_jsonl(file, rows.values())

    def _answers(
        self, calls: list[Call], attempt: int, label: str
    ) -> Iterator[tuple[Call, Generation]]:
        """Equal questions are asked once."""
        alike: dict[Sampling, dict[str, list[Call]]] = defaultdict(lambda: defaultdict(list))
        for call in {call.key: call for call in calls}.values():
            alike[call.sampling][call.question].append(call)
        for sampling, by_question in alike.items():
            groups = list(by_question.values())
            questions = [group[0].messages for group in groups]
            reseeded = replace(sampling, seed=sampling.seed + attempt)
            for at, answer in generate_with_progress(self._load(), questions, reseeded, label):
                read, written = answer.tokens
                self.used.update(calls=1, prompt_tokens=read, output_tokens=written)
                if dry_run.current():
                    answer = Generation(groups[at][0].placeholder or answer.text)
                yield from ((call, answer) for call in groups[at])


def failures(rows: Sequence[Row | str]) -> Counter[str]:
    return Counter(row for row in rows if isinstance(row, str))
