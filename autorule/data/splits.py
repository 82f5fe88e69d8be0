"""Read a source once, and split it by prompt into train, select and test.

Each row leaves a small entry. Its text is fetched when it is needed.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from autorule.core.config import DataConfig
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import digest
from autorule.core.logs import logger
from autorule.core.readers import Rows
from autorule.data.columns import Unused
from autorule.data.pairs import Dropped, Example, PreferencePair, Prompt, id_of, position, prompt_of
from autorule.data.winners import AmbiguousError
from autorule.rules.checklists import Checklist, as_rows

REPEATED, BROKEN = "repeated", "broken"
OUTVOTED, SPLIT_VOTE = "outvoted by opposite votes", "with as many opposite votes"

_HELD_CHARACTERS = 30_000_000  # Sources up to this size stay in memory, and are read only once.
_SHOWN_BAD_ROWS = 3


class Entry(NamedTuple):
    id: str
    row: int
    position: float  # Of its prompt, so equal for equal prompts.
    characters: int
    chosen_characters: int  # 0 for a bare prompt.
    rejected_characters: int


@dataclass
class Scan:
    read: Callable[[], Rows]
    convert: Callable[[Any, str], Example]
    checklists: Mapping[str, Checklist]  # By the hash of their prompt. `convert` fills it.
    entries: list[Entry] = field(default_factory=list)
    _held: dict[str, Example] | None = field(default_factory=dict)

    def run(self, seed: int, skip_bad_rows: bool, dropped: Counter[str]) -> "Scan":
        first: dict[str, Entry] = {}
        repeats: Counter[str] = Counter()
        opposites: dict[str, str] = {}
        size = 0
        for row, where, example in self._examples(skip_bad_rows, dropped):
            entry = _entry(example, row, seed)
            if bool(entry.chosen_characters) != bool(
                next(iter(first.values()), entry).chosen_characters
            ):
                raise UsageError(
                    f"{where}: pairs and bare prompts are mixed. Give each its own file."
                )
            if first.setdefault(entry.id, entry) is not entry:
                repeats[entry.id] += 1
                continue
            if isinstance(example, PreferencePair) and (other := example.swapped().id) in first:
                opposites |= {entry.id: other, other: entry.id}
            size += entry.characters
            if self._held is not None:
                self._held[entry.id] = example
                self._held = self._held if size <= _HELD_CHARACTERS else None

        for id_, other in opposites.items():
            if repeats[id_] <= repeats[other]:
                dropped[OUTVOTED if repeats[id_] < repeats[other] else SPLIT_VOTE] += (
                    repeats[id_] + 1
                )
                del first[id_]
        dropped[REPEATED] += sum(count for id_, count in repeats.items() if id_ in first)
        self.entries = list(first.values())
        return self

    def stream(self, entries: Sequence[Entry]) -> Iterator[Example]:
        """The examples of some entries, in the source's order."""
        return map(self._with_checklist, self._stream(entries))

    def as_written(self) -> Iterator[tuple[Any, Example | str]]:
        """Every row, with its example or with why it gives none. A broken one may be None."""
        for where, raw in self.read():
            try:
                if isinstance(raw, UsageError):
                    raise raw
                yield raw, self._with_checklist(self.convert(raw, where))
            except Dropped as reason:
                yield raw, str(reason)
            except UsageError:
                yield raw if isinstance(raw, dict) else None, BROKEN

    def checklist(self, prompt: Prompt) -> Checklist:
        return self.checklists.get(digest(prompt), ())

    def _with_checklist(self, example: Example) -> Example:
        if self.checklists and isinstance(example, PreferencePair):
            return replace(example, checklist=self.checklist(example.prompt))
        return example

    def _stream(self, entries: Sequence[Entry]) -> Iterator[Example]:
        if self._held is None:
            return (example for _, example in self.reread(entries))
        return (self._held[entry.id] for entry in sorted(entries, key=lambda entry: entry.row))

    def reread(self, entries: Sequence[Entry]) -> Iterator[tuple[Any, Example]]:
        """Some entries' rows as they are written, each with its example."""
        wanted = {entry.row: entry.id for entry in entries}
        for row, (where, raw) in enumerate(self.read() if wanted else ()):
            if row in wanted:
                if id_of(example := self.convert(raw, where)) != wanted.pop(row):
                    break
                yield raw, example
                if not wanted:
                    return
        if entries:
            raise AutoRuleError("The data changed while it was read. Run the command again.")

    def _examples(
        self, skip_bad_rows: bool, dropped: Counter[str]
    ) -> Iterator[tuple[int, str, Example]]:
        for row, (where, raw) in enumerate(self.read()):
            try:
                if isinstance(raw, UsageError):
                    raise raw
                example = self.convert(raw, where)
            except Dropped as reason:
                dropped[str(reason)] += 1
            except AmbiguousError:
                raise
            except UsageError as error:
                if not skip_bad_rows:
                    hint = "\nTo go on without such rows, pass --skip-bad-rows." if row else ""
                    raise UsageError(f"{error}{hint}") from None
                dropped[BROKEN] += 1
                if dropped[BROKEN] <= _SHOWN_BAD_ROWS:
                    logger.warning(f"skipped {error}")
            else:
                yield row, where, example


def _entry(example: Example, row: int, seed: int) -> Entry:
    place = position(prompt_of(example), seed)
    if not isinstance(example, PreferencePair):
        return Entry(id_of(example), row, place, sum(len(m["content"]) for m in example), 0, 0)
    replies = (len(side[-1]["content"]) for side in (example.chosen, example.rejected))
    return Entry(example.id, row, place, sum(map(len, example.texts)), *replies)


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
        """For a stage's fingerprint. Empty where no row has rules of its own."""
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
