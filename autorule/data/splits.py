"""The split by prompt into train, select and test."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from autorule.core.config import DataConfig
from autorule.core.errors import UsageError
from autorule.core.files import digest
from autorule.data.checklists import Checklist, as_rows
from autorule.data.columns import Unused
from autorule.data.pairs import Example, PreferencePair, Prompt, id_of, prompt_of
from autorule.data.scan import Entry, Scan


@dataclass(frozen=True)
class Split:
    """Text is loaded on first use of `pairs` or `prompts`. `sample` loads only what it returns."""

    entries: Sequence[Entry]
    source: Scan

    def __len__(self) -> int:
        return len(self.entries)

    @cached_property
    def pairs(self) -> tuple[PreferencePair, ...]:
        return tuple(each for each in self._examples if isinstance(each, PreferencePair))

    @cached_property
    def prompts(self) -> tuple[Prompt, ...]:
        """Each once."""
        return tuple({digest(each): each for each in map(prompt_of, self._examples)}.values())

    @cached_property
    def hash(self) -> str:
        return digest([entry.id for entry in self.entries])

    def where(self, keep: Callable[[Entry], bool]) -> "Split":
        return Split([entry for entry in self.entries if keep(entry)], self.source)

    def first(self, count: int) -> "Split":
        return Split(self.entries[:count], self.source)

    def sample(self, count: int, seed: object, max_characters: int | None = None) -> "Split":
        """In hash order, so that a larger sample holds the smaller one."""
        fitting = (e for e in self.entries if e.characters <= (max_characters or e.characters))
        chosen = heapq.nsmallest(count, fitting, key=lambda entry: digest([seed, entry.id]))
        return Split(chosen, self.source)

    def stream(self) -> Iterator[Example]:
        return self.source.stream(self.entries)

    @cached_property
    def _examples(self) -> list[Example]:
        by_id = {id_of(example): example for example in self.stream()}
        return [by_id[entry.id] for entry in self.entries]


@dataclass(frozen=True)
class Splits:
    name: str
    revision: str
    train: Split
    select: Split
    test: Split
    dropped: Counter[str]
    layouts: Counter[str]
    unused: Unused = field(default_factory=Unused)

    @property
    def parts(self) -> dict[str, Split]:
        return {"train": self.train, "select": self.select, "test": self.test}

    @property
    def scans(self) -> list[Scan]:
        """The source, then its own test split if it has one."""
        return list({id(part.source): part.source for part in self.parts.values()}.values())

    @property
    def has_own_test(self) -> bool:
        return self.test.source is not self.train.source

    @property
    def has_pairs(self) -> bool:
        return any(part.entries[0].chosen_characters for part in self.parts.values() if part)

    def checklist(self, prompt: Prompt) -> Checklist:
        return self.train.source.checklist(prompt)

    @cached_property
    def checklist_inputs(self) -> dict[str, str]:
        """For a stage's recipe. Empty where no row has rules of its own."""
        rows = {key: as_rows(each) for key, each in self.train.source.checklists.items()}
        return {"checklists": digest(rows)} if rows else {}

    def is_from(self, name: str | None, revision: str | None) -> bool:
        """Either will do: a file can be renamed, or grow."""
        return name == self.name or revision == self.revision

    def require_pairs(self, purpose: str) -> None:
        if not self.has_pairs:
            raise UsageError(
                f"{self.name} has prompts only. {purpose} needs chosen and rejected replies; "
                "if they are there, name their columns with --map."
            )

    def __str__(self) -> str:
        train, select, test = map(len, self.parts.values())
        unit = "pairs" if self.has_pairs else "prompts"
        drops = ", ".join(f"{count} {reason}" for reason, count in self.dropped.items() if count)
        sizes = f"{self.name}: {train} train, {select} select and {test} test {unit}."
        return f"{sizes} Dropped: {drops}." if drops else sizes


def split_by_prompt(
    main: Scan, own_test: Scan | None, config: DataConfig, dropped: Counter[str]
) -> tuple[Split, Split, Split]:
    """Train, select and test. No prompt is in two of them, and row order changes nothing."""
    entries = _in_order(main.entries)
    if own_test is None:
        last = sorted(entries, key=lambda entry: -entry.position)
        test = _capped((e for e in last if e.position >= 1 - config.test_share), config.max_test)
        taken = {entry.position for entry in test}
    else:
        test = _capped(_in_order(own_test.entries), config.max_test)
        taken = {entry.position for entry in own_test.entries}
        dropped["with a prompt of the test split"] += sum(e.position in taken for e in entries)
    select = _capped(
        (e for e in entries if e.position < config.select_share and e.position not in taken),
        config.max_select,
    )
    taken |= {entry.position for entry in select}
    train = [entry for entry in entries if entry.position not in taken]
    return Split(train, main), Split(select, main), Split(test, own_test or main)


def _in_order(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.position, entry.id))


def _capped(entries: Iterable[Entry], cap: int) -> list[Entry]:
    """Whole prompts, up to the one that reaches the cap."""
    taken: list[Entry] = []
    for _, group in groupby(entries, key=lambda entry: entry.position):
        if len(taken) >= cap:
            break
        taken += group
    return taken
