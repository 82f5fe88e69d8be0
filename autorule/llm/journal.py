"""Ask a model many things, saving each answer as it arrives, so that a rerun asks what is left."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from autorule.core import gaps
from autorule.core.chat import Message
from autorule.core.files import append_jsonl, digest, recover_jsonl, write_jsonl
from autorule.llm.generation import Generation, LanguageModel, Sampling, generate_with_progress

Row = dict[str, Any]


class UnreadableError(ValueError):
    """An answer that cannot be used. It is not saved, so it is asked for again."""


def whole(answer: Generation) -> Row:
    return {"text": answer.text, "reasoning": answer.reasoning, "cut_short": answer.cut_short}


def generation(row: Row | str) -> Generation:
    """The reverse of `whole`."""
    if isinstance(row, str):
        return Generation(error=row)
    return Generation(row["text"], row.get("reasoning", ""), row["cut_short"])


@dataclass(frozen=True)
class Call:
    key: str  # What its row is saved under.
    messages: Sequence[Message]
    sampling: Sampling
    read: Callable[[Generation], Row] = whole
    about: Row = field(default_factory=dict)  # Saved too. Equal questions differ only in this.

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
        gaps.note(found)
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
                yield from ((call, answer) for call in groups[at])


def failures(rows: Sequence[Row | str]) -> Counter[str]:
    return Counter(row for row in rows if isinstance(row, str))
