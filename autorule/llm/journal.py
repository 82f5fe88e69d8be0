"""Ask a model many things, saving each answer so that a rerun asks only what is left."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from autorule.core.chat import Message
from autorule.core.files import append_jsonl, digest, recover_jsonl
from autorule.llm import Generation, LanguageModel, Sampling, generate_with_progress

Question = tuple[Sequence[Message], Sampling]


def ask(
    identity: str,
    load: Callable[[], LanguageModel],
    questions: Sequence[Question],
    file: Path,
    label: str,
    is_usable: Callable[[Generation], Any] = lambda answer: True,
) -> list[Generation]:
    """The model is loaded only if something is left. Failures are not saved."""
    keys = [digest([identity, sampling.key, messages]) for messages, sampling in questions]
    answers = {
        row["key"]: Generation(row["text"], row.get("reasoning", ""), row["cut_short"])
        for row in recover_jsonl(file)
    }
    waiting: dict[Sampling, dict[str, Sequence[Message]]] = defaultdict(dict)
    for key, (messages, sampling) in zip(keys, questions, strict=True):
        if key not in answers:
            waiting[sampling][key] = messages
    for sampling, group in waiting.items():
        order = list(group)
        for at, answer in generate_with_progress(load(), [*group.values()], sampling, label):
            answers[order[at]] = answer
            if not answer.error and is_usable(answer):
                row = {"key": order[at], "text": answer.text, "cut_short": answer.cut_short}
                append_jsonl(file, {**row, "reasoning": answer.reasoning})
    return [answers[key] for key in keys]
