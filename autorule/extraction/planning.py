"""Estimate an extraction's calls and tokens before any is paid for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autorule.chat import Message
from autorule.config import Config
from autorule.data import PreferencePair
from autorule.extraction.candidates import reason_request
from autorule.extraction.teacher import Teacher

_CHARS_PER_TOKEN = 4
_RULE_TOKENS = 16
# Guesses for each prompt set: the tokens of an answer with its reasoning, and a pair's rules.
_USUAL = {"reasoning": (1500, 3), "paper": (1500, 5), "small": (16, 1)}


@dataclass(frozen=True)
class Step:
    name: str
    calls: int
    prompt_tokens: int
    output_tokens: int
    most_output_tokens: int


def expect(teacher: Teacher, pairs: Sequence[PreferencePair], config: Config) -> list[Step]:
    limit = teacher.sampling.max_tokens
    answer, rules_a_pair = _USUAL[teacher.style]
    answer, rules = min(answer, limit), len(pairs) * rules_a_pair
    reasoning = sum(_tokens(reason_request(teacher, p, config.seed).messages) for p in pairs)
    extracting = len(pairs) * (
        _tokens(teacher.prompts["extract"].messages(analysis="", winner="A")) + answer
    )
    # Supposing that each round halves the rules, merging reads them all about twice.
    batches = math.ceil(2 * rules / config.extract.merge_batch)
    merges = rules if teacher.style == "small" else batches
    frame = teacher.prompts["merge"].messages(rules=[], support=[], rule="", harder=False, target=1)
    work = {
        "reason": (len(pairs), reasoning),
        "extract": (len(pairs), extracting),
        "merge": (merges, merges * _tokens(frame) + 2 * rules * _RULE_TOKENS),
    }
    if "contradict" in teacher.prompts:
        listed = min(rules, config.extract.max_rules) * _RULE_TOKENS
        work["contradict"] = (1, _tokens(teacher.prompts["contradict"].messages(rules=[])) + listed)
    return [Step(name, n, read, n * answer, n * limit) for name, (n, read) in work.items()]


def _tokens(messages: Sequence[Message]) -> int:
    return sum(len(message["content"].encode()) for message in messages) // _CHARS_PER_TOKEN
