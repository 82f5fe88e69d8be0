"""Reason about why each pair's winner won, extract the rules implied, and foresee the cost."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from autorule.core.chat import Message, as_scored
from autorule.core.config import ExtractConfig
from autorule.data import PreferencePair
from autorule.extraction import parsing
from autorule.extraction.teacher import Request, Row, Teacher
from autorule.llm import Generation

Source = Literal["chain", "explanation"]
_CHARS_PER_TOKEN = 4
_RULE_TOKENS = 16
# Guesses for each prompt set: the tokens of an answer with its reasoning, and a pair's rules.
_USUAL = {"reasoning": (1500, 3), "paper": (1500, 5), "small": (16, 1)}


def reason_request(teacher: Teacher, pair: PreferencePair, include_thinking: bool) -> Request:
    # A teacher that always saw the winner first would learn to explain the position.
    winner = random.Random(f"{teacher.sampling.seed}{pair.id}").choice("AB")
    sides = as_scored((pair.chosen_response, pair.rejected_response), include_thinking)
    chosen, rejected = (side.text for side in sides)
    a, b = (side.messages[len(pair.prompt) :] for side in sides[:: 1 if winner == "A" else -1])
    messages = teacher.prompts["reason"].messages(
        prompt=pair.prompt,
        a=a,
        b=b,
        winner=winner,
        only_in_winner=_only_in(chosen, rejected),
        only_in_loser=_only_in(rejected, chosen),
    )
    return Request({"pair": pair.id, "winner": winner}, messages)


def reason(teacher: Teacher, requests: Sequence[Request], file: Path) -> list[Row]:
    """Rows of `pair`, `winner`, `chain`, `explanation`, and whether the label is `disputed`."""

    def read(_: Request, answer: Generation) -> Row:
        if not answer.text:
            raise parsing.UnreadableError("the answer is empty")
        explanation, is_disputed = parsing.dispute(answer.text)
        return {"chain": answer.reasoning, "explanation": explanation, "disputed": is_disputed}

    return [row for row in teacher.ask("reason", requests, read, file) if row]


def extract(teacher: Teacher, chains: Sequence[Row], source: Source, file: Path) -> list[Row]:
    """Rows of `pair`, `rules`, and the `source` that they were really taken from."""

    def request(row: Row) -> Request:
        used = source if row[source] else "explanation"
        messages = teacher.prompts["extract"].messages(analysis=row[used], winner=row["winner"])
        return Request({"pair": row["pair"], "source": used}, messages)

    def read(_: Request, answer: Generation) -> Row:
        return {"rules": parsing.rule_list(answer.text)}

    return [row for row in teacher.ask("extract", list(map(request, chains)), read, file) if row]


def _only_in(text: str, other: str) -> str:
    shared = set(parsing.sentences(other))
    return " ".join(sentence for sentence in parsing.sentences(text) if sentence not in shared)


@dataclass(frozen=True)
class Step:
    name: str
    calls: int
    prompt_tokens: int
    output_tokens: int
    most_output_tokens: int


def expect(teacher: Teacher, requests: Sequence[Request], settings: ExtractConfig) -> list[Step]:
    limit = teacher.sampling.max_tokens
    answer, rules_a_pair = _USUAL[teacher.style]
    answer, rules = min(answer, limit), len(requests) * rules_a_pair
    reasoning = sum(_tokens(request.messages) for request in requests)
    extracting = len(requests) * (
        _tokens(teacher.prompts["extract"].messages(analysis="", winner="A")) + answer
    )
    # Supposing that each round halves the rules, merging reads them all about twice.
    batches = math.ceil(2 * rules / settings.merge_batch)
    merges = rules if teacher.style == "small" else batches
    frame = teacher.prompts["merge"].messages(rules=[], support=[], rule="", harder=False, target=1)
    work = {
        "reason": (len(requests), reasoning),
        "extract": (len(requests), extracting),
        "merge": (merges, merges * _tokens(frame) + 2 * rules * _RULE_TOKENS),
    }
    if "contradict" in teacher.prompts:
        listed = min(rules, settings.max_rules) * _RULE_TOKENS
        work["contradict"] = (1, _tokens(teacher.prompts["contradict"].messages(rules=[])) + listed)
    return [Step(name, n, read, n * answer, n * limit) for name, (n, read) in work.items()]


def _tokens(messages: Sequence[Message]) -> int:
    return sum(len(message["content"].encode()) for message in messages) // _CHARS_PER_TOKEN
