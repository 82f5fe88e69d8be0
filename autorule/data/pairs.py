"""Preference pairs, and their split by prompt into train, select and test."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from autorule.chat import Message, Response
from autorule.config import DataConfig
from autorule.files import digest

Prompt = tuple[Message, ...]


@dataclass(frozen=True)
class PreferencePair:
    """Two continuations of one prompt. Each ends with a reply, and may hold earlier turns."""

    prompt: Prompt
    chosen: tuple[Message, ...]
    rejected: tuple[Message, ...]

    @cached_property
    def id(self) -> str:
        return digest([self.prompt, self.chosen, self.rejected])[:12]

    @property
    def chosen_response(self) -> Response:
        return Response(self.prompt + self.chosen[:-1], self.chosen[-1]["content"])

    @property
    def rejected_response(self) -> Response:
        return Response(self.prompt + self.rejected[:-1], self.rejected[-1]["content"])

    @property
    def texts(self) -> list[str]:
        return [message["content"] for message in self.prompt + self.chosen + self.rejected]


# A row of prompt-only data is a bare prompt.
Example = PreferencePair | Prompt


def prompt_of(example: Example) -> Prompt:
    return example.prompt if isinstance(example, PreferencePair) else example


@dataclass(frozen=True)
class Split:
    pairs: tuple[PreferencePair, ...]
    prompts: tuple[Prompt, ...]  # Each once.

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Split":
        prompts = {digest(prompt): prompt for prompt in map(prompt_of, examples)}
        pairs = tuple(each for each in examples if isinstance(each, PreferencePair))
        return cls(pairs, tuple(prompts.values()))

    @cached_property
    def hash(self) -> str:
        return digest([pair.id for pair in self.pairs] or self.prompts)


@dataclass(frozen=True)
class Splits:
    name: str
    revision: str
    train: Split
    select: Split
    test: Split
    dropped: Counter[str]

    def __str__(self) -> str:
        parts = (self.train, self.select, self.test)
        unit = "pairs" if any(part.pairs for part in parts) else "prompts"
        train, select, test = (len(getattr(part, unit)) for part in parts)
        drops = ", ".join(f"{count} {reason}" for reason, count in self.dropped.items() if count)
        sizes = f"{self.name}: {train} train, {select} select and {test} test {unit}."
        return f"{sizes} Dropped: {drops}." if drops else sizes


def split_by_prompt(
    examples: Sequence[Example],
    own_test: Sequence[Example] | None,
    config: DataConfig,
    seed: int,
    dropped: Counter[str],
) -> tuple[Split, Split, Split]:
    """Train, select and test. No prompt is in two of them, and row order changes nothing."""
    groups = _by_position(examples, seed)
    if own_test is None:
        held_out = [position for position in groups if position >= 1 - config.test_share]
        test = _take(groups, reversed(held_out), config.max_test)
    else:
        test_groups = _by_position(own_test, seed)
        for position in test_groups.keys() & groups.keys():
            dropped["with a prompt of the test split"] += len(groups.pop(position))
        test = _take(test_groups, list(test_groups), config.max_test)
    held_out = [position for position in groups if position < config.select_share]
    select = _take(groups, held_out, config.max_select)
    train = [example for group in groups.values() for example in group]
    return Split.of(train), Split.of(select), Split.of(test)


def _by_position(examples: Sequence[Example], seed: int) -> dict[float, list[Example]]:
    """Group by a seeded hash of the prompt, read as a position between 0 and 1, in order."""
    groups = defaultdict(list)
    for example in examples:
        groups[int(digest([seed, prompt_of(example)]), 16) / 16**16].append(example)
    return {
        position: sorted(groups[position], key=lambda example: getattr(example, "id", ""))
        for position in sorted(groups)
    }


def _take(
    groups: dict[float, list[Example]], positions: Iterable[float], cap: int
) -> list[Example]:
    """Move whole prompts out of `groups` until the cap is reached."""
    taken: list[Example] = []
    for position in positions:
        if len(taken) >= cap:
            break
        taken += groups.pop(position)
    return taken[:cap]
