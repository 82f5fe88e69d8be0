"""Have the teacher fold near-duplicate rules together, in a bounded number of rounds."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autorule.core.config import ExtractConfig
from autorule.core.errors import AutoRuleError
from autorule.core.logs import logger
from autorule.core.models import Pretrained
from autorule.extraction import parsing
from autorule.extraction.teacher import Request, Row, Teacher
from autorule.llm import Generation, dry_run

if TYPE_CHECKING:
    from autorule.extraction.embedder import Embedder

_MAX_ROUNDS = 10
_STALLED = 0.9  # A round that keeps more than this share of its rules has found all it can.


@dataclass(frozen=True)
class Candidate:
    text: str
    pairs: frozenset[str]


def merge(
    teacher: Teacher,
    candidates: Iterable[Candidate],
    config: ExtractConfig,
    min_support: int,
    file: Path,
) -> list[Candidate]:
    """The merged rules, best supported first. There may still be more than `max_rules`."""
    rules = _fold_equal(candidates)
    harder = False
    embedder = _open_embedder(config, len(rules)) if teacher.style == "reasoning" else None
    for number in range(1, _MAX_ROUNDS + 1):
        if len(rules) < 2:
            break
        about = {"round": number, "harder": harder}
        if teacher.style == "small":
            merged, all_compared = _merge_by_subject(teacher, rules, about, file), True
        else:
            merged = _merge_lists(teacher, rules, embedder, config, about, file)
            all_compared = len(rules) <= config.merge_batch
        stalled = len(merged) > _STALLED * len(rules)
        rules = merged
        if all_compared or stalled:
            few_enough = sum(len(rule.pairs) >= min_support for rule in rules) <= config.max_rules
            if few_enough or (harder and stalled):
                break
            harder = True
    return sorted(rules, key=lambda rule: (-len(rule.pairs), rule.text))


def contradictions(teacher: Teacher, texts: Sequence[str], file: Path) -> list[tuple[str, str]]:
    """Rules that the teacher says no reply can meet together. A failed check is only warned of."""
    if "contradict" not in teacher.prompts or len(texts) < 2:
        return []

    def read(_: Request, answer: Generation) -> Row:
        return {"contradictions": parsing.number_pairs(answer.text, len(texts))}

    request = Request({"rules": texts}, teacher.prompts["contradict"].messages(rules=texts), "[]")
    (row,) = teacher.ask("contradict", [request], read, file, is_optional=True)
    return [(texts[a - 1], texts[b - 1]) for a, b in row["contradictions"]] if row else []


def _open_embedder(config: ExtractConfig, rules: int) -> "Embedder | None":
    if (
        dry_run.current()
        or not config.embedder
        or not (rules > config.merge_batch or config.min_similarity)
    ):
        return None
    from autorule.extraction.embedder import Embedder  # It imports torch.

    try:
        return Embedder(Pretrained(config.embedder))
    except AutoRuleError as error:
        if config.min_similarity:
            raise
        logger.warning(f"merging in alphabetical batches, which miss more duplicates. {error}")
        return None


def _batches(
    rules: list[Candidate], limit: int, embedder: "Embedder | None"
) -> list[list[Candidate]]:
    # Rules open with a verb, so even in alphabetical order some near-duplicates share a batch.
    ordered = sorted(rules, key=lambda rule: parsing.words(rule.text))
    if embedder:
        batches = embedder.batches([rule.text for rule in ordered], limit)
        return [[ordered[index] for index in batch] for batch in batches]
    size = math.ceil(len(ordered) / math.ceil(len(ordered) / limit))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def _merge_lists(
    teacher: Teacher,
    rules: list[Candidate],
    embedder: "Embedder | None",
    config: ExtractConfig,
    about: Row,
    file: Path,
) -> list[Candidate]:
    """The teacher rewrites the rules in batches, and says which went into which."""
    batches = _batches(rules, config.merge_batch, embedder)

    def request(batch: list[Candidate]) -> Request:
        texts = [rule.text for rule in batch]
        support = [len(rule.pairs) for rule in batch]
        target = min(config.max_rules, math.ceil(len(batch) / 2))
        messages = teacher.prompts["merge"].messages(
            rules=texts, support=support, harder=about["harder"], target=target
        )
        numbers = range(1, len(batch) + 1)
        halved = [{"rule": texts[n - 1], "from": [*numbers[n - 1 : n + 1]]} for n in numbers[::2]]
        return Request({**about, "rules": texts}, messages, json.dumps(halved))

    def read(request: Request, answer: Generation) -> Row:
        return {"merged": parsing.merged_groups(answer.text, len(request.about["rules"]))}

    merged: list[Candidate] = []
    rows = teacher.ask("merge", list(map(request, batches)), read, file)
    for batch, row in zip(batches, rows, strict=True):
        groups = row["merged"] if row else []
        if embedder and config.min_similarity and not about["harder"]:
            groups = [_near(group, batch, embedder, config.min_similarity) for group in groups]
        if teacher.style == "reasoning":
            groups = _sound(groups, batch)
        merged += [_join(group["rule"], [batch[n - 1] for n in group["from"]]) for group in groups]
        absorbed = {number for group in groups for number in group["from"]}
        merged += [rule for number, rule in enumerate(batch, 1) if number not in absorbed]
    return _fold_equal(merged)


def _near(group: Row, batch: list[Candidate], embedder: "Embedder", least: float) -> Row:
    """The group without its strays. Round after round, they would fold all rules into a few."""
    numbers = group["from"]
    alike = embedder.similarities(group["rule"], [batch[number - 1].text for number in numbers])
    return {**group, "from": [n for n, each in zip(numbers, alike, strict=True) if each >= least]}


def _sound(groups: list[Row], batch: list[Candidate]) -> list[Row]:
    """The groups without a teacher's usual slips: two qualities glued into one rule, and a rule
    put in two groups, where its pairs would count twice. Only a compound rule may be split so."""
    compound = {number for number, rule in enumerate(batch, 1) if _is_compound(rule.text)}
    sound, taken = [], set[int]()
    for group in groups:
        members = set(group["from"]) - taken
        if not members or (_is_compound(group["rule"]) and not members & compound):
            continue
        plain = [batch[number - 1] for number in members - compound]
        text = _commonest_wording(plain) if plain and _is_compound(group["rule"]) else group["rule"]
        sound.append({"rule": text, "from": members})
        taken |= members - compound
    return sound


def _merge_by_subject(
    teacher: Teacher, rules: list[Candidate], about: Row, file: Path
) -> list[Candidate]:
    """The teacher names each rule's subject. Rules with one name take the commonest wording."""
    prompt = teacher.prompts["merge"]
    requests = [
        Request(
            {**about, "rule": rule.text},
            prompt.messages(rule=rule.text, harder=about["harder"]),
            "one subject",
        )
        for rule in rules
    ]
    rows = teacher.ask("merge", requests, lambda _, a: {"subject": parsing.subject(a.text)}, file)
    groups = defaultdict(list)
    for rule, row in zip(rules, rows, strict=True):
        groups[row["subject"] if row else rule].append(rule)
    return [_join(_commonest_wording(group), group) for group in groups.values()]


def _is_compound(text: str) -> bool:
    return "and" in parsing.words(text)


def _fold_equal(rules: Iterable[Candidate]) -> list[Candidate]:
    """Rules that differ only in case or punctuation need no model."""
    groups = defaultdict(list)
    for rule in rules:
        groups[tuple(parsing.words(rule.text))].append(rule)
    return [_join(_commonest_wording(group), group) for group in groups.values()]


def _commonest_wording(rules: Sequence[Candidate]) -> str:
    return min(rules, key=lambda rule: (-len(rule.pairs), len(rule.text), rule.text)).text


def _join(text: str, rules: Sequence[Candidate]) -> Candidate:
    return Candidate(text, frozenset(pair for rule in rules for pair in rule.pairs))
